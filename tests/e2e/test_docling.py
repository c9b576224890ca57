"""The manual's recipes for documents, on real weights and with the real docling."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from vergence.bench.pages import DOCUMENT_MODEL, SEASONS, TABLE_HEAD, report_page
from vergence.bench.quality.reading import score
from vergence.bench.server import LocalServer

MANUAL = (Path(__file__).parents[2] / "docs/documents.md").read_text()
(COMMAND,) = re.findall(r"(?ms)^```sh\n(.*?)^```", MANUAL)
TO_MARKDOWN, WITH_DOCLING = re.findall(r"(?ms)^```py\n(.*?)^```", MANUAL)

pytestmark = [pytest.mark.slow, pytest.mark.all_cores]


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pdfs").mkdir()
    Path("pdfs/report.pdf").write_bytes((report := report_page(seed=0)).data)
    return report


def python(*words):
    result = subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_reads(markdown, page):
    lines = [line.strip("|").split("|") for line in markdown.splitlines() if line.startswith("|")]
    head, _, *rows = ([cell.strip() for cell in line] for line in lines)
    assert head == TABLE_HEAD and [row[0] for row in rows] == SEASONS
    assert all(" ".join(row) in page.text_layer for row in rows)
    assert "## The ferry" in markdown and score(markdown, page.text_layer) > 0.98


def test_from_a_folder_of_pdfs_to_markdown(page):
    python("-Pm", "vergence.frontend.cli", *shlex.split(COMMAND.replace("\\\n", ""))[1:])
    python("-c", TO_MARKDOWN)
    assert_reads(Path("doctags/report.pdf.md").read_text(), page)


def test_doclings_own_pipeline(page):
    with LocalServer(DOCUMENT_MODEL) as server:
        assert_reads(python("-c", WITH_DOCLING.replace("http://127.0.0.1:8000", server.url)), page)
