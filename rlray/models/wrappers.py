"""Multimodal wrappers, run as text models.

A wrapper keeps its own class, so its tensors have the names that PEFT and other tools know them by. Its towers for
images and audio are removed from memory, and an export takes them from the model's files.
"""

import re
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)


def is_wrapper(architecture: Any) -> bool:
    """Whether a config is that of one of Transformers' own multimodal models around a decoder."""
    has_text_part = architecture.get_text_config() is not architecture and not architecture.is_encoder_decoder
    return has_text_part and type(architecture) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(architecture: Any) -> Any:
    return AutoModelForImageTextToText if is_wrapper(architecture) else AutoModelForCausalLM


def remove_towers(model: PreTrainedModel) -> None:
    """Removes from a wrapper the weights that are neither in its text decoder nor in its head."""
    if is_wrapper(model.config):
        _keep_only(model, {model.get_decoder(), model.get_output_embeddings()})


def _keep_only(module: nn.Module, kept: set[nn.Module]) -> None:
    if module in kept:
        return
    for name, _ in list(module.named_parameters(recurse=False)):
        setattr(module, name, None)
    for name, child in list(module.named_children()):
        if kept.intersection(child.modules()):
            _keep_only(child, kept)
        elif not _embeds_tokens(child):
            setattr(module, name, None)


def _embeds_tokens(module: nn.Module) -> bool:
    """Whether a module looks up some of the vocabulary, as in Gemma 3n. A pass over text calls it too."""
    is_tower = isinstance(module, PreTrainedModel)
    return not is_tower and any(isinstance(child, nn.Embedding) for child in module.children())


def set_text_attention(model: PreTrainedModel, implementation: str) -> None:
    """Sets a model's attention implementation, but not that of removed towers, about which Transformers would warn."""
    config = model.config
    if not is_wrapper(config):
        model.set_attn_implementation(implementation)
        return
    text_parts = [name for name in config.sub_configs if getattr(config, name) is config.get_text_config()]
    model.set_attn_implementation(dict.fromkeys(["", *text_parts], implementation))  # "" is the wrapper itself.


def text_name(name: str) -> str:
    """Returns the name that a wrapper's tensor has in the text-only class. Earlier runs' checkpoints use these."""
    return name.replace("language_model.", "", 1)


def renamings_from_text_names(model: PreTrainedModel) -> dict[str, str]:
    """Returns the `key_mapping` with which a wrapper also loads a checkpoint of the text-only class."""
    renamings = {}
    for name in model.state_dict():
        old_name = text_name(name)
        if old_name != name:
            old_start = ".".join(old_name.split(".")[:2])  # Such as "model.layers".
            renamings[f"^{re.escape(old_start)}"] = name.removesuffix(old_name.removeprefix(old_start))
    return renamings
