"""A document stands for its pages on every route, and its text layer changes no token."""

import json

import openai
import pytest

from support.pdfs import file_part, scan
from support.photos import ask, data_url, encoded, noise
from support.reference import answer_of
from support.serving import CHAT, is_at_rest, wait_for
from vergence.frontend import AsyncEngine, SamplingParams

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
PAGES = [noise(seed) for seed in (31, 32, 33)]
PDF = scan(*PAGES)
TIFF = encoded(PAGES[0], "TIFF", save_all=True, append_images=PAGES[1:])


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


@pytest.fixture
def outcome(web):
    def posted(path=CHAT, **body):
        response = web.post(path, json=GREEDY | body | {"return_token_ids": True})
        assert response.status_code == 200, response.text
        return response.json()["usage"]["prompt_tokens"], response.json()["choices"][0]["token_ids"]

    return posted


@pytest.mark.parametrize("file", [PDF, TIFF], ids=["pdf", "tiff"])
def test_a_document_is_its_pages_in_every_spelling(outcome, file):
    expected = outcome(messages=ask("What?", *PAGES))
    for messages in [
        asking(file_part(file, filename="a.pdf")),
        asking({"type": "input_file", "file_data": data_url(file)}),
        ask("What?", file),
    ]:
        assert outcome(messages=messages) == expected
    chosen = outcome(messages=asking(file_part(file, pages="3,1-2")))
    assert chosen == outcome(messages=ask("What?", PAGES[2], *PAGES[:2])) != expected
    raw = outcome("/v1/completions", prompt="A<image>B", images=[data_url(file)])
    three = {"prompt": "A<image><image><image>B", "images": list(map(data_url, PAGES))}
    assert raw == outcome("/v1/completions", **three)


def test_an_uploaded_file_in_a_request_and_in_a_job(client, outcome):
    file = client.files.create(file=("a.pdf", PDF), purpose="user_data")
    messages = asking({"type": "file", "file": {"file_id": file.id, "pages": "2"}})
    assert outcome(messages=messages) == (expected := outcome(messages=ask("What?", PAGES[1])))

    line = {"custom_id": "a", "body": GREEDY | {"messages": messages, "return_token_ids": True}}
    lines = client.files.create(file=json.dumps(line).encode(), purpose="batch")
    job = client.batches.create(input_file_id=lines.id, endpoint=CHAT, completion_window="24h")
    wait_for(lambda: client.batches.retrieve(job.id).status == "completed")
    result = client.files.content(client.batches.retrieve(job.id).output_file_id).json()
    assert result["response"]["body"]["choices"][0]["token_ids"] == expected[1]

    client.files.delete(file.id)
    with pytest.raises(openai.NotFoundError, match=file.id):
        client.chat.completions.create(model="tiny", messages=messages)


@pytest.mark.parametrize(
    ("parts", "code", "says"),
    [
        ([file_part(PDF, pages="2-4")], "invalid_image", "no page 4: the file has 3 pages"),
        ([file_part(encoded(PAGES[0]), pages="2")], "invalid_image", "only 1 page"),
        ([file_part(PDF, pages="two")], "invalid_value", '"1-3,7"'),
        ([file_part(PDF)] * 17, "too_many_images", "vergence batch"),
        ([file_part(b"PK\x03\x04word/")], "invalid_image", "ZIP archive"),
        ([{"type": "file", "file": {"filename": "a.pdf"}}], "invalid_value", "file_data"),
    ],
)
def test_refusals(web, parts, code, says):
    error = web.post(CHAT, json={"messages": asking(*parts)}).json()["error"]
    assert error["code"] == code and says in error["message"]
    wait_for(lambda: is_at_rest(web))


@pytest.mark.usefixtures("in_process")
async def test_a_text_layer_gives_drafts_and_changes_no_token(tiny_vlm, tmp_path):
    letters = {"allowed_token_ids": [*range(64, 90)], "no_repeat_ngram_size": 3}  # a to z
    params = SamplingParams(temperature=0, max_tokens=60, logprobs=2, **letters)
    async with AsyncEngine(tiny_vlm) as engine:

        async def read(layer):
            (path := tmp_path / "a.pdf").write_bytes(scan(PAGES[0], text=layer))
            return await answer_of(engine, asking({"type": "file", "file": path}), params)

        plain = await read("")
        right, wrong = await read(plain.text), await read(plain.text[:9] + plain.text[::-1])
    for answer in (right, wrong):
        assert (answer.token_ids, answer.logprobs) == (plain.token_ids, plain.logprobs)
    assert plain.usage.accepted_prediction_tokens == 0
    assert right.usage.accepted_prediction_tokens > 20
    assert wrong.usage.rejected_prediction_tokens > 0
