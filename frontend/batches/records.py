"""What the data folder records of a file and of a job. Times are Unix seconds."""

from typing import ClassVar, Literal

from msgspec import Struct, field

from ..apis.openai.resources import BatchStatus
from .results import Failure, Tally

Outcome = Literal["completed", "failed", "expired", "cancelled"]


class StoredFile(Struct):
    TABLE: ClassVar[str] = "files"
    NOUN: ClassVar[str] = "file"

    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int | None


class Job(Struct, kw_only=True):
    TABLE: ClassVar[str] = "batches"
    NOUN: ClassVar[str] = "batch"

    id: str
    endpoint: str
    input_file_id: str
    model_names: list[str]  # what its lines may call the model, even if the server renames it
    checkpoint: str  # the fingerprint of the only model that may answer
    completion_window: str
    output_lifetime_s: int | None
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int

    started_at: int | None = None
    cancelling_at: int | None = None
    ended_at: int | None = None
    outcome: Outcome | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    tally: Tally = field(default_factory=Tally)  # for display: resuming recounts the results
    problem: Failure | None = None  # why it failed, or is blocked

    @property
    def result_file_ids(self) -> tuple[str, str]:
        """These grow as the job runs, and are listed when it ends, unless they are empty."""
        stem = self.id.replace("batch_", "file-")
        return f"{stem}-output", f"{stem}-error"

    @property
    def status(self) -> BatchStatus:
        if self.outcome:
            return self.outcome
        if self.cancelling_at:
            return "cancelling"
        return "in_progress" if self.started_at else "validating"
