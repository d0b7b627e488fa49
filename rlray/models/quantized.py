"""Checkpoints that ship quantized, in FP8 or in gpt-oss's MXFP4. They are dequantized as they are read."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rlray.errors import UserError
from rlray.models.weight_files import MappedFiles, StoredTensors

Quantization = Mapping[str, Any]
"""The `quantization_config` of a config.json."""

_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# Despite the first one's name, a weight is multiplied by each of these.
_FP8_SCALE_SUFFIXES = ("_scale_inv", "_scale")
# These quantize activations and the KV cache, which an unquantized model does not do.
_ACTIVATION_SCALES = ("activation_scale", ".input_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale")


def check_quantization(quantization: Quantization, model_type: str) -> None:
    """Raises a UserError unless `Dequantized` can read such a checkpoint."""
    method = quantization.get("quant_method", "bitsandbytes")  # Its early configs name no method.
    if method == "fp8" or (method == "mxfp4" and model_type == "gpt_oss"):
        return
    raise UserError(
        f"model: its quant_method is {method}, and only fp8 and gpt-oss's mxfp4 can be read. "
        "Name the unquantized model. To train on a 4-bit base, set lora.rank and lora.quantize=nf4."
    )


def check_unquantized(folder: Path) -> None:
    """Raises a UserError for FP8 weights in a folder whose config names none. Transformers would drop their scales."""
    tensors = Dequantized(MappedFiles(folder), quantization=None)
    for name in tensors.names():
        tensors.read(name)


class Dequantized:
    """Presents `StoredTensors` as those of an unquantized checkpoint. A tensor without scales is left as it is."""

    def __init__(self, stored: StoredTensors, quantization: Quantization | None) -> None:
        self._stored = stored
        self._fp8_block = (quantization or {}).get("weight_block_size")
        self._fp8_scales: dict[str, str] = {}
        """The name of each FP8 weight's scales."""
        self._mxfp4_names: set[str] = set()
        """The weights that are stored as NAME_blocks and NAME_scales."""
        self._names = set(stored.names())
        if quantization and quantization["quant_method"] == "fp8":
            self._find_fp8_weights()
        elif quantization:
            self._find_mxfp4_weights()

    def names(self) -> list[str]:
        return sorted(self._names)

    def is_quantized(self, name: str) -> bool:
        return name in self._fp8_scales or name in self._mxfp4_names

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._mxfp4_names:
            return self._stored.shape(name)
        experts, outputs, blocks, block_bytes = self._stored.shape(f"{name}_blocks")
        return experts, blocks * block_bytes * 2, outputs

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """MXFP4 comes out in bf16, which holds it exactly, and FP8 in fp32."""
        if name in self._mxfp4_names:
            blocks = self._stored.read(f"{name}_blocks", rows)
            scales = self._stored.read(f"{name}_scales", rows)
            unpacked: Tensor = convert_moe_packed_tensors(blocks, scales)
            return unpacked

        tensor = self._stored.read(name, rows)
        has_scales = name in self._fp8_scales
        if has_scales != (tensor.dtype in _FP8_DTYPES):
            fault = "has FP8 scales" if has_scales else "has no scales that the config and the files describe"
            raise UserError(f"model: {name} is stored as {tensor.dtype}, but {fault}")
        return tensor.float().mul_(self._scale_of_each_element(name, rows)) if has_scales else tensor

    def _find_fp8_weights(self) -> None:
        self._names = {name for name in self._names if not name.endswith(_ACTIVATION_SCALES)}
        for name in self._names:
            for suffix in _FP8_SCALE_SUFFIXES:
                if name + suffix in self._names:
                    self._fp8_scales.setdefault(name, name + suffix)
        self._names -= set(self._fp8_scales.values())

    def _find_mxfp4_weights(self) -> None:
        for stored_name in self._stored.names():
            name = stored_name.removesuffix("_blocks")
            if name == stored_name or f"{name}_scales" not in self._names:
                continue
            shape = self._stored.shape(stored_name)
            if len(shape) != 4 or shape[:-1] != self._stored.shape(f"{name}_scales"):
                raise UserError(f"model: the MXFP4 blocks and scales of {name} do not fit each other")
            self._names -= {stored_name, f"{name}_scales"}
            self._names.add(name)
            self._mxfp4_names.add(name)

    def _scale_of_each_element(self, name: str, rows: range | None) -> Tensor:
        """Returns scales that broadcast to those rows. A stored one covers the tensor, an expert, a row or a block."""
        shape = self._stored.shape(name)
        scales = self._stored.read(self._fp8_scales[name])
        if scales.dtype == torch.uint8:  # These are exponents, in the E8M0 format.
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.float().reshape(*scales.shape, *[1] * (len(shape) - scales.dim()))
        block_shape = [1] * len(shape)
        if self._fp8_block:
            block_shape[-2:] = self._fp8_block

        for dim, (size, count, block) in enumerate(zip(shape, scales.shape, block_shape, strict=True)):
            if count == 1:
                continue
            if count not in (size, math.ceil(size / block)):
                raise UserError(f"model: the FP8 scales of {name} do not fit its shape {shape} and weight_block_size")
            indices = torch.arange(rows.start, rows.stop) if dim == 0 and rows is not None else torch.arange(size)
            scales = scales.index_select(dim, indices if count == size else indices // block)
        return scales


def dequantized_weights(folder: Path, quantization: Quantization, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns all of a folder's tensors by their stored names. Those that were quantized are in `dtype`."""
    tensors = Dequantized(MappedFiles(folder), quantization)
    weights = {}
    for name in tensors.names():
        tensor = tensors.read(name)
        weights[name] = tensor.to(dtype) if tensors.is_quantized(name) else tensor
    return weights
