"""Describes the public interface as JSON. It runs on any release, and on today's code."""

import argparse
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path
from unittest import mock

import msgspec
from prometheus_client.parser import text_string_to_metric_families

import vergence.frontend
from vergence.frontend.cli import main

# Beside `vergence.frontend.__all__`, by the paths that they were released under.
OTHER_NAMES = [
    "vergence.engine.checkpoint:Checkpoint",
    "vergence.engine.config:EngineConfig",
    "vergence.engine.protocol:Limits",
    "vergence.engine.protocol:Stats",
    "vergence.frontend.cli:main",
    "vergence.frontend.generation:Generation",
    "vergence.frontend.http.app:create_app",
    "vergence.frontend.http.config:ServerConfig",
    "vergence.frontend.http.server:serve",
    "vergence.frontend.options:ChatOptions",
    "vergence.frontend.options:RequestOptions",
    "vergence.frontend.prompts:Dropped",
]
MADE_BY_THE_ENGINE = {"Generation"}  # so their constructors are internal
BENCHMARKS = ["compare", "load", "report", "soak", "accuracy", "grammar", "kernels", "overhead"]
COMMANDS = ["serve", "chat", "batch", "plan", *(f"bench {name}" for name in BENCHMARKS)]
ENTRY_POINTS = ["vergence.frontend.cli", "vergence.bench.gpu_check"]


def modules():
    """Every module that can be imported. All but a few are internal, yet their paths are kept."""
    found = []
    for package in ("bench", "engine", "frontend", "kernels", "workers"):
        folder = Path(next(iter(import_module(f"vergence.{package}").__path__)))
        for file in sorted(folder.rglob("[!_]*.py")):
            parts = file.relative_to(folder).with_suffix("").parts
            found.append(".".join(["vergence", package, *parts]))
    return found


def python_names():
    paths = [f"vergence.frontend:{name}" for name in vergence.frontend.__all__] + OTHER_NAMES
    return {path: _describe(pkgutil.resolve_name(path)) for path in paths}


def _describe(thing):
    if not inspect.isclass(thing):
        return _function(thing)
    if hasattr(thing, "__optional_keys__"):
        return {"keys": sorted(thing.__optional_keys__)}
    described = {"bases": [base.__name__ for base in thing.__mro__ if _is_public_base(base)]}
    if issubclass(thing, msgspec.Struct):
        described["arguments"] = _fields(thing)
    elif thing.__name__ not in MADE_BY_THE_ENGINE and inspect.isfunction(thing.__init__):
        described |= _function(thing.__init__)
    members = {}
    for name, member in inspect.getmembers(thing):
        if inspect.isfunction(member) or inspect.ismethod(member):
            if not name.startswith("_") or name.endswith(("enter__", "exit__", "iter__")):
                members[name] = _function(member)
        elif not name.startswith("_") and not hasattr(Exception, name):
            members[name] = member if isinstance(member, int | str) else "attribute"
    return described | {"members": members}


def _is_public_base(base):
    return base.__name__ in vergence.frontend.__all__ or base is Exception


def _function(function):
    kind = "plain"
    if inspect.iscoroutinefunction(function):
        kind = "coroutine"
    elif inspect.isasyncgenfunction(function):
        kind = "async generator"
    return {"kind": kind, "arguments": _arguments(function)}


def _arguments(function):
    """For each, its position if it has one, and its default."""
    described = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            described["*" if each.kind is each.VAR_POSITIONAL else "**"] = {"default": None}
            continue
        described[each.name] = {} if each.kind is each.KEYWORD_ONLY else {"position": position}
        if each.default is not each.empty:
            described[each.name]["default"] = repr(each.default)
    return described


def _fields(struct):
    described = _arguments(struct)
    for field in msgspec.structs.fields(struct):
        if field.default_factory is not msgspec.NODEFAULT:
            described[field.name]["default"] = repr(field.default_factory())
    return described


class _Parsing(Exception):
    pass


def flags():
    """Each command's flags, foreign ones too, read from its parser as it is about to run."""

    def stop(parser, *_):
        raise _Parsing(parser)

    described = {}
    with mock.patch.object(argparse.ArgumentParser, "parse_intermixed_args", stop):
        for command in COMMANDS:
            try:
                main(command.split())
            except _Parsing as parsing:
                actions = parsing.args[0]._actions
                described[command] = {
                    name: _flag(action) for action in actions for name in action.option_strings
                }
    return described


def _flag(action):
    described = {"values": action.nargs, "required": action.required}
    if action.choices:
        described["choices"] = list(action.choices)
    if action.default not in (None, argparse.SUPPRESS):
        described["default"] = str(action.default)
    return described


def routes(web):
    """The fields of each route's request and response, from /openapi.json."""
    document = web.get("/openapi.json").json()
    schemas = document["components"]["schemas"]

    def fields(schema, prefix=""):
        if reference := schema.get("$ref"):
            yield from fields(schemas[reference.rpartition("/")[2]], prefix)
        for option in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
            yield from fields(option, prefix)
        for name, inner in schema.get("properties", {}).items():
            yield prefix + name
            yield from fields(inner, f"{prefix}{name}.")

    def content(part):
        kinds = part.get("content", {}).items()
        return {kind: sorted(set(fields(body.get("schema", {})))) for kind, body in kinds}

    return {
        f"{method.upper()} {path}": {
            "parameters": sorted(each["name"] for each in operation["parameters"]),
            "request": content(operation.get("requestBody", {})),
            "response": content(operation["responses"]["200"]),
        }
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }


def metrics(web):
    """Each metric's type, and its labels with their values where those are a fixed set."""
    described = {}
    for family in text_string_to_metric_families(web.get("/metrics").text):
        labels = {}
        for sample in family.samples:
            for name, value in sample.labels.items():
                values = labels.setdefault(name, [])
                if name in ("le", "phase", "code", "finished_reason") and value not in values:
                    values.append(value)
        described[family.name] = {"type": family.type, "labels": labels}
    return described


def losses(released, today, place=""):
    """What a program written against `released` could miss today. Additions are fine."""
    if isinstance(released, dict) and isinstance(today, dict):
        for name, value in released.items():
            if name in today:
                yield from losses(value, today[name], f"{place}/{name}")
            else:
                yield f"{place}/{name} is gone"
        for name in today.keys() - released.keys():
            if _is_required(place, today[name]):
                yield f"{place}/{name} is new, and required"
    elif isinstance(released, list) and isinstance(today, list):
        yield from (f"{place} lacks {item}" for item in released if item not in today)
    elif released != today:
        yield f"{place} was {released}, and is {today}"


def _is_required(place, described):
    if place.endswith("/arguments"):
        return "default" not in described
    return isinstance(described, dict) and described.get("required") is True
