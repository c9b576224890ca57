import json
import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, processors

from support.tiny import SMOLVLM
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.errors import StartupError
from vergence.frontend.text.tokenizer import Tokenizer

seeded = settings(derandomize=True, deadline=None, database=None)
FRAGMENTS = ["<", ">", "|", "<|im_", "end|>", "<|im_end|>", "<image>", " ", "\n", "7", "the", "猫"]
typed_text = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=12).map("".join)


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint.open(SMOLVLM)


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return Tokenizer(checkpoint)


@pytest.fixture(scope="module")
def reference(checkpoint):
    return tokenizers.Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))


@pytest.fixture(scope="module")
def literal_reference(checkpoint):
    reference = tokenizers.Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))
    reference.encode_special_tokens = True
    return reference


@seeded
@given(typed_text)
def test_ids_and_text_equal_the_librarys(tokenizer, reference, text):
    ids = tokenizer.encode(text)
    assert ids == reference.encode(text).ids
    assert tokenizer.decode(ids) == reference.decode(ids)
    assert tokenizer.decode(ids, skip_special=False) == reference.decode(ids, False)


@seeded
@given(st.lists(typed_text, max_size=3))
def test_escaped_pieces_are_plain_text_even_when_joined(tokenizer, literal_reference, pieces):
    ids = tokenizer.encode("<|im_start|>User: " + "".join(map(tokenizer.escape, pieces)))
    assert ids == [1, *literal_reference.encode("User: " + "".join(pieces)).ids]


@settings(seeded, max_examples=15)
@given(typed_text)
def test_a_count_is_a_lower_bound(tokenizer, text):
    text = (text + " word") * 1000
    exact = len(tokenizer.encode(text))
    assert tokenizer.count_at_least([text], 10**9) <= exact


def test_counting_is_close_and_stops_early(tokenizer):
    assert tokenizer.count_at_least([" word" * 20_000], 10**9) > 19_900
    assert 1000 < tokenizer.count_at_least([" word" * 10**7], 1000) < 10_000


def test_token_bytes_are_exact(tokenizer, reference):
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("🦜 é"))) == "🦜 é".encode()
    for token in range(0, 49280, 7):
        assert tokenizer.token_bytes(token).decode(errors="replace") == reference.decode(
            [token], False
        )
    assert tokenizer.token_bytes(49280) == tokenizer.token_bytes(-1) == b""
    assert tokenizer.eos_token_ids == {reference.token_to_id("<end_of_utterance>")}


def test_saved_truncation_and_padding_are_ignored(checkpoint, tokenizer, tmp_path):
    saved = tokenizers.Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))
    saved.enable_truncation(8)
    saved.enable_padding(length=8)
    saved.save(str(tmp_path / "tokenizer.json"))
    loaded = Tokenizer(Checkpoint.open(str(tmp_path)))
    for text in ("one", "<image> two" * 50):
        assert loaded.encode(text) == tokenizer.encode(text)


def test_tokens_listed_only_in_the_config_are_known(checkpoint, tmp_path):
    shutil.copy(checkpoint.path("tokenizer.json"), tmp_path)
    added = {"added_tokens_decoder": {"50000": {"content": "<think>", "special": False}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(added))
    tokenizer = Tokenizer(Checkpoint.open(str(tmp_path)))
    assert tokenizer.encode("<think>") == [50000]
    assert 50000 not in tokenizer.encode(tokenizer.escape("<think>"))
    assert tokenizer.encode(tokenizer.escape("<think>", only_special=True)) == [50000]
    assert tokenizer.decode([50000]) == "<think>"


def test_a_sentencepiece_tokenizer_keeps_its_ids_and_spaces(tmp_path):
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    reference = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    reference.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    reference.add_special_tokens(["<s>", tokenizers.AddedToken("</s>", rstrip=True)])
    reference.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    reference.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(Checkpoint.open(str(tmp_path)))
    for text in ("a b", "a</s>  a<s>a 猫"):
        ids = tokenizer.encode(text, add_start=True)
        assert ids == reference.encode(text).ids
        assert tokenizer.decode(ids) == reference.decode(ids)
    assert tokenizer.encode("<s>a", add_start=True).count(0) == 1


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        Tokenizer(Checkpoint.open(str(tmp_path)))
