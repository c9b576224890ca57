"""A program written against a release keeps working."""

import json
import subprocess
import sys
from importlib import import_module

import pytest

from support import interface
from support.serving import http


@pytest.fixture
def released(recorded):
    return json.loads((recorded / "interface.json").read_text())


def test_python_names_keep_their_arguments(released):
    assert list(interface.losses(released["python"], interface.python_names())) == []


def test_every_module_path_still_imports(released):
    for module in released["modules"]:
        assert any(not name.startswith("_") for name in vars(import_module(module))), module


def test_commands_keep_their_flags(released):
    assert list(interface.losses(released["flags"], interface.flags())) == []


@pytest.mark.parametrize("part", ["routes", "metrics"])
def test_the_server_keeps_its(released, upgraded, part):
    with http(upgraded) as web:
        assert list(interface.losses(released[part], getattr(interface, part)(web))) == []


def test_entry_points_run(released):
    for module in released["entry_points"]:
        command = [sys.executable, "-Pm", module, "--help"]
        assert subprocess.check_output(command, text=True, timeout=60).startswith("usage: ")


@pytest.mark.parametrize(
    ("today", "loss"),
    [
        ({"a": {"position": 0}, "b": {"default": "1"}, "c": {"default": "2"}}, None),
        ({"a": {"position": 0}}, "/b is gone"),
        ({"a": {}, "b": {"default": "1"}}, "/a/position is gone"),
        ({"a": {"position": 0}, "b": {"default": "2"}}, "/b/default was 1, and is 2"),
        ({"a": {"position": 0}, "b": {"default": "1"}, "c": {}}, "/c is new, and required"),
    ],
)
def test_the_comparison_allows_only_additions(today, loss):
    released = {"a": {"position": 0}, "b": {"default": "1"}}
    found = list(interface.losses({"arguments": released}, {"arguments": today}))
    assert found == ([f"/arguments{loss}"] if loss else [])
