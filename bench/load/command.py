"""`vergence bench load` and `vergence bench report`, from their flags to their output."""

from argparse import Namespace
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import uvloop

from ...engine.config import DEFAULT_MODEL
from ...engine.errors import VergenceError
from ...frontend.cli.lifecycle import allow_many_connections
from ..client import Client
from ..extra import require_photos, require_plots
from ..server import LocalServer
from ..workloads import QUESTION, WORKLOADS, Inputs, Workload
from .arrivals import Load
from .checks import unequal_work
from .driver import MAX_REQUESTS, Driver, Settings
from .files import user_workload
from .flags import DEFAULT_DURATION_S
from .report import Report, read_reports
from .target import Target, base_url
from .terminal import show

DEFAULT_WORKLOADS = ["photo", "follow-up", "moved", "crowd", "solo", "many"]


def load_test(arguments: Namespace, serve_flags: list[str]) -> bool:
    """Returns True if nothing failed or hung, each sweep found a rate, and the work was equal."""
    if arguments.url and serve_flags:
        raise VergenceError("Flags after `--` are for a server that it starts. Drop them or --url.")
    urls = [base_url(url) for url in arguments.url]
    servers = _servers(arguments, urls)
    _check_outputs(arguments, [Path(name) for name in arguments.workload])
    settings, report = _settings(arguments), Report()
    allow_many_connections()
    try:
        with ExitStack() as stack:
            if not urls:
                model, servers[0].model = servers[0].model or DEFAULT_MODEL, None
                urls = [stack.enter_context(LocalServer(model, *serve_flags)).base_url]
            uvloop.run(_run(settings, urls, servers, arguments.timeout, report))
    finally:
        if report.runs:
            _show_and_save(report, arguments)
    return _passed(report)


def join_reports(arguments: Namespace) -> bool:
    if len({path.resolve() for path in arguments.files}) < len(arguments.files):
        raise VergenceError("A file is named twice. Name each once.")
    _check_outputs(arguments, arguments.files)
    report = read_reports(arguments.files)
    _show_and_save(report, arguments)
    return _passed(report)


async def _run(
    settings: Settings, urls: list[str], servers: list[Namespace], timeout_s: float, report: Report
) -> None:
    async with AsyncExitStack() as stack:
        targets = []
        for url, server in zip(urls, servers, strict=True):
            client = await stack.enter_async_context(Client(url, timeout_s, server.api_key))
            targets.append(Target(server.label, client, server.model, server.extra_body or {}))
        await Driver(settings, targets, report).run()


def _servers(arguments: Namespace, urls: list[str]) -> list[Namespace]:
    hosts = [url.partition("://")[2].removesuffix("/v1") for url in urls] or ["vergence"]
    labels = arguments.label or hosts
    if len(set(labels)) != len(hosts) or len(labels) != len(hosts):
        raise VergenceError("Each server needs a name of its own. Give one --label for each URL.")
    servers = [Namespace(label=label) for label in labels]
    for name in ("api_key", "model", "extra_body"):
        values = getattr(arguments, name) or [None]
        if len(values) not in (1, len(servers)):
            flag = "--" + name.replace("_", "-")
            raise VergenceError(f"{flag} has {len(values)} values. Give one, or one for each URL.")
        for index, server in enumerate(servers):
            setattr(server, name, values[index % len(values)])
    if not all(key.isascii() and key.isprintable() for key in arguments.api_key):
        raise VergenceError("An --api-key holds a character that a header cannot. Copy it again.")
    return servers


def _settings(a: Namespace) -> Settings:
    user_paths = [Path(name) for name in a.workload if name not in WORKLOADS]
    conflicts = {
        "--prompt is the question on a folder of images. Name one with --workload.": (
            a.prompt and all(path.is_file() for path in user_paths)
        ),
        "--verbatim is for your own files. Name them with --workload.": (
            a.verbatim and not user_paths
        ),
        "--concurrency excludes --rate and --sweep.": a.concurrency and (a.rate or a.sweep),
        "--requests and --duration both set the length. Give one.": a.requests and a.duration,
        "--duration needs --rate or --sweep. With clients, give --requests.": (
            a.duration and not (a.rate or a.sweep)
        ),
        "--sweep needs a goal, such as --goal first-token=2.": a.sweep and not a.goal,
        "--sweep starts from one --rate.": a.sweep and len(a.rate) > 1,
        "A few requests are a burst at any rate, so --sweep takes --duration, not --requests.": (
            a.sweep and a.requests
        ),
    }
    for message, holds in conflicts.items():
        if holds:
            raise VergenceError(message)
    loads = [Load(concurrency=count) for count in a.concurrency] + [Load(rate=r) for r in a.rate]
    names = dict.fromkeys(a.workload or DEFAULT_WORKLOADS)
    settings = Settings(
        workloads=[_workload(name, a.prompt or QUESTION, a.verbatim) for name in names],
        images_optional=not a.workload,
        loads=list(dict.fromkeys(loads)),
        sweep=a.sweep,
        requests=a.requests,
        duration_s=a.duration or DEFAULT_DURATION_S,
        goals=dict(a.goal),
        attainment=a.attainment,
        seed=a.seed,
        inputs=Inputs(a.salt) if a.salt else Inputs.new(),
    )
    if len({workload.name for workload in settings.workloads}) < len(names):
        raise VergenceError("Two workloads have the same name. Rename a file or folder.")
    for workload in settings.workloads:
        if workload.images == "photos":
            require_photos()
        for load in loads or [Load()]:
            if settings.conversations(workload, load) * workload.turns > MAX_REQUESTS:
                raise VergenceError(
                    f"A run may have {MAX_REQUESTS:,} requests, and {workload.name} would have "
                    "more. Lower --requests, or the load."
                )
    return settings


def _workload(name: str, prompt: str, verbatim: bool) -> Workload:
    if name in WORKLOADS:
        return WORKLOADS[name]
    if not name or not Path(name).exists():
        raise VergenceError(
            f"{name!r} is neither a file, a folder nor a workload ({', '.join(WORKLOADS)})."
        )
    return user_workload(Path(name), prompt, verbatim)


def _check_outputs(arguments: Namespace, inputs: list[Path]) -> None:
    taken = {path.resolve() for path in inputs}
    for path in filter(None, (arguments.json, arguments.html)):
        if path.resolve() in taken:
            raise VergenceError(f"{path} would be overwritten. Name another file for the output.")
        taken.add(path.resolve())
    if arguments.html:
        require_plots()


def _show_and_save(report: Report, arguments: Namespace) -> None:
    report.unequal_work = unequal_work(report)
    show(report)
    try:
        if arguments.json:
            arguments.json.write_bytes(report.to_json())
        if arguments.html:
            from .page import render  # imports matplotlib

            arguments.html.write_text(render(report), encoding="utf-8")
    except OSError as error:
        raise VergenceError(f"Cannot save the report: {error}") from None


def _passed(report: Report) -> bool:
    found = all(sweep.bracket.highest_passed for sweep in report.sweeps)
    return found and not report.unequal_work and not any(run.failed for run in report.runs)
