"""The helpers that may skip a test must fail it wherever a skip could hide a fault."""

import pytest

from support.prerequisites import require
from support.reference import downloaded
from vergence.engine.checkpoint import Checkpoint

FAILED, SKIPPED = pytest.fail.Exception, pytest.skip.Exception


def outcome(function, *arguments):
    """Catches skips too: one that escaped would skip the test, where it should fail it."""
    with pytest.raises((FAILED, SKIPPED)) as caught:
        function(*arguments)
    return caught.type, str(caught.value)


@pytest.fixture(params=["unreachable", "sends no weights"])
def broken_hub(request, monkeypatch, tmp_path):
    def snapshot_download(*arguments, **options):
        if request.param == "unreachable":
            raise OSError("unreachable")
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))


@pytest.mark.usefixtures("broken_hub")
def test_a_failed_download_skips_only_for_an_optional_model():
    for name in [
        "SmolVLM-256M-Instruct",
        "SmolVLM-500M-Instruct",
        "SmolVLM2-256M-Video-Instruct",
        "SmolLM2-135M-Instruct",
    ]:
        kind, message = outcome(downloaded, f"HuggingFaceTB/{name}")
        assert kind is FAILED
        assert f"hf download HuggingFaceTB/{name}" in message
    assert outcome(downloaded, "Qwen/Qwen2-VL-2B-Instruct")[0] is SKIPPED


def test_a_bug_in_the_download_code_is_never_a_skip(monkeypatch):
    monkeypatch.setattr(Checkpoint, "open", lambda name: 1 / 0)
    with pytest.raises((ZeroDivisionError, SKIPPED)) as caught:
        downloaded("Qwen/Qwen2-VL-2B-Instruct")
    assert caught.type is ZeroDivisionError


@pytest.mark.parametrize(("ci", "expected"), [("true", FAILED), ("", SKIPPED)])
def test_a_missing_prerequisite_fails_in_ci_and_skips_elsewhere(monkeypatch, ci, expected):
    monkeypatch.setenv("CI", ci)
    kind, message = outcome(require, False, "a browser")
    assert kind is expected
    assert "needs a browser" in message
