"""The results of a load test, as they are saved in JSON."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...engine.errors import VergenceError
from .arrivals import Load
from .samples import Goals, Sample, Summary
from .sweep import Bracket

FORMAT_VERSION = 1


class Run(Struct, frozen=True, kw_only=True):
    """One workload at one load on one server."""

    server: str  # its label
    url: str
    model: str
    workload: str
    load: Load
    goals: Goals
    swept: bool = False
    started: str
    seed: int
    salt: str
    digest: str  # of the requests, without their salt
    notes: list[str] = []
    summary: Summary
    samples: list[Sample]

    @property
    def failed(self) -> bool:
        """A 429 during a sweep is no failure, since a sweep overloads the server on purpose."""
        errors = [kind for kind in self.summary.errors if not (self.swept and "HTTP 429" in kind)]
        return bool(errors or self.summary.hung)


class Sweep(Struct, frozen=True):
    server: str
    workload: str
    attainment: float
    bracket: Bracket


class Report(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    unequal_work: list[str] = []
    notes: list[str] = []
    sweeps: list[Sweep] = []
    runs: list[Run] = []

    @property
    def servers(self) -> list[str]:
        return list(dict.fromkeys(run.server for run in self.runs))

    @property
    def did_equal_work(self) -> bool:
        """Also False if no two servers ran the same workload."""
        compared = any(len({r.server for r in runs}) > 1 for runs in self.by_workload().values())
        return compared and not self.unequal_work

    def by_workload(self) -> dict[str, list[Run]]:
        """Groups the runs by workload, each group sorted by load."""
        groups: dict[str, list[Run]] = {run.workload: [] for run in self.runs}
        for run in sorted(self.runs, key=lambda r: (r.load.rate or 0, r.load.concurrency or 0)):
            groups[run.workload].append(run)
        return groups

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1)


class _Versioned(Struct):
    format_version: int


def read_reports(paths: list[Path]) -> Report:
    """Joins saved reports. A label that several use gets its file's name appended."""
    reports = [_read(path) for path in paths]
    uses = Counter(server for report in reports for server in report.servers)
    names = [path.stem for path in paths] if _distinct(p.stem for p in paths) else paths
    joined = Report()
    for name, report in zip(names, reports, strict=True):
        labels = {server: f"{server} ({name})" for server in report.servers if uses[server] > 1}
        joined.notes += report.notes
        joined.runs += [replace(r, server=labels.get(r.server, r.server)) for r in report.runs]
        joined.sweeps += [replace(s, server=labels.get(s.server, s.server)) for s in report.sweeps]
    return joined


def _distinct(names: Iterable[str]) -> bool:
    return max(Counter(names).values()) == 1


def _read(path: Path) -> Report:
    try:
        data = path.read_bytes()
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version == FORMAT_VERSION:
            return msgspec.json.decode(data, type=Report)
    except OSError as error:
        raise VergenceError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise VergenceError(f"{path} was not written by `vergence bench --json`: {error}") from None
    raise VergenceError(
        f"{path} has format version {version}, and this Vergence reads {FORMAT_VERSION}. "
        "Measure again, or use the Vergence that wrote it."
    )
