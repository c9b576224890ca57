"""JSON Schemas of what has no declared type: messages, and the responses."""

from ..apis.openai.responses import Json

TEXT: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
NUMBER: Json = {"type": "number"}
BOOLEAN: Json = {"type": "boolean"}


def record(optional: Json | None = None, /, **required: Json) -> Json:
    return {"type": "object", "required": list(required), "properties": required | (optional or {})}


def _list_of(kind: Json) -> Json:
    return {"type": "array", "items": kind}


def _either(*kinds: Json) -> Json:
    return {"anyOf": list(kinds)}


def _or_null(kind: Json) -> Json:
    return _either(kind, {"type": "null"})


def _word(*words: str) -> Json:
    return {"enum": list(words)}


def _integers(*names: str) -> Json:
    return dict.fromkeys(names, INTEGER)


# OpenAI's spelling of a message. The prompt builder takes others too, so it has no one type.
_IMAGE = record({"detail": _word("auto", "low", "high", "original")}, url=TEXT)
_PART = _either(
    record(type=_word("text"), text=TEXT),
    record(type=_word("image_url"), image_url=_either(_IMAGE, TEXT)),
    record(type=_word("video_url"), video_url=record(url=TEXT)),
)
_CALL = record({"id": TEXT, "type": _word("function")}, function=record(name=TEXT, arguments=TEXT))
MESSAGE = record(
    {
        "content": _or_null(_either(TEXT, _list_of(_PART))),
        "tool_calls": _list_of(_CALL),
        **dict.fromkeys(["name", "reasoning_content", "tool_call_id"], _or_null(TEXT)),
    },
    role=_word("system", "developer", "user", "assistant", "tool"),
)
ERROR = record(error=record(message=TEXT, type=TEXT, param=_or_null(TEXT), code=_or_null(TEXT)))


def _completion(kind: str, logprobs: Json, **content: Json) -> Json:
    reason = _word("stop", "length", "tool_calls")
    choice = record(index=INTEGER, **content, logprobs=_or_null(logprobs), finish_reason=reason)
    usage = record(
        **_integers("prompt_tokens", "completion_tokens", "total_tokens"),
        prompt_tokens_details=record(**_integers("cached_tokens", "image_tokens")),
    )
    return record(
        {"truncated": record(**_integers("messages", "images", "tokens"))},
        id=TEXT,
        object=_word(kind),
        created=INTEGER,
        model=TEXT,
        choices=_list_of(choice),
        usage=usage,
    )


_TOKEN: Json = {"token": TEXT, "logprob": NUMBER, "bytes": _list_of(INTEGER)}
CHAT_COMPLETION = _completion(
    "chat.completion",
    record(content=_list_of(record(**_TOKEN, top_logprobs=_list_of(record(**_TOKEN))))),
    message=record(
        {"reasoning_content": TEXT, "tool_calls": _list_of(_CALL)},
        role=_word("assistant"),
        content=_or_null(TEXT),
    ),
)
COMPLETION = _completion(
    "text_completion",
    record(
        tokens=_list_of(TEXT),
        token_logprobs=_list_of(NUMBER),
        top_logprobs=_list_of({"type": "object", "additionalProperties": NUMBER}),
        text_offset=_list_of(INTEGER),
    ),
    text=TEXT,
)

MODEL = record(
    {"max_model_len": INTEGER}, id=TEXT, object=_word("model"), created=INTEGER, owned_by=TEXT
)
MODELS = record(object=_word("list"), data=_list_of(MODEL))
LIVE = record(status=_word("ok"))
HEALTH = record(status=_word("ok"), **_integers("open_requests", "used_kv_blocks", "restarts"))

UPLOAD = record(
    {"expires_after[seconds]": INTEGER, "expires_after[anchor]": _word("created_at")},
    purpose=_word("batch"),
    file={"type": "string", "format": "binary"},
)
FILE = record(
    id=TEXT,
    object=_word("file"),
    filename=TEXT,
    purpose=_word("batch", "batch_output"),
    status=_word("processed"),
    bytes=INTEGER,
    created_at=INTEGER,
    expires_at=_or_null(INTEGER),
)
DELETED_FILE = record(id=TEXT, object=_word("file"), deleted=BOOLEAN)

_STAGES = ("in_progress", "cancelling", "completed", "failed", "expired", "cancelled")
_PROBLEM = record(code=TEXT, message=TEXT, param=_or_null(TEXT), line=_or_null(INTEGER))
BATCH = record(
    id=TEXT,
    object=_word("batch"),
    status=_word("validating", *_STAGES),
    model=TEXT,
    endpoint=TEXT,
    completion_window=TEXT,
    metadata=_or_null({"type": "object", "additionalProperties": TEXT}),
    errors=_or_null(record(object=_word("list"), data=_list_of(_PROBLEM))),
    input_file_id=TEXT,
    output_file_id=_or_null(TEXT),
    error_file_id=_or_null(TEXT),
    **_integers("created_at", "expires_at"),
    **{f"{stage}_at": _or_null(INTEGER) for stage in (*_STAGES, "finalizing")},
    request_counts=record(**_integers("total", "completed", "failed")),
    usage=record(
        **_integers("input_tokens", "output_tokens", "total_tokens"),
        input_tokens_details=record(cached_tokens=INTEGER),
        output_tokens_details=record(reasoning_tokens=INTEGER),
    ),
)


def page_of(kind: Json) -> Json:
    ends = {"first_id": _or_null(TEXT), "last_id": _or_null(TEXT)}
    return record(object=_word("list"), data=_list_of(kind), **ends, has_more=BOOLEAN)
