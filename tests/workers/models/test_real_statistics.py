"""The GPU check's tiny models, with their outliers, sinks and huge activations, on a CPU."""

import json

import pytest

from vergence.bench.gpu import answers
from vergence.bench.gpu.models import TINY
from vergence.bench.gpu.report import Report
from vergence.bench.gpu.requests import noise_image
from vergence.bench.gpu.twin import Twin

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]


@pytest.fixture
def check(tmp_path, monkeypatch):
    def run(family, **options):
        monkeypatch.setattr(answers, "DEVICE", "cpu")
        monkeypatch.setattr(answers, "OPTIONS", {family: options})
        answers.run(Report(file := tmp_path / "rows"), family)
        return [json.loads(line) for line in file.read_text().splitlines()]

    monkeypatch.setitem(answers.TOLERANCES, "bfloat16", answers.TOLERANCES["auto"])
    return run


@pytest.mark.parametrize("dtype", ["auto", "float16", "bfloat16"])
@pytest.mark.parametrize("family", TINY)
def test_each_precision_with_an_int8_cache(check, family, dtype):
    rows = check(family, dtype=dtype, kv_cache_dtype="int8")
    assert rows
    assert [row for row in rows if not row["passed"]] == []


@pytest.mark.parametrize("family", TINY)
def test_the_check_notices_another_image(check, monkeypatch, family):
    logprobs = Twin.logprobs

    def of_another_image(twin, prompt, images, answer):
        return logprobs(twin, prompt, [noise_image(9, *image.size) for image in images], answer)

    monkeypatch.setattr(Twin, "logprobs", of_another_image)
    assert not check(family)[0]["passed"]
