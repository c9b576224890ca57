"""The README and docs/: examples run, commands parse, and links and paths exist."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.photos import ask, data_url, photo
from vergence.engine.config import DEFAULT_MODEL
from vergence.frontend.cli import COMMANDS, main
from vergence.frontend.cli.flags import engine_config
from vergence.frontend.cli.parser import Parser
from vergence.frontend.cli.serve import make_parser

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
TOP_FOLDERS = r"bench|docs|engine|frontend|kernels|tests|workers|\.ci"
IMAGE_FILE = r"[\w-]+\.(?:jpe?g|png|webp)"
# Names that examples in docs/ may use without defining them. The README's must stand alone.
PREAMBLE = """
import time as clock, types
import openai
time = types.SimpleNamespace(sleep=lambda seconds: clock.sleep(seconds / 50))
client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
messages = [{"role": "user", "content": "Hello"}]
paths = ["cat.jpg", "dog.jpg"]
"""
# Runs the examples in one process, since importing a client takes seconds.
RUNNER = """
import ast, asyncio, json, sys
for page, examples in json.load(sys.stdin).items():
    names = {"__name__": "__main__"}
    for source in examples:
        code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if awaitable := eval(code, names):
            asyncio.run(awaitable)
"""


def blocks(text, *languages):
    return [code for language, code in FENCED.findall(text) if language in languages]


@pytest.mark.slow
def test_the_python_examples_run(server, tiny_vlm, tmp_path):
    """A page's examples run in order, and share their names. One marked `py` is only a sketch."""
    cat = photo("chelsea.png", (96, 64))

    def localize(source):
        source = source.replace("http://127.0.0.1:8000", server.url)
        source = source.replace("http://localhost:8000", server.url)
        source = re.sub(rf"https?://[\w./-]+/{IMAGE_FILE}", data_url(cat), source)
        source = source.replace(f'Engine("{DEFAULT_MODEL}"', f"Engine({tiny_vlm!r}")
        source = source.replace("Engine()", f"Engine({tiny_vlm!r})")
        for name in re.findall(rf'"({IMAGE_FILE})"', source):
            cat.save(tmp_path / name)
        assert not re.search(r"https?://(?!127\.0\.0\.1:)", source), "it would leave this machine"
        return source.replace(DEFAULT_MODEL, "tiny")

    examples = {
        page: [localize(source) for source in [PREAMBLE] * page.startswith("docs") + found]
        for page, text in PAGES.items()
        if (found := blocks(text, "python"))
    }
    assert "README.md" in examples
    body = {"messages": ask("What is this?", cat), "max_tokens": 2}
    (tmp_path / "in.jsonl").write_text(json.dumps({"custom_id": "cat", "body": body}))
    result = subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=json.dumps(examples),
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip()


def commands(text):
    """The `vergence` commands in code blocks, and inline ones with a flag and no [...] syntax."""
    lines = "".join(blocks(text, "sh", "bash", "console", "")).replace("\\\n", " ").splitlines()
    spans = re.findall(r"`(vergence [^`]* -[^`]*)`", FENCED.sub("", text))
    for line in lines + [span for span in spans if not re.search(r"\[|\.\.\.|…", span)]:
        if found := re.match(r"(?:\$ )?(?:\w+=\S+ )*(?:\S*/)?vergence (.*)", line.strip()):
            words = shlex.split(re.sub(r"\s#.*", "", found[1]))  # shlex ends a line inside a word
            end = next((i for i, word in enumerate(words) if word in ("|", ">", "&", "&&")), None)
            yield words[:end]


SHOWN = [(page, words) for page, text in PAGES.items() for words in commands(text)]


class Parsed(BaseException):
    pass


@pytest.mark.parametrize(("page", "words"), SHOWN, ids=[f"{p}: {' '.join(w)}" for p, w in SHOWN])
def test_each_command_parses(page, words, monkeypatch, tmp_path):
    parse = Parser.parse_strictly

    def parse_and_stop(parser, words):
        arguments = parse(parser, words)
        if "config" in arguments:  # it takes the engine's flags
            engine_config(arguments)
        raise Parsed

    monkeypatch.setattr(Parser, "parse_strictly", parse_and_stop)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.chdir(tmp_path)
    if "--config" in words:  # the page shows the file
        Path(words[words.index("--config") + 1]).write_text(blocks(PAGES[page], "yaml")[0])
    lines = [words]
    if words[0] == "bench" and "--" in words:
        lines.append(["serve", *words[words.index("--") + 1 :]])
    for line in lines:
        with pytest.raises((Parsed, SystemExit)) as stopped:
            sys.exit(main(line))
        asked = {"--help", "--version"} & set(line)
        assert stopped.type is Parsed or (asked and stopped.value.code == 0)


def test_each_command_that_is_named_exists():
    named = {name for text in PAGES.values() for name in re.findall(r"`vergence ([a-z]+)", text)}
    assert "serve" in named
    assert named <= COMMANDS.keys()


def anchors(text):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", PAGES[page]))
    for link in re.findall(r'(?:\]\(|src="|href=")(?!\w+:)([^)"\s]+)', prose):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target.read_text()), link


def repository_paths(text):
    """Paths under a top-level folder, except patterns such as `workers/models/NAME.py`."""
    found = re.findall(rf"(?<![\w/.-])(?:{TOP_FOLDERS})/[\w./-]*", text)
    return {path.rstrip(".") for path in found if "NAME" not in path}


@pytest.mark.parametrize("page", PAGES)
def test_repository_paths_exist(page):
    assert [path for path in repository_paths(PAGES[page]) if not (ROOT / path).exists()] == []


def test_repository_paths_are_found_in_prose_and_in_commands():
    text = "See `engine/a.py`, kernels/b/. Run ARGS=tests/c; not /v1/engine/d or `workers/NAME.py`."
    assert repository_paths(text) == {"engine/a.py", "kernels/b/", "tests/c"}


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)\)", PAGES["README.md"]))
    assert linked == PAGES.keys() - {"README.md"}


def test_the_page_of_flags_names_every_flag_and_no_other():
    known = set(make_parser().flags) - {"-h"}
    named = set(re.findall(r"(?<=[` ])--?[A-Za-z][a-z0-9-]*", PAGES["docs/flags.md"]))
    assert {name for name in known if not name.startswith("--no-")} <= named
    assert named <= known
