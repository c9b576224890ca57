"""The real grammar process: its start, limits, crashes, hangs and cancelled requests."""

import asyncio
import json
import re
import resource
import signal

import psutil
import pytest

from support.serving import eventually
from support.tiny import tiny_tokenizer
from vergence.engine.ipc import process_pool
from vergence.engine.ipc.process import Child
from vergence.engine.protocol import Vocabulary
from vergence.frontend import EngineUnavailable, ServerOverloaded, threads
from vergence.frontend.grammar import checker as module
from vergence.frontend.grammar.checker import GrammarChecker
from vergence.frontend.grammar.messages import CheckGrammar

TITLE = re.compile("vergence: (spare )?grammars")


def lark(rule):
    return json.dumps({"grammars": [{"lark_grammar": f"start: {rule}"}]}).encode()


def processes():
    children = psutil.Process().children()
    return {child for child in children if TITLE.match(" ".join(child.cmdline()))}


class Checker(GrammarChecker):
    def __init__(self, vocabulary):
        super().__init__(vocabulary)
        self._others = processes()

    def processes(self):
        return processes() - self._others

    async def running_process(self):
        assert await self.find_problem(lark('"first"')) == ""
        (process,) = self.processes()
        return process

    async def frozen_in_a_check(self, grammar):
        process = await self.running_process()
        process.suspend()
        check = asyncio.create_task(self.find_problem(grammar))
        await asyncio.sleep(0.05)
        assert not check.done()
        return check, process


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = tiny_tokenizer([], "<|im_end|>")
    return Vocabulary(tokenizer.backend_tokenizer.to_str(), [tokenizer.eos_token_id])


@pytest.fixture
async def checker(vocabulary, monkeypatch):
    monkeypatch.setattr(process_pool, "SLOW_JOB_S", 60)  # keeps the spare out of these tests
    checker = Checker(vocabulary)
    yield checker
    await checker.close()
    assert not checker.processes()


async def test_the_first_grammar_starts_a_limited_process(checker):
    await asyncio.sleep(0.05)
    assert not any(process.started for process in checker._pool.processes)
    process = await checker.running_process()
    assert process.rlimit(resource.RLIMIT_CORE) == (0, 0)
    assert 0 < process.rlimit(resource.RLIMIT_AS)[0] <= process.memory_info().vms + (2 << 30)
    assert not any("libtorch" in mapping.path for mapping in process.memory_maps())


@pytest.mark.parametrize("action", ["kill", pytest.param("suspend", marks=pytest.mark.slow)])
async def test_a_lost_compiler_is_replaced(checker, action, monkeypatch):
    process = await checker.running_process()
    monkeypatch.setattr(module, "REPLY_TIMEOUT_S", 1)
    getattr(process, action)()
    assert await checker.find_problem(lark('"second"')) == ""
    assert "missing" in await checker.find_problem(lark("missing"))
    assert not process.is_running()


@pytest.mark.parametrize(
    ("number", "phrase"),
    [
        pytest.param(signal.SIGPROF, "too long", marks=pytest.mark.slow),
        (signal.SIGSEGV, "nested too deeply"),
        pytest.param(signal.SIGBUS, "nested too deeply", marks=pytest.mark.slow),
        pytest.param(signal.SIGABRT, "too much memory", marks=pytest.mark.slow),
    ],
)
async def test_a_fatal_signal_is_the_verdict_on_one_grammar(capfd, checker, number, phrase):
    check, process = await checker.frozen_in_a_check(lark('"fatal"'))
    process.send_signal(number)
    process.resume()
    assert phrase in await check
    assert await checker.find_problem(lark('"next"')) == ""
    assert phrase in await checker.find_problem(lark('"fatal"'))
    assert capfd.readouterr().err == ""


async def test_a_cancelled_check_keeps_the_process_and_leaves_no_stale_reply(checker):
    check, process = await checker.frozen_in_a_check(lark("missing"))
    check.cancel()
    following = asyncio.create_task(checker.find_problem(lark('"fine"')))
    await asyncio.sleep(0.05)
    process.resume()
    assert await following == ""
    assert checker.processes() == {process}


async def test_a_slow_grammar_does_not_keep_a_quick_one_waiting(vocabulary):
    checker = Checker(vocabulary)
    check, process = await checker.frozen_in_a_check(lark('"slow"'))
    large = asyncio.create_task(checker.find_problem(lark('"large"') + b" " * 40_000))
    assert await checker.find_problem(lark('"quick"')) == ""
    await asyncio.sleep(0.05)
    assert not check.done() and not large.done()
    process.kill()
    assert await check == await large == ""
    await checker.close()
    assert not checker.processes()


@pytest.mark.slow
async def test_a_crash_while_idle_is_no_verdict(checker):
    (await checker.running_process()).send_signal(signal.SIGSEGV)
    await eventually(lambda: not checker._pool.processes[0]._child.alive)
    assert await checker.find_problem(lark('"innocent"')) == ""


@pytest.mark.slow
async def test_a_grammar_that_kills_two_compilers_is_refused(checker, monkeypatch):
    send = Child.send

    def send_or_kill(child, message):
        child._kill() if isinstance(message, CheckGrammar) else send(child, message)

    with monkeypatch.context() as patch:
        patch.setattr(Child, "send", send_or_kill)
        assert "died on it twice" in await checker.find_problem(lark('"a"'))
    assert await checker.find_problem(lark('"a"')) == ""


async def test_the_newest_verdicts_are_cached(checker, monkeypatch):
    monkeypatch.setattr(module, "MAX_CACHED_VERDICTS", 2)
    grammars = [lark('"oldest"'), lark('"good"'), lark("missing")]
    verdicts = [await checker.find_problem(grammar) for grammar in grammars]
    await checker.close()
    assert [await checker.find_problem(grammar) for grammar in grammars[1:]] == verdicts[1:]
    with pytest.raises(EngineUnavailable, match="shutting down"):
        await checker.find_problem(grammars[0])


async def test_waiting_ends_at_a_deadline_or_on_closing(checker, monkeypatch):
    check, _ = await checker.frozen_in_a_check(lark('"running"'))
    queued = asyncio.create_task(checker.find_problem(lark('"queued"')))
    await asyncio.sleep(0)
    monkeypatch.setattr(threads, "TIMEOUT_S", 0.01)
    with pytest.raises(ServerOverloaded):
        await checker.find_problem(lark('"late"'))
    await checker.close()
    for task in (check, queued):
        with pytest.raises(EngineUnavailable, match="compiler stopped"):
            await task


async def test_closing_during_start_up_fails_the_check(checker):
    check = asyncio.create_task(checker.find_problem(lark('"a"')))
    await asyncio.sleep(0.01)
    await checker.close()
    with pytest.raises(EngineUnavailable, match="compiler stopped"):
        await check


async def test_a_process_that_cannot_start_is_no_verdict(checker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", "/no/such/python")
        with pytest.raises(EngineUnavailable, match="compiler stopped"):
            await checker.find_problem(lark('"a"'))
    assert await checker.find_problem(lark('"a"')) == ""


async def test_an_unsuitable_tokenizer_refuses_every_grammar():
    checker = GrammarChecker(Vocabulary("{}", [0]))
    for rule in ('"a"', '"b"'):
        assert "tokenizer does not suit grammars" in await checker.find_problem(lark(rule))
    await checker.close()
