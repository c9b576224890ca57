"""The playground page at `/`, in Chromium, against real servers."""

import json
import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from support.pdfs import scan
from support.photos import ask, data_url, encoded, noise
from support.serving import CHAT, http, is_at_rest, wait_for, with_faults
from vergence.bench.server import LocalServer

from .tab import (
    NOT_LOCALHOST,
    add_request_fields,
    assert_composer_holds,
    dispatch_files,
    fill_settings,
    finished,
    pick,
    send,
    visit,
)

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b> &amp;'
HARD_TO_QUOTE = 'It\'s "$HOME" `id` $(id) !! \\n \\\nJSON\n\t\'\'\' """ é 🙂 \x7f\u2028'
KEY = "s3cret-key"

pytestmark = pytest.mark.slow


def answer_to(web, request, **options):
    whole = web.post(CHAT, json=request | {"stream": False}, **options).json()
    return whole["choices"][0]["message"]["content"], whole["usage"]


def copied_code(page, language):
    """Copies the code and pastes it back. The paste is intercepted, as rendering it is slow."""
    page.get_by_role("button", name="View code").click()
    page.get_by_role("radio", name=language).check()
    page.locator("#copy-code").click()
    expect(page.locator("#copy-code")).to_have_text("Copied")
    page.keyboard.press("Escape")
    page.evaluate("""addEventListener("paste", (event) => {
        event.preventDefault();
        window.pasted = event.clipboardData.getData("text/plain");
    }, { once: true })""")
    page.get_by_label("Message").press("ControlOrMeta+V")
    return page.evaluate("pasted")


def run_code(program, code, **variables):
    environment = os.environ | {"no_proxy": "*", "PYTHONUTF8": "1"} | variables
    result = subprocess.run(
        program, input=code.encode(), env=environment, capture_output=True, timeout=180
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.decode()


def test_a_chat_about_dropped_pasted_and_picked_images(page, web):
    images = [noise(seed) for seed in (71, 72, 73, 74)]
    first, second, third, fourth = map(encoded, images)
    dispatch_files(page, "dragenter", {"a.png": first})
    expect(page.locator("#drop-cue")).to_be_visible()
    dispatch_files(page, "drop", {"a.png": first, "b.png": second})
    expect(page.locator("#drop-cue")).to_be_hidden()
    dispatch_files(page, "paste", {"c.png": third})
    pick(page, "d.png", fourth)
    assert_composer_holds(page, "", ["a.png", "b.png", "c.png", "d.png"])
    page.get_by_role("button", name="Remove b.png").press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()

    (cost,) = web.post("/tokenize", json={"messages": ask("", images[0])}).json()["images"]
    label = f"{cost['tokens']} tokens at {cost['width']}×{cost['height']}"
    expect(page.locator("#tray .cost")).to_have_text([label] * 3)
    page.get_by_label("Image detail").select_option("low")
    expect(page.locator("#tray .cost")).to_have_text([re.compile(r"^\d\d tokens at 32×32")] * 3)
    page.get_by_label("Image detail").select_option("auto")
    fill_settings(page, system="Be brief.", seed=5)
    send(page, "What is this?")
    shown = finished(page).locator(".answer").text_content()
    assert_composer_holds(page, "", [])
    expect(page.locator(".turn .cost")).to_have_text([label] * 3)

    send(page, "And now?")
    turn = finished(page, 2)
    request = page.sent[1]
    system, opening, reply, follow_up = request["messages"]
    assert (system["content"], reply["content"]) == ("Be brief.", shown)
    assert follow_up == {"role": "user", "content": "And now?"}
    assert (request["temperature"], request["max_tokens"], request["seed"]) == (0, 8, 5)
    sent = [part["image_url"]["url"].partition(",")[2] for part in opening["content"][:-1]]
    assert sent == [data_url(data).partition(",")[2] for data in (first, third, fourth)]
    text, usage = answer_to(web, request)
    assert turn.locator(".answer").text_content() == text.lstrip()
    figures = turn.locator(".figures").inner_text()
    assert re.search(r"[\d.]+ m?s to first token", figures)
    assert f"{usage['prompt_tokens']} in" in figures
    assert f"{usage['completion_tokens']} out" in figures
    assert 3 * cost["tokens"] <= int(re.search(r"(\d+) cached", figures)[1])

    turn.get_by_role("button", name="Retry").click()
    finished(page, 2)
    assert page.sent[2] == request
    turn.get_by_role("button", name="Edit").click()
    assert_composer_holds(page, "And now?", [])
    page.get_by_role("button", name="New chat").click()
    page.keyboard.press("Enter")
    finished(page)
    assert page.sent[3]["messages"] == [system, follow_up]
    assert not page.errors


def test_stop_cancels_the_request_and_the_charts_follow_it(page, web, set_fault):
    def chart_value(title):
        return page.locator(".chart", has_text=title).locator("b")

    set_fault("step-delay", 0.1)  # the whole answer would take longer than any wait here
    add_request_fields(page, ignore_eos=True)
    fill_settings(page, max_tokens=4000)
    dispatch_files(page, "drop", {"a.png": encoded(noise(75))})
    expect(chart_value("Running requests")).to_have_text("0")
    send(page, "Go on")
    expect(chart_value("Running requests")).to_have_text("1")
    expect(chart_value("Output tokens/s")).to_have_text(re.compile("[1-9]"))
    expect(page.locator(".chart b")).to_have_text([re.compile(r"^[\d.,]+%?$")] * 8)
    expect(page.locator(".answer")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(finished(page).locator(".figures")).to_contain_text("stopped")
    wait_for(lambda: is_at_rest(web))
    expect(chart_value("Running requests")).to_have_text("0")
    expect(page.locator("#engine-note")).to_have_text(re.compile(r"4,096 tokens · Restarts: \d"))

    set_fault("step-delay", 2)  # a question stopped before its first token is restored
    send(page, "Never mind")
    expect(page.locator(".turn")).to_have_count(2)
    page.keyboard.press("Escape")
    assert_composer_holds(page, "Never mind", [])
    wait_for(lambda: is_at_rest(web))
    assert not page.errors


def test_markup_stays_text_and_reasoning_is_shown_apart(page):
    add_request_fields(page, guided_choice=[MARKUP])
    fill_settings(page, max_tokens=200)
    pick(page, MARKUP.replace("/", ""), encoded(noise(1)))
    send(page, MARKUP)
    turn = finished(page)
    expect(turn.locator(".question, .answer")).to_have_text([MARKUP, MARKUP])
    expect(turn.locator(".name")).to_have_text(MARKUP.replace("/", ""))
    expect(turn.locator(".reasoning")).to_be_hidden()

    # The tiny model cannot reason, so this stream is a fake.
    deltas = [{"content": "", "reasoning": MARKUP, "reasoning_content": MARKUP}, {"content": "Yes"}]
    events = [*({"choices": [{"delta": it}]} for it in deltas), {"error": {"message": MARKUP}}]
    body = "".join(f": keep-alive\n\ndata: {json.dumps(event)}\n\n" for event in events)
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=body))
    send(page, "Think")
    shown = finished(page, 2).locator(".reasoning p, .answer, .error")
    expect(shown).to_have_text([MARKUP, "Yes", MARKUP])
    page.reload()
    expect(shown).to_have_text([MARKUP, "Yes", MARKUP])
    assert (page.locator("img[src=x]").count(), page.title()) == (0, "Vergence playground")
    assert not page.errors


def test_a_refused_question_is_restored_with_the_reason(page, tmp_path):
    for name in ("a.mov", "b.mov"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(65 << 20)
    page.locator("#picker").set_input_files(sorted(tmp_path.iterdir()))
    expect(page.locator("#notice")).to_have_text(re.compile("a.mov is larger.*b.mov is larger"))

    dispatch_files(page, "drop", {"good.png": encoded(noise(1)), "notes.png": b"%PDF-1.4"})
    expect(page.locator(".refused")).to_contain_text("The PDF is cut off")
    send(page, "Two\nlines")
    expect(page.locator("#notice")).to_contain_text("The PDF is cut off")
    assert_composer_holds(page, "Two\nlines", ["good.png", "notes.png"])
    page.get_by_role("button", name="Remove notes.png").click()

    page.get_by_label("Temperature").press_sequentially("e")  # invalid, so it reads as empty
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#notice")).to_contain_text("Temperature: ")
    fill_settings(page, temperature=0)
    page.route(f"**{CHAT}", lambda route: route.fulfill(status=502, body="<h1>No</h1>"), times=1)
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#notice")).to_have_text("The server answered 502 Bad Gateway")
    assert_composer_holds(page, "Two\nlines", ["good.png"])

    page.get_by_role("button", name="Send").click()
    finished(page)
    expect(page.locator("#notice")).to_be_hidden()
    assert len(page.sent[-1]["messages"]) == 1


def test_copied_code_runs_and_copying_works_on_plain_http(desktop, server, web):
    with visit(desktop, f"http://{NOT_LOCALHOST}:{server.port}/") as page:
        assert page.evaluate("navigator.clipboard") is None
        expect(page.locator("#model")).to_have_text("tiny")
        fill_settings(page, system=HARD_TO_QUOTE, temperature=0, max_tokens=8)
        large = encoded(noise(1, (300, 300)))
        assert len(data_url(large)) > 2 * (128 << 10)  # Linux limits an argument to 128 KiB
        pick(page, "large.png", large)
        send(page, HARD_TO_QUOTE)
        finished(page)
        curl, python = (
            copied_code(page, language).replace(NOT_LOCALHOST, "127.0.0.1")
            for language in ("curl", "Python")
        )
        assert len(page.locator("#code").text_content()) < 2000
        page.get_by_role("button", name="View code").click()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        assert download.value.path().read_text().replace(NOT_LOCALHOST, "127.0.0.1") == python
        assert not page.errors

    request = {name: value for name, value in page.sent[0].items() if "stream" not in name}
    assert request["messages"][1]["content"][1]["text"] == HARD_TO_QUOTE
    assert json.loads(run_code(["bash"], f"curl() {{ cat; }}\n{curl}")) == request
    text, usage = answer_to(web, request)
    reply = json.loads(run_code(["bash"], curl))
    assert reply["choices"][0]["message"]["content"] == text
    assert reply["usage"]["prompt_tokens"] == usage["prompt_tokens"]
    assert run_code([sys.executable], python) == f"{text}\n"


def test_it_works_behind_a_path_prefix_and_on_a_phone(desktop, server):
    with visit(desktop, f"{server.url}/models/tiny/", upstream=f"{server.url}/") as page:
        page.set_viewport_size({"width": 360, "height": 640})
        page.get_by_role("button", name="Engine & settings").click()
        fill_settings(page, max_tokens=8)
        page.get_by_role("button", name="Engine & settings").click()
        pick(page, "a-long-name-" * 10, encoded(noise(1)))
        send(page, "word" * 200)
        finished(page)
        for part in ("html", "#scroller"):
            assert page.locator(part).evaluate("node => node.scrollWidth") <= 360
        for name in ("Retry", "Send"):
            expect(page.get_by_role("button", name=name)).to_be_in_viewport(ratio=0.9)
        assert f"{server.url}/models/tiny{CHAT}" in copied_code(page, "curl")
        assert not page.errors


def test_a_server_with_a_key_while_loading_full_and_killed(browser, tiny_vlm, faults, set_fault):
    flags = ["--api-key", KEY, "--max-queued-requests", "1", "--dtype", "float32"]
    server = LocalServer(tiny_vlm, *flags, env=with_faults(faults))
    try:
        wait_for(lambda: "worker 0" in server.processes())
        server.processes()["worker 0"].suspend()
        with (
            browser.new_context() as context,
            visit(context, f"{server.url}/") as page,
            http(server) as web,
        ):
            web.headers["authorization"] = f"Bearer {KEY}"
            enter_a_wrong_key_and_the_right_one(page)
            ask_while_loading(page, server)
            run_code_that_takes_the_key_from_the_environment(page, web)
            set_fault("step-delay", 0.1)
            ask_while_full(page, web)
            ask_while_dying(page, server)
    finally:
        server.stop()


def enter_a_wrong_key_and_the_right_one(page):
    expect(page.get_by_role("dialog", name="needs an API key")).to_be_visible()
    page.keyboard.type("wrong ✓\n")
    expect(page.locator("#key-error")).to_have_text("The server did not accept that key.")
    page.get_by_role("button", name="Not now").click()
    send(page, "Hello")
    expect(page.locator("#notice")).to_contain_text("The API key is missing or wrong")
    assert_composer_holds(page, "Hello", [])
    page.keyboard.type(f"{KEY}\n")
    page.reload()  # the tab remembers the key, and nothing else does
    assert KEY not in json.dumps(page.context.storage_state(indexed_db=True))


def ask_while_loading(page, server):
    expect(page.locator("#status")).to_contain_text("still loading")
    fill_settings(page, temperature=0, max_tokens=8)
    pick(page, "a.png", encoded(noise(1)))
    send(page, "Hello")
    expect(page.locator("#notice")).to_contain_text("The model is still loading")
    assert_composer_holds(page, "Hello", ["a.png"])
    server.processes()["worker 0"].resume()
    expect(page.locator("#status")).to_have_text("Ready")
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator("#tray .cost")).to_contain_text("tokens")
    page.keyboard.press("Enter")
    finished(page)


def run_code_that_takes_the_key_from_the_environment(page, web):
    text, _ = answer_to(web, page.sent[-1])
    curl, python = copied_code(page, "curl"), copied_code(page, "Python")
    assert KEY not in curl + python + page.content()
    reply = json.loads(run_code(["bash"], curl, VERGENCE_API_KEY=KEY))
    assert reply["choices"][0]["message"]["content"] == text
    assert run_code([sys.executable], python, VERGENCE_API_KEY=KEY) == f"{text}\n"


def ask_while_full(page, web):
    with web.stream("POST", CHAT, json={"messages": ask("Hi"), "ignore_eos": True, "stream": True}):
        send(page, "Again")
        expect(page.locator("#notice")).to_contain_text("its limit is 1")
        assert_composer_holds(page, "Again", [])
    wait_for(lambda: is_at_rest(web))


def ask_while_dying(page, server):
    add_request_fields(page, ignore_eos=True)
    fill_settings(page, max_tokens=3000)
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".answer").nth(1)).not_to_be_empty()
    server.process.kill()
    turn = finished(page, 2)
    expect(turn.locator(".error")).to_have_text("The connection to the server was lost.")
    expect(page.locator("#status")).to_have_text("Offline")
    turn.get_by_role("button", name="Retry").click()
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    expect(finished(page, 2).locator(".question")).to_have_text("Again")
    assert_composer_holds(page, "", [])


def test_a_pdf_shows_its_pages_and_is_sent_whole(page, web):
    pick(page, "report.pdf", scan(noise(1), noise(2)))
    counted = web.post("/tokenize", json={"messages": ask("", noise(1), noise(2))}).json()
    tokens = sum(image["tokens"] for image in counted["images"])
    expect(page.locator("#tray .cost")).to_have_text(f"{tokens} tokens in 2 pages")
    send(page, "What is this?")
    finished(page)
    expect(page.locator("#notice")).to_be_hidden()
    sent = web.post("/tokenize", json={"messages": page.sent[-1]["messages"]}).json()
    assert sent["images"] == counted["images"]
