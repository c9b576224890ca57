"""Tells the special tokens that frame a conversation from those that are a model's own markup."""

import re
from collections.abc import Iterable

from ..families import Preprocessor
from ..text.tokenizer import Tokenizer

# Never trained, so they mean nothing. A tokenizer may have a <|pad|>, and pad with another token.
RESERVED = re.compile(r"<\|?(reserved\w*|unused\w*|pad)\|?>")


def control_ids(
    tokenizer: Tokenizer, family: Preprocessor | type[Preprocessor], template_texts: Iterable[str]
) -> frozenset[int]:
    """The special tokens of the chat template, the processor, padding and stopping.

    `template_texts` are the template's source, and what it renders, since it may piece a token
    together from a role's name.
    """
    written = "\n".join([*template_texts, *tokenizer.named_tokens.values()])
    return (tokenizer.eos_token_ids & tokenizer.special_ids) | {
        token
        for text, token in tokenizer.special_tokens
        if text in written or RESERVED.fullmatch(text) or re.fullmatch(family.control_tokens, text)
    }
