"""The data folder: a SQLite database of files and jobs, and the files' contents beside it."""

import secrets
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..errors import InvalidValue, NotFound
from .disk import open_locked, sync_folder
from .errors import Conflict, DataDirInUse, DataDirUnusable
from .records import Job, StoredFile

Record = TypeVar("Record", StoredFile, Job)

DATABASE_NAME = "batches.sqlite3"
UPLOAD_SUFFIX = ".partial"
JSON_COLUMNS = {"model_names", "metadata", "tally", "problem"}
# Removing a file's content deletes it, since on a full disk its row may have to stay.
LISTED = {StoredFile: "has_content(id)", Job: "TRUE"}

# Step N takes a folder from version N to N + 1. Add steps; never edit one that was released.
MIGRATIONS = [
    """
    CREATE TABLE files (
        id TEXT PRIMARY KEY,
        filename TEXT NOT NULL,
        purpose TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        created_at INTEGER NOT NULL,
        expires_at INTEGER
    );
    CREATE TABLE batches (
        id TEXT PRIMARY KEY,
        endpoint TEXT NOT NULL,
        input_file_id TEXT NOT NULL,
        model_names TEXT NOT NULL,
        checkpoint TEXT NOT NULL,
        completion_window TEXT NOT NULL,
        output_lifetime_s INTEGER,
        metadata TEXT,
        created_at INTEGER NOT NULL,
        expires_at INTEGER NOT NULL,
        started_at INTEGER,
        cancelling_at INTEGER,
        ended_at INTEGER,
        outcome TEXT,
        output_file_id TEXT,
        error_file_id TEXT,
        tally TEXT NOT NULL,
        problem TEXT
    );
    CREATE INDEX unfinished_batches ON batches (input_file_id) WHERE outcome IS NULL;
    """
]


def new_id(prefix: str) -> str:
    """Ids sort by age, so one still marks a place in a list after its record is deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


class Store:
    """Blocking, and for one thread only. Holds the folder's lock until it is closed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.contents = folder / "files"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (lock := open_locked(folder / "lock")):
            raise DataDirInUse(
                f"Another server holds the data folder {folder}. "
                "Use that server for batches, or give this one its own --data-dir."
            )
        with ExitStack() as opened:
            opened.enter_context(lock)
            self._database = opened.enter_context(closing(sqlite3.connect(folder / DATABASE_NAME)))
            self._database.row_factory = sqlite3.Row
            self._database.create_function("has_content", 1, self._has_content)
            self._migrate()
            self.contents.mkdir(mode=0o700, exist_ok=True)
            for upload in self.contents.glob(f"file-*{UPLOAD_SUFFIX}"):
                upload.unlink()
            self.close = opened.pop_all().close

    def get(self, kind: type[Record], record_id: str) -> Record:
        for record in self._select(kind, f"id = ? AND {LISTED[kind]}", record_id):
            return record
        raise _not_found(kind, record_id)

    def locate(self, file_id: str) -> tuple[StoredFile, Path]:
        file = self.get(StoredFile, file_id)
        return file, self.contents / file.id

    def page(
        self,
        kind: type[Record],
        limit: int,
        after: str | None = None,
        oldest_first: bool = False,
        purpose: str | None = None,
    ) -> list[Record]:
        beyond, order = (">", "ASC") if oldest_first else ("<", "DESC")
        tests = {f"id {beyond} ?": after, "purpose = ?": purpose}
        tests = {test: value for test, value in tests.items() if value}
        clause = f"{' AND '.join([*tests, LISTED[kind]])} ORDER BY id {order} LIMIT ?"
        return self._select(kind, clause, *tests.values(), limit)

    def unfinished_jobs(self) -> list[Job]:
        return self._select(Job, "outcome IS NULL ORDER BY id")

    def save(self, *records: StoredFile | Job) -> None:
        """Adds or replaces them, all or none."""
        with self._database:
            for record in records:
                row = msgspec.structs.asdict(record)
                for name in row.keys() & JSON_COLUMNS:
                    if row[name] is not None:
                        row[name] = msgspec.json.encode(row[name]).decode()
                columns, places = ", ".join(row), ", ".join("?" * len(row))
                statement = f"REPLACE INTO {record.TABLE} ({columns}) VALUES ({places})"
                self._database.execute(statement, list(row.values()))

    def add_upload(self, file: StoredFile, upload: Path) -> None:
        path = upload.replace(self.contents / file.id)
        try:
            sync_folder(self.contents)
            self.save(file)
        except BaseException:
            path.unlink()
            raise

    def add_job(self, job: Job) -> None:
        if (purpose := self.get(StoredFile, job.input_file_id).purpose) != "batch":
            raise InvalidValue(f"The file's purpose is {purpose}, not batch.", "input_file_id")
        self.save(job)

    def update_job(self, job: Job) -> None:
        if not (saved := self.get(Job, job.id)).outcome and saved != job:
            self.save(job)

    def end_job(self, job: Job) -> None:
        """Lists the job's results as files, in the transaction that records its end."""
        assert job.ended_at is not None
        expires_at = job.output_lifetime_s and job.ended_at + job.output_lifetime_s
        files: dict[str, StoredFile] = {}
        for role, file_id in zip(("output", "error"), job.result_file_ids, strict=True):
            path, name = self.contents / file_id, f"{job.id}_{role}.jsonl"
            if size := path.exists() and path.stat().st_size:
                file = StoredFile(file_id, name, "batch_output", size, job.ended_at, expires_at)
                files[f"{role}_file_id"] = file
            else:
                path.unlink(missing_ok=True)
        sync_folder(self.contents)
        listed = {column: file.id for column, file in files.items()}
        self.save(msgspec.structs.replace(job, **listed), *files.values())

    def delete_file(self, file_id: str) -> None:
        if not self._select(StoredFile, "id = ?", file_id):
            raise _not_found(StoredFile, file_id)
        for job in self._select(Job, "outcome IS NULL AND input_file_id = ?", file_id):
            raise Conflict(f"The batch {job.id} is reading this file. Cancel it, or let it end.")
        (self.contents / file_id).unlink(missing_ok=True)
        with suppress(sqlite3.OperationalError), self._database:
            self._database.execute("DELETE FROM files WHERE id = ?", [file_id])

    def delete_expired_files(self) -> None:
        unread = "id NOT IN (SELECT input_file_id FROM batches WHERE outcome IS NULL)"
        for file in self._select(StoredFile, f"expires_at <= ? AND {unread}", time.time()):
            self.delete_file(file.id)

    def _select(self, kind: type[Record], clause: str, *values: object) -> list[Record]:
        rows = self._database.execute(f"SELECT * FROM {kind.TABLE} WHERE {clause}", values)
        return [msgspec.convert(_fields(dict(row)), kind) for row in rows]

    def _has_content(self, file_id: str) -> bool:
        return (self.contents / file_id).is_file()

    def _migrate(self) -> None:
        version = self._database.execute("PRAGMA user_version").fetchone()[0]
        if version > len(MIGRATIONS):
            raise DataDirUnusable(
                f"The data folder {self._folder} has format version {version}, and this release "
                f"reads up to {len(MIGRATIONS)}. Upgrade Vergence, or pass another --data-dir."
            )
        for reached, step in enumerate(MIGRATIONS[version:], start=version + 1):
            self._database.executescript(f"BEGIN; {step} PRAGMA user_version = {reached}; COMMIT;")


def _not_found(kind: type[StoredFile | Job], record_id: str) -> NotFound:
    return NotFound(f"There is no {kind.NOUN} {record_id!r:.200}. See GET /v1/{kind.TABLE}.")


def _fields(row: dict[str, Any]) -> dict[str, Any]:
    return row | {name: msgspec.json.decode(row[name] or "null") for name in JSON_COLUMNS & {*row}}
