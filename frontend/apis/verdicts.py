"""What becomes of each request field of another server's that is not honoured.

A field is honoured by declaring it in a body or in params/. The others are harmless, or refused
unless their value asks for nothing. A field that is in none of these is ignored, and logged once.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from ..errors import RequestTooLarge, UnsupportedParameter
from ..params.validation import log_ignored

MAX_FIELDS = 1 << 14

CONSTRAINTS = "structured_outputs."  # any unknown one is refused, since it may be a misspelling
CHAT, TEXT, TOKENIZE = {"chat"}, {"text"}, {"tokenize"}
RESPONSES, MESSAGES, EMBEDDINGS = {"responses"}, {"messages"}, {"embeddings"}
BLOCKS = RESPONSES | MESSAGES
CHATS = CHAT | BLOCKS
ANSWERS = CHATS | TEXT

HARMLESS = {
    # For accounts, storage and routing.
    "metadata", "safety_identifier", "service_tier", "store", "user", "request_id", "session_id",
    "access_programs", "storage_routing", "billing_policy", "inference_geo", "user_profile_id",
    "workspace_id", "diagnostics", "client_metadata", "fallback_credit_token",
    # For speed or transport.
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_interval",
    "cache_control", "speed", "server_timeout_minutes", "image",
    "stream_options.include_obfuscation", "guided_decoding_backend",
    "structured_outputs.disable_fallback", "vllm_xargs.debug",
    # They act only beside a field that is refused, or on a route that is not served.
    "length_penalty", "truncation_side", "repetition_ngram_threshold", "return_mm_kwargs",
    "routed_experts_prompt_start", "return_token_offsets", "max_tool_calls", "background_options",
    "vllm_xargs.window_size", "vllm_xargs.whitelist_token_ids",
    # It acts only on slow tokenizers. No space is ever added.
    "spaces_between_special_tokens",
}  # fmt: skip


class Refused(NamedTuple):
    routes: set[str]
    accepted: list[Any]  # beside null, the values that ask for nothing
    advice: str = "Leave it out."


NO_REPEATS = "Leave it out, or use no_repeat_ngram_size or repetition_detection."
USE_CHATS = "Leave it out, or use /v1/chat/completions."
KEEP_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
REFUSED = {
    # OpenAI's
    "audio": Refused(CHAT, []),
    "best_of": Refused(ANSWERS, [1]),
    "echo": Refused(ANSWERS, [False]),
    "function_call": Refused(CHAT, ["none", "auto"], "Use tool_choice."),
    "functions": Refused(CHAT, [[]], "Use tools."),
    "modalities": Refused(CHAT, [["text"]]),
    "moderation": Refused(CHATS, []),
    "suffix": Refused(TEXT, [""]),
    "web_search_options": Refused(CHAT, []),
    "background": Refused(RESPONSES, [False], "Stream the response, or use /v1/batches."),
    "context_management": Refused(BLOCKS, [[], KEEP_THINKING], 'Use "truncation": "auto".'),
    "conversation": Refused(RESPONSES, [], "Use previous_response_id."),
    "logprobs": Refused(BLOCKS, [False], USE_CHATS),
    "prompt": Refused(RESPONSES, [], "Send its text as instructions."),
    "top_logprobs": Refused(BLOCKS, [0], USE_CHATS),
    # Anthropic's
    "compaction": Refused(MESSAGES, [], 'Use "truncation": "auto".'),
    "container": Refused(MESSAGES, []),
    "fallbacks": Refused(MESSAGES, [[]]),
    "mcp_servers": Refused(MESSAGES, [[]], "Call them from the client, as tools."),
    "resumption": Refused(MESSAGES, []),
    "thread": Refused(MESSAGES, [], "Send the whole conversation."),
    # vLLM's
    "embed_dtype": Refused(EMBEDDINGS, ["float32"]),
    "endianness": Refused(EMBEDDINGS, ["native", "little"]),
    "chat_template": Refused(
        CHATS | TOKENIZE | EMBEDDINGS, [], "Start the server with --chat-template."
    ),
    "ec_transfer_params": Refused(ANSWERS, [{}]),
    "guided_whitespace_pattern": Refused(ANSWERS, []),
    "kv_transfer_params": Refused(ANSWERS, [{}]),
    "logits_processors": Refused(ANSWERS, [[]]),
    "logprob_token_ids": Refused(ANSWERS, [[]], "Leave it out, and ask for the top logprobs."),
    "prompt_embeds": Refused(TEXT, []),
    "prompt_logprobs": Refused(ANSWERS, []),
    "return_prompt_text": Refused(CHAT, [False], "Use return_token_ids."),
    "return_token_strs": Refused(TOKENIZE, [False]),
    "structural_tag": Refused(ANSWERS, [""]),
    "truncate_prompt_tokens": Refused(
        ANSWERS | EMBEDDINGS, [], 'Leave it out, or use "truncation": "auto".'
    ),
    "use_beam_search": Refused(ANSWERS, [False]),
    "vllm_xargs.ngram_size": Refused(ANSWERS, [0], NO_REPEATS),  # DeepSeek-OCR's, within a window
    "watermarking": Refused(ANSWERS, [False]),
    # LMDeploy's
    "do_preprocess": Refused(CHAT, [True], "Send a raw prompt to /v1/completions."),
    "image_data": Refused(CHAT, [[]], "Put the images in the messages."),
    "input_ids": Refused(CHAT, [[]], "Send token ids to /v1/completions."),
    "migration_request": Refused(ANSWERS, []),
    "preserve_cache": Refused(ANSWERS, [False]),
    "repetition_ngram_size": Refused(ANSWERS, [0], NO_REPEATS),
    "return_logprob": Refused(CHAT, [False], "Use logprobs."),
    "return_routed_experts": Refused(ANSWERS, [False]),
    "with_cache": Refused(ANSWERS, [False]),
}


def check_undeclared(
    fields: dict[str, Any], declared: Collection[str], route: set[str], prefix: str = ""
) -> None:
    """Refuses those of an object's other fields that ask for something which is not done."""
    if len(fields) > MAX_FIELDS:  # a body has room for millions, which would take seconds
        raise RequestTooLarge(f"The request has more than {MAX_FIELDS} fields. Send fewer.")
    for key in fields.keys() - declared:
        name, value = f"{prefix}{key}", fields[key]
        if prefix == CONSTRAINTS and value and name not in HARMLESS:
            raise UnsupportedParameter(f"{name:.80} is not supported. Leave it out.", name[:80])
        if (refused := REFUSED.get(name)) and route <= refused.routes:
            if value is not None and not any(_reads_as(value, each) for each in refused.accepted):
                raise UnsupportedParameter(f"{name} is not supported. {refused.advice}", name)
        elif name not in HARMLESS:
            log_ignored("request", [name])


def _reads_as(value: Any, expected: Any) -> bool:
    with suppress(msgspec.ValidationError):
        value = msgspec.convert(value, type(expected), strict=False)
    return value == expected
