import os
import shlex

import pytest

from vergence.engine.errors import StartupError
from vergence.frontend.cli.serve import read_command


@pytest.fixture
def read(monkeypatch):
    """Parses the flags of `serve`, and returns the options that differ from their defaults."""
    kept = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    monkeypatch.setattr(os, "environ", kept)

    def read(line):
        *configs, log_level = read_command(shlex.split(line))
        changed = {
            name: value
            for config in configs
            for name in config.__struct_fields__
            if (value := getattr(config, name)) != getattr(type(config)(), name)
        }
        return changed if log_level == "INFO" else changed | {"log_level": log_level}

    return read


@pytest.fixture
def refusal(read, capsys):
    def refusal(line):
        with pytest.raises((SystemExit, StartupError)) as raised:
            read(line)
        return capsys.readouterr().err if raised.type is SystemExit else str(raised.value)

    return refusal
