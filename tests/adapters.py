"""Random adapters made by PEFT alone, as the reference that merges are checked against."""

import bitsandbytes as bnb
import peft
import torch

from rlray.weights.buckets import Weights
from tests.tiny import load_plain


@torch.no_grad()
def plain_base(folder, lora):
    """The frozen model. With `lora.quantize`, its linear layers are rounded to NF4."""
    model = load_plain(folder)
    if not lora.quantize:
        return model
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = bnb.functional.quantize_nf4(layer.weight.bfloat16().float())
            layer.weight.copy_(bnb.functional.dequantize_nf4(*packed))
    return model


@torch.no_grad()
def adapted(folder, lora, seed):
    """A PeftModel whose adapter moves every log-prob."""
    torch.manual_seed(seed)
    targets = lora.targets or "all-linear"
    matrices = None
    if "experts" in targets:
        targets = [target for target in targets if target != "experts"]
        matrices = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, target_parameters=matrices)
    model = peft.get_peft_model(plain_base(folder, lora), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.03)
    return model.eval()


@torch.no_grad()
def make_adapter(folder, model, size=0.03, **options):
    """Saves a PEFT folder with a random adapter of rank 4 for a loaded model, and returns the PeftModel."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "vision" in name:  # An adapter that is trained on text leaves these as they began.
            continue
        if "lora_B" in name or "lora_embedding_A" in name:
            parameter.normal_(std=size)
        elif "modules_to_save" in name:
            parameter += size * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def adapter_buckets(model, dtype=torch.float32):
    return list(Weights(peft.get_peft_model_state_dict(model), dtype, 20_000).buckets())
