"""The routes that run the engine, and the dialect that each speaks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct

from ..errors import RequestError
from ..outputs import Tokenization
from .anthropic import schema as anthropic
from .anthropic.body import MessagesRequest
from .anthropic.writer import error_body as anthropic_error_body
from .openai import bodies
from .openai import responses as openai
from .openai.embeddings import EmbeddingRequest, Embeddings
from .openai.errors import error_body as openai_error_body
from .responses import schema as responses
from .responses.body import ResponsesRequest
from .responses.writer import error_body as responses_error_body


class EngineRoute(NamedTuple):
    body: Any  # the Struct of its requests
    reply: Any
    summary: str = ""  # if the body's docstring does not say what it does


CHAT_PATH, TEXT_PATH = "/v1/chat/completions", "/v1/completions"
CHAT_BATCH_PATH, TOKENIZE_PATH = f"{CHAT_PATH}/batch", "/tokenize"
RESPONSES_PATH, MESSAGES_PATH = "/v1/responses", "/v1/messages"
EMBEDDINGS_PATH, DETOKENIZE_PATH = "/v1/embeddings", "/detokenize"

COUNT = "Count the tokens of such a request."
GENERATING = {
    CHAT_PATH: EngineRoute(bodies.ChatRequest, openai.ChatCompletion),
    CHAT_BATCH_PATH: EngineRoute(bodies.ChatBatchRequest, openai.ChatCompletion),
    TEXT_PATH: EngineRoute(bodies.CompletionRequest, openai.Completion),
    RESPONSES_PATH: EngineRoute(ResponsesRequest, responses.Response),
    MESSAGES_PATH: EngineRoute(MessagesRequest, anthropic.Reply),
}
COUNTING = {
    TOKENIZE_PATH: EngineRoute(bodies.TokenizeRequest, Tokenization),
    f"{RESPONSES_PATH}/input_tokens": EngineRoute(ResponsesRequest, responses.InputTokens, COUNT),
    f"{MESSAGES_PATH}/count_tokens": EngineRoute(MessagesRequest, anthropic.TokenCount, COUNT),
}
ROUTES = {
    **GENERATING,
    **COUNTING,
    EMBEDDINGS_PATH: EngineRoute(EmbeddingRequest, Embeddings),
    DETOKENIZE_PATH: EngineRoute(bodies.DetokenizeRequest, openai.Detokenized),
}


def error_shape(path: str) -> Callable[[RequestError], Struct]:
    if path.startswith(MESSAGES_PATH):
        return anthropic_error_body
    return responses_error_body if path.startswith(RESPONSES_PATH) else openai_error_body
