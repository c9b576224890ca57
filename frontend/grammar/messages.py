"""The messages between the frontend and the grammar process."""

from ...engine.protocol import Message, Vocabulary


class LoadVocabulary(Message, frozen=True):
    vocabulary: Vocabulary


class VocabularyLoaded(Message, frozen=True):
    """The process is ready for grammars."""


class CheckGrammar(Message, frozen=True):
    grammar: bytes  # llguidance's JSON


class Verdict(Message, frozen=True):
    problem: str  # empty if the grammar compiles


Job = LoadVocabulary | CheckGrammar
Reply = VocabularyLoaded | Verdict
