"""argparse with vLLM's flag syntax, a YAML config file, and help that fits 80 columns."""

import argparse
import difflib
import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from .values import json_or_text

FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([\w.-]+))?(?:=(.*))?", re.DOTALL)
BOOLEANS = {"true": True, "false": False}
CONFIG_FLAG = "--config"


@dataclass(frozen=True)
class Topic:
    """The flags under one heading of --help."""

    add_argument: Callable[..., argparse.Action]


class Parser(argparse.ArgumentParser):
    """Also accepts `_` for `-` in a name, `--switch false`, and `--json-flag.key value`.

    An unknown flag is an error that suggests the nearest known one. Group flags with `topic`:
    those added through `add_argument_group` would be missing from `flags`.
    """

    def __init__(self, **settings: Any) -> None:
        self.flags: dict[str, argparse.Action] = {}  # by each of their names
        self.optional_values: set[str] = set()  # flags that mean `--flag true` when bare
        self._topics: dict[str, Topic] = {}
        super().__init__(allow_abbrev=False, **{"formatter_class": HelpFormatter, **settings})

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        return self._index(super().add_argument(*names, **settings))

    def topic(self, title: str) -> Topic:
        """The group of flags with this heading, which is created on first use."""
        if title not in self._topics:
            add = self.add_argument_group(title).add_argument
            self._topics[title] = Topic(lambda *names, **rest: self._index(add(*names, **rest)))
        return self._topics[title]

    def parse_strictly(self, words: Sequence[str]) -> argparse.Namespace:
        """Parses the command line, and takes what it leaves unset from the --config file."""
        words = self._normalize(words)
        arguments = self.parse_intermixed_args(words)
        if CONFIG_FLAG not in self.flags or not arguments.config:
            return arguments
        given = {action.dest for word in words if (action := self._action_for(word))}
        given |= {"model"} if getattr(arguments, "model_argument", None) else set()
        return self.parse_intermixed_args([*words, *self._read_config(arguments.config, given)])

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")

    def _index(self, action: argparse.Action) -> argparse.Action:
        self.flags |= dict.fromkeys(action.option_strings, action)
        return action

    def _action_for(self, word: str) -> argparse.Action | None:
        return self.flags.get(word.partition("=")[0])

    def _normalize(self, words: Sequence[str]) -> list[str]:
        """Rewrites vLLM's flag syntax into argparse's."""
        normalized: list[str] = []
        rest = list(words)
        objects: dict[str, dict[str, Any]] = {}
        while rest and rest[0] != "--":
            word = rest.pop(0)
            if not (match := FLAG.fullmatch(word)) or self._has_value_attached(match[1]):
                normalized.append(word)
                continue
            name, keys, value = match[1].replace("_", "-"), match[2], match[3]
            action = self._action_for(name) or self._refuse_unknown(name)
            is_switch = isinstance(action, argparse.BooleanOptionalAction)
            if value is None and rest and (keys or (is_switch and rest[0].lower() in BOOLEANS)):
                value = rest.pop(0)
            if name in self.optional_values and (not rest or rest[0].startswith("-")):
                value = "true" if value is None else value
            if keys:
                self._set_nested(objects.setdefault(name, {}), keys, value, name)
            elif is_switch and value and value.lower() in BOOLEANS:
                normalized.append(name if BOOLEANS[value.lower()] else _opposite(name))
            else:
                normalized.append(name if value is None else f"{name}={value}")
        normalized += [f"{name}={json.dumps(value)}" for name, value in objects.items()]
        return normalized + rest

    def _has_value_attached(self, name: str) -> bool:
        """True for -O3. False for -host, which is a mistyped --host and not -h with a value."""
        return name[:2] in self.flags and name not in self.flags and f"-{name}" not in self.flags

    def _refuse_unknown(self, name: str) -> NoReturn:
        known = {flag.lstrip("-"): flag for flag in self.flags}
        bare = name.lstrip("-")
        longer = [each for each in known if each.startswith(bare)]
        nearest = longer or difflib.get_close_matches(bare, known, n=1)
        self.error(f"unknown flag {name}" + (f"; try {known[nearest[0]]}" if nearest else ""))

    def _set_nested(self, target: Any, keys: str, value: str | None, name: str) -> None:
        *outer, last = keys.split(".")
        for key in outer:
            if not isinstance(target := target.setdefault(key, {}), dict):
                self.error(f"{name}.{keys} is inside a value that was given already")
        if value is None or value.startswith("--"):
            self.error(f"{name}.{keys} needs a value")
        target[last] = json_or_text(value)

    def _read_config(self, path: Path, given: set[str]) -> Iterator[str]:
        """Yields a YAML file's settings as flags, except those that the command line gave."""
        import yaml  # slow to import, and seldom needed

        try:
            settings = yaml.safe_load(path.read_bytes()) or {}
        except (OSError, yaml.YAMLError, ValueError, RecursionError) as error:
            self.error(f"cannot read {path}: {' '.join(str(error).split())}")
        if not isinstance(settings, dict) or "config" in settings:
            self.error(f"{path} must have lines such as `max-model-len: 8192`, and no `config`")
        for key, value in settings.items():
            if value is None or value == []:
                continue
            if isinstance(value, list):
                words = self._normalize([f"--{key}", *map(str, value)])
            else:
                text = json.dumps(value, default=str) if isinstance(value, dict) else value
                words = self._normalize([f"--{key}={text}"])
            if not (action := self._action_for(words[0])) or action.dest not in given:
                yield from words


class HelpFormatter(argparse.HelpFormatter):
    """Overrides private methods, because argparse has no public way to change this layout."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=26)

    def add_usage(
        self, usage: str | None, actions: Iterable[argparse.Action], *rest: Any, **settings: Any
    ) -> None:
        """Lists only positional arguments and required flags."""
        needed = [action for action in actions if action.required or not action.option_strings]
        parts = [
            " ".join([*action.option_strings[:1], self._format_args(action, action.dest)])
            for action in needed
        ]
        super().add_usage(usage or " ".join(["%(prog)s", *parts, "[flags]"]), [], *rest, **settings)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        """Shows all of a flag's names, and its value only once."""
        if not (names := action.option_strings):
            return super()._format_action_invocation(action)
        if isinstance(action, argparse.BooleanOptionalAction):
            return ", ".join(f"--[no-]{name[2:]}" for name in names if not name.startswith("--no-"))
        value = "" if action.nargs == 0 else self._format_args(action, action.dest.upper())
        return f"{', '.join(names)} {value}".rstrip()

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)


def _opposite(switch: str) -> str:
    return f"--{switch[5:]}" if switch.startswith("--no-") else f"--no-{switch[2:]}"
