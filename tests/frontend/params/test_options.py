import pytest

from vergence.frontend import InvalidValue
from vergence.frontend.apis.api import REMOTE_CLIENT
from vergence.frontend.apis.bodies import parse_body
from vergence.frontend.apis.openai.bodies import ChatRequest, CompletionRequest
from vergence.frontend.errors import RequestTooLarge
from vergence.frontend.params.options import Options

TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    "keywords", [{"background": None}, {"background": 2}, {"trusted": "no"}, {"truncation": "on"}]
)
def test_a_keyword_of_the_wrong_type_is_refused_by_name(keywords):
    with pytest.raises(InvalidValue) as caught:
        Options.from_keywords(keywords)
    assert [caught.value.param] == list(keywords)


def test_loose_values_mean_what_they_were_released_as():
    loose = {"truncation": False, "mm_processor_kwargs": [], "literal_placeholders": 1}
    assert Options.from_keywords(loose) == Options(literal_placeholders=True)
    trust = [Options.from_keywords({"trusted": value}).trusted for value in (None, 0, 1)]
    assert trust == [False, False, True]


def test_a_sampling_option_as_a_keyword_says_where_it_goes():
    with pytest.raises(TypeError, match=r"temperature.*SamplingParams"):
        Options.from_keywords({"temperature": 0})


def test_a_body_sets_its_own_options_and_never_the_callers():
    fields = {"truncation": "auto", "tools": TOOLS, "trusted": True, "background": True}
    _, chat = parse_body({"messages": [], **fields}, ChatRequest, REMOTE_CLIENT)
    _, raw = parse_body({"prompt": "", **fields}, CompletionRequest, REMOTE_CLIENT)
    assert chat == Options(truncation="auto", tools=TOOLS, trusted=False, background=False)
    assert raw == Options(truncation="auto", trusted=False, background=False)


def test_a_body_with_a_flood_of_unknown_fields_is_refused():
    with pytest.raises(RequestTooLarge):
        parse_body(dict.fromkeys(map(str, range(20_000))), ChatRequest, REMOTE_CLIENT)
