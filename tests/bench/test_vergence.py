"""The harness against real servers."""

import io
import sys

import numpy as np
import psutil
import pytest
import transformers
from PIL import Image

from support.serving import wait_for
from support.tiny import save_with_random_weights
from vergence.bench.pages import report_page
from vergence.bench.server import LocalServer
from vergence.bench.speed import page
from vergence.bench.speed.compare import BUSY, ROWS, compare, copied_share, longest_pause
from vergence.bench.speed.targets import table
from vergence.bench.workloads import PASSAGE, WORKLOADS, Inputs
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.specs import read_spec
from vergence.frontend.families.smolvlm import SmolVLM
from vergence.frontend.media.sources import read_data_url


@pytest.fixture(scope="module")
def model(tiny_vlm, tmp_path_factory):
    """The tiny VLM, but cutting images as SmolVLM does: into tiles of 512 pixels."""
    folder = tmp_path_factory.mktemp("wide-tiles")
    processor = transformers.AutoProcessor.from_pretrained(tiny_vlm, backend="pil")
    processor.image_processor.size = {"longest_edge": 2048}
    processor.image_processor.max_image_size = {"longest_edge": 512}
    processor.save_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(tiny_vlm)
    config.vision_config.image_size, config.vision_config.patch_size = 512, 64
    config.text_config.max_position_embeddings = 16384  # for a stream that outlasts a photo
    save_with_random_weights(transformers.Idefics3ForConditionalGeneration(config), folder)
    return str(folder)


@pytest.mark.slow
def test_workloads_hit_the_cache_only_where_intended_even_on_a_second_run(bench, model):
    with LocalServer(model, "--api-key", "k") as server:
        words = ("--url", server.url, "--api-key", "k", "--workload", *WORKLOADS, "--requests", 2)
        outcomes = [bench(*words), bench(*words)]
    counts = []
    for outcome in outcomes:
        assert outcome.status == 0, outcome.out + outcome.err
        assert outcome.report["notes"] == []
        runs = {run["workload"]: run["samples"] for run in outcome.report["runs"]}
        assert list(runs) == list(WORKLOADS)
        for name, samples in runs.items():
            for sample in samples:
                if name == "follow-up" or sample["turn"]:
                    assert sample["cached_tokens"] >= 13 * 16, name
                else:
                    assert sample["cached_tokens"] == 0, name
        counts.append(
            [(s["prompt_tokens"], s["output_tokens"]) for each in runs.values() for s in each]
        )
    assert counts[0] == counts[1]


@pytest.mark.slow
def test_it_starts_a_server_with_the_flags_after_the_dashes(bench, tiny_llm, monkeypatch):
    monkeypatch.setenv("VERGENCE_API_KEY", "for another server")
    outcome = bench(
        *("--model", tiny_llm, "--workload", "solo", "--rate", 50, "--requests", 5),
        *("--", "--served-model-name", "mine"),
    )
    assert (outcome.status, outcome.report["runs"][0]["model"]) == (0, "mine")
    assert outcome.summary["output_tokens"] == 5 * 128


@pytest.mark.slow
def test_sigterm_also_stops_the_server_that_it_started(tiny_llm):
    words = ["bench", "--model", tiny_llm, "--workload", "solo", "--rate", "1"]
    with psutil.Popen([sys.executable, "-Pm", "vergence.frontend.cli", *words]) as command:
        wait_for(lambda: len(command.children(recursive=True)) > 1)
        (server,) = command.children()
        command.terminate()
        command.wait(90)
    if outlived := server.is_running():
        server.terminate()
    assert not outlived


def test_a_changed_screenshot_differs_in_its_first_tile_and_the_overview(model):
    checkpoint = Checkpoint.open(model)
    family = SmolVLM.load(checkpoint, read_spec(checkpoint).vision, {})

    def tiles(body):
        data = read_data_url(body["messages"][0]["content"][0]["image_url"]["url"])
        return family.cut(Image.open(io.BytesIO(data)).convert("RGB"))

    def changed(first, second):
        pairs = enumerate(zip(tiles(first), tiles(second), strict=True))
        return [number for number, pair in pairs if not np.array_equal(*pair)]

    screen, photo = WORKLOADS["screenshot"], WORKLOADS["photo"]
    one, other = Inputs("one"), Inputs("other")
    assert changed(screen.setup(one), *screen.first_bodies(one)) == [0, 12]
    assert changed(screen.setup(one), screen.setup(other)) == list(range(13))
    assert len({tile.tobytes() for tile in tiles(screen.setup(one))}) == 13
    assert changed(*photo.first_bodies(one), *photo.first_bodies(other)) == list(range(13))


@pytest.mark.slow
def test_compare_measures_every_target(model, capsys):
    readings = compare(model, [], rounds=1, only=[*ROWS, BUSY], with_baseline=True)
    lines = [line.split("│") for line in capsys.readouterr().out.splitlines() if "│" in line]
    verdicts = {cells[1].strip(): cells[-2].strip() for cells in lines if cells[1].strip()}
    assert list(verdicts) == [*ROWS[:5], BUSY, *ROWS[5:], "first start", "start"]
    assert verdicts.pop("first start") == ""
    assert verdicts.pop("copy") == "void"  # random weights copy nothing
    assert set(verdicts.values()) <= {"yes", "NO"}
    assert len(readings["start"]) == 2


def test_figures_are_judged_against_their_targets():
    readings = {
        "photo": [9, 10, 99],
        "photo baseline": [21],
        "follow-up": [0.1],
        "solo": [100],
        "busy": [61],
        "pause": [1],
        "pause photo": [7],
        "copy": [200],
        "copied": [0.95],
        "start": [4, 11],
    }
    columns = [list(column.cells) for column in table(readings, 3).columns]
    assert [(name, *rest) for name, _, _, *rest in zip(*columns, strict=True)] == [
        ("photo", "2.1x", "≥ 3x", "[bold red]NO"),
        ("follow-up", "1/210", "≤ 1/200", "yes"),
        ("solo", "", "≥ 9x", ""),
        ("busy", "0.61x", "≥ 0.6x", "yes"),
        ("pause", "1/7", "≤ 1/8", "[bold red]NO"),
        ("copy", "2x", "≥ 2x", "yes"),
        ("start", "", "≤ 4 s", "[bold red]NO"),
    ]


def test_at_real_size_the_targets_are_against_the_best_peer():
    readings = {"photo": [10], "photo peer": [14], "solo": [12], "solo peer": [10], "start": [11]}
    columns = [list(column.cells) for column in table(readings, 1, real_size=True).columns]
    assert list(zip(*columns[3:], strict=True)) == [
        ("1.4x", "≥ 1.5x", "[bold red]NO"),
        ("1.2x", "≥ 1.1x", "yes"),
        ("", "≤ 15 s", "yes"),
    ]


def test_only_text_that_follows_the_passage_counts_as_copied():
    words = PASSAGE.split()
    assert copied_share(" ".join(words[:100]), PASSAGE) == 1
    assert copied_share(" ".join(words[:10] * 10), PASSAGE) == 0.1
    assert copied_share("the and of a", PASSAGE) == copied_share("", PASSAGE) == 0


def test_a_pause_counts_if_it_overlaps_the_photo():
    times = [0, 9, 10, 12, 13, 16, 30]
    assert longest_pause(times, 9.5, 12.5) == 2
    assert longest_pause(times, 9.5, 14) == 3


@pytest.mark.slow
def test_a_page_is_timed_in_every_way(model, capsys, monkeypatch):
    monkeypatch.setitem(page.FIELDS, "max_tokens", 40)
    assert page.run(model, [report_page(0)], with_baseline=True, serve_flags=[])
    rows = [line.split("│") for line in capsys.readouterr().out.splitlines() if "│" in line]
    assert [row[1].strip() for row in rows] == [page.PDF, page.IMAGE, page.WRONG, page.BASELINE]
