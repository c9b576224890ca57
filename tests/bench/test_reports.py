"""Saved runs side by side, and the HTML report."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import sync_playwright

from support.prerequisites import require

LABEL = "<script>alert(1)</script> $x_$ [/b]"


def test_saved_runs_with_different_salts_are_equal_work(bench, mock, tmp_path):
    url = mock(tokens_per_chunk=32).url
    work = ("--url", url, "--label", "S", "--workload", "moved", "solo", "--requests")
    for name, words in {"a": [2], "b": [2], "c": [3], "d": [2, "--concurrency", 2]}.items():
        bench(*work, *words, save=f"{name}.json")

    def joined(*names):
        return bench("report", *(tmp_path / f"{name}.json" for name in names))

    outcome = joined("a", "b")
    assert (outcome.status, outcome.report["unequal_work"]) == (0, [])
    assert len({run["salt"] for run in outcome.report["runs"]}) == 2
    assert "The servers did equal work." in outcome.out
    assert "S (a) and S (c) were sent different requests (2 and 3)" in joined("a", "c").out
    assert "never ran at the same load" in joined("a", "d").out

    (tmp_path / "new.json").write_text(json.dumps({"format_version": 2}))
    (tmp_path / "other.json").write_text("[]")
    assert "has format version 2" in joined("new").err
    assert "was not written by" in joined("other").err
    assert "Cannot read" in joined("gone").err


@pytest.mark.slow
def test_the_page_is_self_contained_and_escapes_labels(bench, mock, tmp_path):
    require(shutil.which("chromium"), "Chromium")
    urls = mock(tokens_per_chunk=32).url, mock(faults={"bees": "busy"}, tokens_per_chunk=32).url
    servers = ("--url", *urls, "--label", LABEL, "B")
    bench(*servers, "--workload", "many", save="one.json")
    bench(*servers, "--workload", "solo", "--concurrency", 1, 2, save="two.json")
    path = tmp_path / "page.html"
    assert bench("report", tmp_path / "one.json", tmp_path / "two.json", "--html", path).status == 1

    def inspect_page():
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page, fetched = browser.new_page(), []
            page.on("request", lambda request: fetched.append(request.url))
            page.goto(path.as_uri())
            assert fetched == [path.as_uri()]
            assert page.locator("script, b").count() == 0
            assert LABEL in page.locator(".figures th").first.inner_text()
            assert "answered different requests" in page.locator(".unequal").inner_text()
            assert "Full <b>" in page.locator(".notes").inner_text()
            assert page.locator("svg:visible").count() == 8
            browser.close()

    with ThreadPoolExecutor(1) as pool:  # Playwright runs its own loop
        pool.submit(inspect_page).result()
