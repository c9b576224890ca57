"""Model output with reasoning and tool call tags in it, for the streaming parsers."""

from hypothesis import strategies as st


def call(name="look", arguments='{"at": 1.50}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "look"}', call()]
texts = st.lists(st.sampled_from([*MARKUP, "</", "<t", *'<"\\ \na']), max_size=12).map("".join)


def chunked(text, places):
    edges = [0, *sorted(places), len(text)]
    return [text[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)]
