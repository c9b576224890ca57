"""LoRA adapters with random weights, built and saved by peft."""

import warnings

import peft
import torch

from .reference import Reference


def adapted(base, folder, seed, strength=1.0, **settings):
    """Saves an adapter of `base` in `folder`, and returns the reference that runs with it."""
    reference = Reference(base)
    settings = {"target_modules": "all-linear", "r": 16, "lora_alpha": 32} | settings
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(reference.model, peft.LoraConfig(**settings))
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.named_parameters():
            if ".lora_A." in name or ".lora_B." in name:
                values = torch.randn(parameter.shape, generator=generator)
                parameter.data = 0.4 * strength * values / parameter[0].numel() ** 0.5
        model.save_pretrained(folder)
    return reference
