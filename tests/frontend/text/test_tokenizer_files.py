import base64
import io
import json
import textwrap

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from support.tiny import SMOLLM
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.errors import StartupError
from vergence.frontend.text.tokenizer import Tokenizer

CORPUS = [*textwrap.__loader__.get_source("textwrap").splitlines(), *["猫在桌子上"] * 20]
SYMBOLS = ["▁▁▁▁▁▁", "<table>", "\n\n", "[UNUSED_TOKEN_145]"]
TIKTOKEN = b"".join(b"%s %d\n" % (base64.b64encode(bytes([33 + i])), i) for i in range(200))
FRAGMENTS = [" ", "  ", "\n", "<table>", "<s>", "<|im_end|>", "<0x41>", "猫", "the", "e", "-", "▁"]
texts = st.lists(
    st.sampled_from(FRAGMENTS) | st.sampled_from(CORPUS) | st.text(max_size=3), max_size=10
).map("".join)


def train(**options):
    like_internlm2 = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "add_dummy_prefix": False,
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        vocab_size=900,
        user_defined_symbols=SYMBOLS,
        minloglevel=2,
        **like_internlm2 | options,
    )
    return file.getvalue()


def load(folder, model):
    """As in InternVL2, the settings rename an unused piece and add one beyond the model."""
    spare = [piece.piece for piece in ModelProto.FromString(model).pieces].index(SYMBOLS[-1])
    names = {1: "<s>", 2: "</s>", spare: "<|im_end|>", 900: "<img>"}
    config = {
        "tokenizer_class": "InternLM2Tokenizer",
        "eos_token": "</s>",
        "added_tokens_decoder": {i: {"content": n, "special": True} for i, n in names.items()},
    }
    (folder / "tokenizer.model").write_bytes(model)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("not what the model's own code reads")
    return Tokenizer(Checkpoint.open(str(folder)), ["<|im_end|>"])


@pytest.fixture(scope="module")
def model():
    return train()


@pytest.fixture(scope="module")
def reference(model):
    return sentencepiece.SentencePieceProcessor(model_proto=model)


@pytest.fixture(scope="module")
def tokenizer(model, tmp_path_factory):
    return load(tmp_path_factory.mktemp("internlm2"), model)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(texts)
def test_text_has_sentencepieces_ids(tokenizer, reference, text):
    ids = tokenizer.encode(tokenizer.escape(text))
    assert ids == reference.encode(text)
    assert tokenizer.decode(ids) == reference.decode(ids)


def test_renamed_and_appended_tokens_keep_their_ids(tokenizer, reference):
    end = reference.piece_to_id(SYMBOLS[-1])
    expected = [1, *reference.encode("the "), end, 900, *reference.encode(" text")]
    assert tokenizer.encode("the <|im_end|><img> text", add_start=True) == expected
    assert tokenizer.decode(expected, skip_special=False) == "<s>the <|im_end|><img> text"
    assert tokenizer.eos_token_ids == {2, end}
    assert end not in tokenizer.encode(SYMBOLS[-1])
    exported = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    assert exported.encode("the <|im_end|><img> text").ids == expected
    assert exported.get_vocab_size() == 901


def test_a_nul_piece_is_read(model, tmp_path):
    proto = ModelProto.FromString(model)
    proto.pieces[899].piece = "\0"
    tokenizer = load(tmp_path, proto.SerializeToString())
    assert tokenizer.encode("\0") == [899]
    assert tokenizer.token_bytes(899) == b"\0"


@pytest.mark.parametrize("option", [{"add_dummy_prefix": True}, {"byte_fallback": False}])
def test_another_kind_of_model_is_refused(tmp_path, option):
    with pytest.raises(StartupError, match=r"tokenizer\.model.*must be BPE"):
        load(tmp_path, train(**option))


def test_a_cut_off_model_is_refused(model, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(model[:-3])
    with pytest.raises(StartupError, match=r"tokenizer\.model.*cut off"):
        Tokenizer(Checkpoint.open(str(tmp_path)))


@pytest.mark.parametrize(
    "content",
    [b"version https://git-lfs.github.com/spec/v1\n", TIKTOKEN, b"<!DOCTYPE html>"],
    ids=["Git LFS pointer", "tiktoken", "HTML"],
)
def test_a_foreign_file_is_refused(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(StartupError, match=r"tokenizer\.model.*is no SentencePiece model"):
        Tokenizer(Checkpoint.open(str(tmp_path)))


def test_a_vocabulary_and_merges_make_qwens_tokenizer(tmp_path):
    source = Checkpoint.open(SMOLLM).path("tokenizer.json")
    tokenizers.Tokenizer.from_file(str(source)).model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    (tmp_path / "added_tokens.json").write_text('{"<img>": 49152}')
    text = "\n".join([*CORPUS, "It'S 12345 e\u0301 <img>  \r\n"])
    expected = transformers.Qwen2Tokenizer.from_pretrained(tmp_path).encode(text)
    assert Tokenizer(Checkpoint.open(str(tmp_path))).encode(text, add_start=True) == expected
    assert 49152 in expected
