"""Tiny checkpoints with random weights, built and saved by transformers."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

CORPUS = "User: What is in this photo? Describe the picture. Assistant: It is a cat on the table.\n"
VLM_TOKENS = [
    "<end_of_utterance>",
    "<fake_token_around_image>",
    "<global-img>",
    "<image>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
VLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
TEXT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DECODER_SIZES = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


def tiny_tokenizer(special_tokens, eos_token):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=301, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", *special_tokens])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=eos_token, pad_token="<|im_end|>"
    )


def save_with_random_weights(model, folder):
    """The weights are scaled to keep activations near 1, so that every input affects the output."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):  # some heads forget slowly, so that old state matters
            parameter.data = 1.5 * values - 3
        elif parameter.ndim == 3:  # stacked experts, or the taps of a convolution
            parameter.data = 1.5 * values / parameter.shape[2] ** 0.5
        elif parameter.ndim == 1:
            parameter.data = 0.2 * values + name.endswith("weight")
        else:
            parameter.data = 1.5 * values / parameter[0].numel() ** 0.5
    model.save_pretrained(folder)


def save_tiny_text_model(folder, kind="llama", **overrides):
    tokenizer = tiny_tokenizer([], "<|im_end|>")
    tokenizer.chat_template = TEXT_TEMPLATE
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(kind, **DECODER_SIZES | ids | overrides)
    save_with_random_weights(transformers.AutoModelForCausalLM.from_config(config), folder)
    return str(folder)


def save_tiny_vlm(folder):
    """A SmolVLM with tiles of 32 pixels and 16 tokens, and at most 2 x 2 + 1 tiles an image."""
    tokenizer = tiny_tokenizer(VLM_TOKENS, "<end_of_utterance>")
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=16, chat_template=VLM_TEMPLATE
    )
    processor.save_pretrained(folder)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "pad_token_id": None} | DECODER_SIZES | ids,
        vision_config={
            "hidden_size": 48,
            "intermediate_size": 80,
            "num_hidden_layers": 3,
            "num_attention_heads": 3,
            "image_size": 32,
            "patch_size": 4,
        },
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    save_with_random_weights(transformers.Idefics3ForConditionalGeneration(config), folder)
    return str(folder)
