"""The routes of /v1/batches."""

from typing import Annotated, get_args

from msgspec import Meta, Struct
from msgspec.structs import asdict
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ..apis.openai import resources as wire
from ..batches.jobs import Jobs
from ..batches.lines import ENDPOINTS
from ..batches.records import Job, Outcome
from ..errors import InvalidValue
from ..params.validation import convert
from .body import BodyBudget
from .exchange import json_response
from .file_routes import CLIENT_LEFT_STATUS, Lifetime, page_response, read_query

UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}

MetadataKey = Annotated[str, Meta(max_length=64)]
MetadataValue = Annotated[str, Meta(max_length=512)]


class BatchRequest(Struct):
    """Start a batch of an uploaded file's requests."""

    input_file_id: str
    endpoint: str
    completion_window: Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,3}[smhd]\Z")] | None = None
    metadata: Annotated[dict[MetadataKey, MetadataValue], Meta(max_length=16)] | None = None
    output_expires_after: Lifetime | None = None


class BatchQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class BatchRoutes:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._bodies = BodyBudget()
        self.routes = [
            Route("/v1/batches", self.create_batch, methods=["POST"]),
            Route("/v1/batches", self.list_batches),
            Route("/v1/batches/{batch_id}", self.retrieve_batch),
            Route("/v1/batches/{batch_id}/cancel", self.cancel_batch, methods=["POST"]),
        ]

    async def create_batch(self, request: Request) -> Response:
        try:
            with self._bodies.reader(request) as reader:
                asked = convert(await reader.json_object(), BatchRequest)
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT_STATUS)
        if asked.endpoint not in ENDPOINTS:
            raise InvalidValue(f"The endpoint must be {' or '.join(ENDPOINTS)}.", "endpoint")
        window = asked.completion_window or "24h"
        job = await self._jobs.create(
            asked.input_file_id,
            asked.endpoint,
            completion_window=window,
            window_s=int(window[:-1]) * UNIT_S[window[-1]],
            output_lifetime_s=asked.output_expires_after and asked.output_expires_after.seconds,
            metadata=asked.metadata,
        )
        return json_response(_describe(job))

    async def list_batches(self, request: Request) -> Response:
        """List batches, newest first."""
        query = read_query(request, BatchQuery)
        jobs = await self._jobs.use(lambda store: store.page(Job, query.limit + 1, query.after))
        return page_response([_describe(self._jobs.current(job)) for job in jobs], query.limit)

    async def retrieve_batch(self, request: Request) -> Response:
        """Give a batch's status and counts."""
        return json_response(_describe(await self._jobs.get(request.path_params["batch_id"])))

    async def cancel_batch(self, request: Request) -> Response:
        """Cancel a batch, keeping the answers that it has."""
        return json_response(_describe(await self._jobs.cancel(request.path_params["batch_id"])))


def _describe(job: Job) -> wire.Batch:
    tally, problem = job.tally, job.problem
    ended = {f"{end}_at": job.ended_at if end == job.outcome else None for end in get_args(Outcome)}
    return wire.Batch(
        id=job.id,
        status=job.status,
        model=job.model_names[0],
        endpoint=job.endpoint,
        completion_window=job.completion_window,
        metadata=job.metadata,
        errors=problem and wire.List([wire.BatchProblem(**asdict(problem))]),
        input_file_id=job.input_file_id,
        output_file_id=job.output_file_id,
        error_file_id=job.error_file_id,
        created_at=job.created_at,
        expires_at=job.expires_at,
        in_progress_at=job.started_at,
        cancelling_at=job.cancelling_at,
        finalizing_at=ended["completed_at"],
        **ended,
        request_counts=wire.RequestCounts(tally.total, tally.completed, tally.failed),
        usage=wire.BatchUsage(
            tally.input_tokens,
            wire.InputTokensDetails(tally.cached_tokens),
            tally.output_tokens,
            wire.OutputTokensDetails(tally.reasoning_tokens),
            total_tokens=tally.input_tokens + tally.output_tokens,
        ),
    )
