"""Downloads from the Hugging Face Hub into its cache, which other tools share.

Offline, a branch or tag means the commit that the cache has recorded for it. The hub's client
moves that record with any download, even of one settings file. So files are downloaded by commit,
and the record is moved only once the weights are there.

The client is imported late: it is slow to import, and folders never need it.
"""

import errno
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .errors import StartupError

OnBytes = Callable[[int, int], None]  # bytes downloaded, and the total known so far

CONFIG_FILES = ("config.json", "adapter_config.json")  # every snapshot has one

logger = logging.getLogger("vergence")


def download_newest(name: str, revision: str, patterns: list[str]) -> str:
    """The snapshot of the revision's commit on the hub, or of the cached one if the hub fails."""
    from huggingface_hub import constants, model_info, try_to_load_from_cache

    cached = None
    try:
        found = (try_to_load_from_cache(name, file, revision=revision) for file in CONFIG_FILES)
        cached = next((path for path in found if isinstance(path, str)), None)
        if isinstance(cached, str) and Path(cached).parent.name != revision:
            info = model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            revision = info.sha or revision
    except Exception as error:  # the hub client raises HTTP, OS and validation errors alike
        if not isinstance(cached, str):
            raise _explained(name, error) from None
        if not constants.HF_HUB_OFFLINE:
            logger.warning("Using the cached %s, since the hub failed: %s", name, _one_line(error))
        return str(Path(cached).parent)
    return download(name, patterns, lambda done, total: None, revision)


def download(
    name: str, patterns: list[str], on_bytes: OnBytes | None, revision: str | None = None
) -> str:
    """Returns the snapshot's folder, which is named after its commit.

    Subfolders are left out, unless the first pattern is in one.
    """
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=None if "/" in patterns[0] else ["*/*"],
            tqdm_class=on_bytes and _reporting_bar(on_bytes),
        )
    except Exception as error:
        raise _explained(name, error) from None


def record_revision(snapshot: Path, revision: str) -> None:
    """Makes a branch or tag mean this snapshot offline."""
    reference, commit = snapshot.parents[1] / "refs" / revision, snapshot.name
    with suppress(OSError):  # the cache may be read-only
        if reference.read_text() != commit:
            (draft := reference.with_name(f"{reference.name}.{os.getpid()}")).write_text(commit)
            draft.replace(reference)


def _explained(name: str, error: Exception) -> StartupError:
    from huggingface_hub import constants, errors

    match error:
        case errors.GatedRepoError():
            fix = "Ask for access on the model's page, and set HF_TOKEN to that account's token"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            fix = "Check the name, and set HF_TOKEN if the model is private"
        case errors.RevisionNotFoundError():
            fix = "Check --revision"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS):
            fix = (
                f"{constants.HF_HUB_CACHE} must be writable and have room; --download-dir moves it"
            )
        case _ if constants.HF_HUB_OFFLINE:
            fix = "Start once without HF_HUB_OFFLINE, or name a cached commit with --revision"
        case _:
            fix = "Mend that and start again; finished files are kept"
    return StartupError(
        f"{name} is not a folder, and the hub did not supply it: {_one_line(error)}. {fix}."
    )


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _reporting_bar(on_bytes: OnBytes) -> Any:
    """A tqdm class that calls `on_bytes` and draws nothing."""
    from tqdm import tqdm

    byte_bars: list[tqdm] = []  # the hub may keep two: of bytes received, and of bytes written

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            if options.get("unit") == "B":
                byte_bars.append(self)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if total := min((bar.total or 0 for bar in byte_bars), default=0):
                on_bytes(int(min(max(bar.n for bar in byte_bars), total)), int(total))

    return Bar
