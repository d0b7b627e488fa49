"""Converts an exported model to bf16 without losing what it has learned.

Training moves most weights by less than half the distance between two bf16 values, so rounding to the nearest puts them
back where they began. Rounding up or down at random keeps each weight's change on average.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from rlray.learner.model_files import INDEX_FILE
from rlray.models.lora import stochastic_round_to_bf16


def round_folder_to_bf16(folder: Path) -> None:
    """Rewrites a Hugging Face folder, one file at a time. Vectors stay in fp32, since some models need them so."""
    config = json.loads((folder / "config.json").read_bytes())
    # A model that was trained in bf16 has been sampled and evaluated as its weights round to the nearest.
    trained_in_bf16 = config.get("dtype") == "bfloat16"
    rng = torch.Generator().manual_seed(0)
    total_size = 0
    for file in sorted(folder.glob("*.safetensors")):
        tensors = load_file(file)
        for name, tensor in sorted(tensors.items()):
            if tensor.dtype == torch.float32 and tensor.dim() > 1:
                tensors[name] = tensor.bfloat16() if trained_in_bf16 else stochastic_round_to_bf16(tensor, rng)
            total_size += tensors[name].nbytes
        file.unlink()  # The tensors that were not converted are still mapped from it.
        save_file(tensors, file, {"format": "pt"})

    for section in (config, config.get("text_config") or {}):
        section["dtype"] = "bfloat16"
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if (folder / INDEX_FILE).exists():
        index = json.loads((folder / INDEX_FILE).read_bytes())
        (folder / INDEX_FILE).write_text(json.dumps(index | {"metadata": {"total_size": total_size}}))
