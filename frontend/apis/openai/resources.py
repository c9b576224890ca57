"""The bodies that describe models, files and batches. A struct's tag is its `object` field."""

from typing import Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

Item = TypeVar("Item")
UploadPurpose = Literal["batch", "user_data", "vision", "assistants"]


class Resource(Struct, tag_field="object"):
    pass


class List(Resource, Generic[Item], tag="list"):
    data: list[Item]


class Page(List[Item]):
    first_id: str | None
    last_id: str | None
    has_more: bool


class Model(Resource, tag="model"):
    id: str
    created: int
    owned_by: str
    max_model_len: int | UnsetType = UNSET  # once the model has loaded
    parent: str | UnsetType = UNSET  # of an adapter, the model


class File(Resource, tag="file"):
    id: str
    filename: str
    purpose: Literal[UploadPurpose, "batch_output"]
    bytes: int
    created_at: int
    expires_at: int | None
    status: Literal["processed"]


class DeletedFile(Resource, tag="file"):
    id: str
    deleted: bool


BatchStatus = Literal[
    "validating", "in_progress", "cancelling", "completed", "failed", "expired", "cancelled"
]


class BatchProblem(Struct):
    code: str
    message: str
    param: str | None
    line: int | None


class RequestCounts(Struct):
    total: int
    completed: int
    failed: int


class InputTokensDetails(Struct):
    cached_tokens: int


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class BatchUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class Batch(Resource, tag="batch"):
    id: str
    status: BatchStatus
    model: str
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None
    errors: List[BatchProblem] | None
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    created_at: int
    expires_at: int
    in_progress_at: int | None
    cancelling_at: int | None
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelled_at: int | None
    request_counts: RequestCounts
    usage: BatchUsage
