"""Reference outputs from transformers, and the hub models that tests download."""

import functools
from pathlib import Path

import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from vergence.engine.checkpoint import Checkpoint
from vergence.frontend import StartupError

from .clips import every_frame

TOLERANCE = 1e-3
TINY_TOLERANCE = 1e-4
# If transformers cannot load a checkpoint's layout, this subfolder has the same model in its own.
TWIN = "transformers"
# These are small and public, so failing to get one is a fault and never a reason to skip.
REQUIRED_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "HuggingFaceTB/SmolVLM-500M-Instruct",
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
}


def downloaded(name):
    """Downloads a hub model and returns its folder. Only an optional model may skip the test."""
    try:
        checkpoint = Checkpoint.open(name)
        checkpoint.fetch_weights()
    except StartupError as error:
        if name not in REQUIRED_MODELS:
            pytest.skip(str(error))
        pytest.fail(
            f"The tests need {name}. {error}\n"
            f"Try `hf download {name}`. If that fails too, check the network and HF_HUB_OFFLINE. "
            "If it works, the fault is in engine/checkpoint.py.",
            pytrace=False,
        )
    return checkpoint.folder


def decoded(video, frame_rate):
    """A video file's frames and metadata, as a transformers processor takes them."""
    frames = every_frame(video)
    return frames, VideoMetadata(len(frames), frame_rate, duration=len(frames) / frame_rate)


class Reference:
    """A checkpoint's processor and model, loaded by transformers in float32."""

    def __init__(self, folder, **config):
        folder = Path(folder, TWIN) if Path(folder, TWIN).exists() else folder
        self.sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        if self.sees:
            self.processor = transformers.AutoProcessor.from_pretrained(folder)
            # Only images have a Pillow back end, so the whole processor cannot be asked for it.
            images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
            self.processor.image_processor = images
            loader = transformers.AutoModelForImageTextToText
        else:
            self.processor = transformers.AutoTokenizer.from_pretrained(folder)
            loader = transformers.AutoModelForCausalLM
        self.model = loader.from_pretrained(folder, dtype=torch.float32, **config)
        self.image_token_id = getattr(self.model.config, "image_token_id", None)

    def inputs(self, question, images=(), **processor_kwargs):
        """The model's inputs for one user turn: the images, then the question."""
        parts = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
        messages = [{"role": "user", "content": parts if self.sees else question}]
        text = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        media = {"images": list(images), **processor_kwargs} if images else {}
        return self.processor(text=text, add_special_tokens=False, return_tensors="pt", **media)

    def video_inputs(self, question, video, frame_rate, **processor_kwargs):
        """The model's inputs for one user turn: a video file's bytes, then the question."""
        frames, metadata = decoded(video, frame_rate)
        content = [{"type": "video"}, {"type": "text", "text": question}]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
        media = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": True}
        return self.processor(
            text=text, add_special_tokens=False, return_tensors="pt", **media | processor_kwargs
        )

    @torch.no_grad()
    def logprobs(self, inputs, answer):
        """Teacher-forced logprobs, [answer tokens, vocabulary], for the token ids in `answer`."""
        prompt_length = inputs["input_ids"].shape[1]
        self.model.generation_config.eos_token_id = None
        forced = self.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=len(answer),
            prefix_allowed_tokens_fn=lambda _, ids: [answer[len(ids) - prompt_length]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(forced.logits).log_softmax(-1)


reference_for = functools.lru_cache(maxsize=1)(Reference)


def assert_greedy_equal(answer, expected, tolerance=TOLERANCE):
    """Within the tolerance, every logprob matches and every token is the reference's argmax."""
    assert len(answer.logprobs) == len(expected) > 0
    for token, row in zip(answer.logprobs, expected, strict=True):
        for each in [token, *token.alternatives]:
            assert each.logprob == pytest.approx(row[each.token_id].item(), abs=tolerance)
        assert row.max() - row[token.token_id] <= tolerance


async def answer_of(engine, messages, params, **options):
    async with engine.open_chat(messages, params, **options) as generation:
        (answer,) = await generation.collect()
    return answer
