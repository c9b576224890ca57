"""Makes the tiny VLM say what a test wants, in an engine whose workers are threads."""

import time
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import transformers

from vergence.workers.forward import ForwardPass
from vergence.workers.rows import RowTable

from .rig import thread_server
from .tiny import VLM_TEMPLATE

FAIL = "\a"  # in an answer, makes the logits there NaN


class Script:
    def __init__(self, folder):
        self.prompts = []  # each has its text, tokens, and the digests of its images' items
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._answers, self._by_row = deque(), {}

    def say(self, *answers):
        """The next answers, in order. After those, the model speaks for itself."""
        self.prompts.clear()
        self._answers = deque(
            [*self._tokenizer.encode(text), self._tokenizer.eos_token_id] for text in answers
        )

    @contextmanager
    def installed(self):
        assign, forward, (fail,) = (
            RowTable.assign,
            ForwardPass.__call__,
            self._tokenizer.encode(FAIL),
        )

        def noting(table, new, *rest):
            text, digests = self._tokenizer.decode(new.tokens), [x.digest for x in new.spans]
            self.prompts.append(SimpleNamespace(text=text, tokens=new.tokens, digests=digests))
            self._by_row[new.row] = self._answers.popleft() if self._answers else []
            assign(table, new, *rest)

        def scripted(model, chunks):
            time.sleep(0.001)  # so that a stream has several deltas
            logits = forward(model, chunks)
            for row, chunk in zip(logits, chunks, strict=True):
                at = chunk.stop - model._rows[chunk.row].prompt_length
                if 0 <= at < len(answer := self._by_row[chunk.row]):
                    row[answer[at]] = float("nan") if answer[at] == fail else 1000
            return logits

        with (
            mock.patch.object(RowTable, "assign", noting),
            mock.patch.object(ForwardPass, "__call__", scripted),
        ):
            yield


@contextmanager
def scripted_server(tiny_vlm, folder):
    """Serves it as "tiny", with the key "secret", and with a template that keeps reasoning."""
    thinking = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    template = VLM_TEMPLATE.replace("{% if m.content is", thinking + "{% if m.content is")
    (folder / "template.jinja").write_text(template + "{{ '<think>' if enable_thinking }}")
    flags = ["--chat-template", folder / "template.jinja", "--served-model-name", "tiny"]
    flags += ["--api-key", "secret", "--dtype", "float32", "--num-speculative-tokens", "0"]
    script = Script(tiny_vlm)
    with script.installed(), thread_server(tiny_vlm, *flags) as server:
        yield SimpleNamespace(url=server.url, script=script)
