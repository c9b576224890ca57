"""Gemma's sizes, prompts and tokens, against transformers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from support.tiny import tiny_tokenizer
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.specs.gemma import IMAGE_TOKEN_BUDGETS
from vergence.frontend.families import PartSettings
from vergence.frontend.families.gemma4 import Gemma4
from vergence.frontend.text.tokenizer import Tokenizer

GEMMA4 = Gemma4(
    patch_size=16,
    merge_size=3,
    resample=3,
    most_tokens=560,
    image_tokens=280,
    frame_tokens=70,
    num_frames=32,
)
SIDES = st.integers(1, 40) | st.integers(1, 9000)


@given(SIDES, SIDES, st.sampled_from(IMAGE_TOKEN_BUDGETS[:4]))
def test_an_image_gets_transformers_size(width, height, tokens):
    layout = GEMMA4.configure({"max_soft_tokens": tokens}).layout(width, height)
    assert layout.size[::-1] == get_aspect_ratio_preserving_size(height, width, 16, 9 * tokens, 3)
    assert 0 < layout.items[0].tokens <= tokens


def test_a_request_cannot_exceed_the_budget_that_was_planned():
    with pytest.raises(ValueError, match=r"one of \[70, 140, 280, 560\]"):
        GEMMA4.configure({"max_soft_tokens": 1120})


@pytest.mark.parametrize(
    ("part", "tokens"),
    [
        (PartSettings("low"), 70),
        (PartSettings(max_pixels=400_000), 140),
        (PartSettings(max_pixels=1), 70),
        (PartSettings(min_pixels=1e9), 560),
    ],
)
def test_a_part_s_pixels_choose_a_budget(part, tokens):
    assert GEMMA4.for_part(part, is_video=False).image_tokens == tokens


def test_html_in_a_user_s_text_keeps_its_tokens(tmp_path):
    theirs = tiny_tokenizer([], "<|im_end|>")
    theirs.add_tokens(["<table>", "</td>", "<unused1>"])
    theirs.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    ours = Tokenizer(Checkpoint.open(str(tmp_path)))
    assert ours.encode(ours.escape("<table>a</td>")) == theirs.encode("<table>a</td>")
    assert len(ours.encode(ours.escape("<unused1>"))) > 1
