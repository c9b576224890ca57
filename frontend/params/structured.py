"""OpenAI's and vLLM's fields for structured output, normalized to one Structure."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Required, TypedDict

from msgspec import Meta, Struct

from ..errors import InvalidValue

Schema = dict[str, Any]
Choices = Annotated[list[str], Meta(min_length=1)]

ANY_OBJECT: Schema = {"type": "object"}


class JsonSchemaFormat(TypedDict, total=False):
    name: str | None
    description: str | None
    schema: Required[Schema]
    strict: bool | None  # only False lets keywords that cannot be enforced be passed over


class ResponseFormat(TypedDict, total=False):
    type: Required[Literal["text", "json_object", "json_schema", "regex_schema"]]
    json_schema: JsonSchemaFormat | None
    regex_schema: str | None  # LMDeploy's


class StructuredOutputs(TypedDict, total=False):
    json: Schema | str | None
    json_object: bool | None
    regex: str | None
    choice: Choices | None
    grammar: str | None  # Lark or GBNF


class Structure(NamedTuple):
    """The form that an answer must have, and the field that asked for it."""

    kind: Literal["json", "regex", "choice", "grammar"]
    definition: Any
    param: str
    lenient: bool = False


class StructureFields(Struct, frozen=True, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def structure(self) -> Structure | None:
        given = list(self._structures())
        if len(given) > 1:
            first, second = given[0].param, given[1].param
            raise InvalidValue(f"{first} and {second} both set a format. Keep one.", second)
        return given[0] if given else None

    def _structures(self) -> Iterator[Structure]:
        match self.response_format:
            case {"type": "json_object"}:
                yield Structure("json", ANY_OBJECT, "response_format")
            case {"type": "json_schema", "json_schema": {"schema": schema} as given}:
                lenient = given.get("strict") is False
                yield Structure("json", schema, "response_format.json_schema.schema", lenient)
            case {"type": "json_schema"}:
                raise InvalidValue(
                    'response_format needs "json_schema": {"schema": ...} for this type.',
                    "response_format.json_schema",
                )
            case {"type": "regex_schema", "regex_schema": str(regex)}:
                yield Structure("regex", regex, "response_format.regex_schema")
            case {"type": "regex_schema"}:
                raise InvalidValue(
                    'response_format needs "regex_schema": "..." for this type.',
                    "response_format.regex_schema",
                )
        outputs = self.structured_outputs or {}
        if outputs.get("json_object"):
            yield Structure("json", ANY_OBJECT, "structured_outputs.json_object")
        for kind in ("json", "regex", "choice", "grammar"):
            if (definition := outputs.get(kind)) is not None:
                yield Structure(kind, definition, f"structured_outputs.{kind}")
            if (definition := getattr(self, f"guided_{kind}")) is not None:
                yield Structure(kind, definition, f"guided_{kind}")
