"""Quantizes a tiny model's files as their makers do. Each function also writes the same values in plain form."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8_MAX = 448


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    """`edit` gets the stored tensors by name, and returns those to store instead."""
    tensors = edit(load_file(folder / "model.safetensors"))
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(copies, folder / "edited", {"format": "pt"})
    shutil.move(folder / "edited", folder / "model.safetensors")
    return folder


def to_mxfp4(plain, folder):
    """Gives gpt-oss's experts random MXFP4 values, packed in `folder` and unpacked in `plain`."""
    generator = torch.Generator().manual_seed(0)

    def quantize(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        exponents = torch.randint(-7, -4, codes.shape[:-1], generator=generator)
        values = (FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
        blocks = codes[..., 0::2] + 16 * codes[..., 1::2]
        return values, {f"{name}_blocks": blocks.byte(), f"{name}_scales": (exponents + 127).byte()}

    return _write_both(plain, folder, quantize, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})


def to_fp8(plain, folder, block=(32, 64)):
    """Rounds the decoder's projections to FP8, with a scale for each block, or else for each tensor."""

    def quantize(name, weight):
        if not name.endswith("_proj.weight") or "vision" in name:
            return None
        rows, columns = block or weight.shape
        values = torch.empty(weight.shape)
        rounded = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
        scales = []
        for top in range(0, weight.shape[0], rows):
            scales.append([])
            for left in range(0, weight.shape[1], columns):
                tile = (slice(top, top + rows), slice(left, left + columns))
                scale = weight[tile].float().abs().max() / FP8_MAX
                rounded[tile] = (weight[tile].float() / scale).to(rounded.dtype)
                values[tile] = rounded[tile].float() * scale
                scales[-1].append(scale)
        if block:
            return values, {name: rounded, f"{name}_scale_inv": torch.tensor(scales)}
        for_activations = {name.replace(".weight", ".activation_scale"): torch.tensor(0.5)}
        return values, {name: rounded, f"{name}_scale_inv": scales[0][0]} | for_activations

    scheme = "dynamic" if block else "static"
    settings = {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}
    return _write_both(plain, folder, quantize, settings)


def _write_both(plain, folder, quantize, settings):
    shutil.copytree(plain, folder)
    values = {}
    stored = {}
    for name, tensor in load_file(plain / "model.safetensors").items():
        values[name], parts = quantize(name, tensor) or (tensor, {name: tensor})
        stored |= parts
    assert stored.keys() != values.keys()
    edit_tensors(folder, lambda _: stored)
    edit_tensors(plain, lambda _: values)
    edit_config(folder, quantization_config=settings)
    return folder
