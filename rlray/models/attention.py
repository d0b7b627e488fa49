"""Lets a caller decide which tokens attend to which, in any model that uses Transformers' attention interface.

The learner's prefix trees and the engine's KV cache are both such an `Attend`. A model may have rules of its own
that this would bypass, so each of them is compared with the model's plain forward pass before it is used.
"""

import logging
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from rlray.models.spec import ModelSpec

logger = logging.getLogger(__name__)
_NAME = "rlray"


class Attend(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Takes and returns [1, heads, tokens, head size]. Keys and values may have fewer heads."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    for rule in ("softcap", "s_aux", "position_bias"):
        if options.get(rule) is not None:
            raise NotImplementedError(f"its attention uses {rule}")
    return attend(module.layer_idx, query, key, value, options.get("scaling")).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attention)


def grouped_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Causal, if there is no mask."""
    # CUDA's memory-efficient kernel takes masks and fp32, unlike flash attention, but no grouped heads.
    if query.is_cuda and (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (part.repeat_interleave(repeats, 1) for part in (key, value))
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=not query.is_cuda
    )


def causal_attention(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """The `Attend` of a single sequence."""
    return grouped_attention(query, key, value, None, scale)


def hidden_states(model: PreTrainedModel, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """The last hidden states, [tokens, hidden], of one flat row of tokens."""
    output = model.base_model(input_ids=token_ids[None], position_ids=positions[None], use_cache=False, attend=attend)
    return output.last_hidden_state[0]


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """How many leading tokens two sequences share."""
    size = min(len(a), len(b))
    differences = np.flatnonzero(a[:size] != b[:size])
    return int(differences[0]) if len(differences) else size


def adopt_custom_attention(model: PreTrainedModel, spec: ModelSpec, run: Callable[[], Tensor], plain: Tensor) -> bool:
    """Switches the model to custom attention if `run` then gives the log-probs `plain`. Says whether it did."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # It makes a plan for each new shape, and nearly every pass has one.
    original = model.config._attn_implementation
    reason = _local_attention(spec)
    if reason is None:
        model.set_attn_implementation(_NAME)
        try:
            if model.config._attn_implementation != _NAME:
                raise NotImplementedError("it does not use the attention interface")
            with torch.no_grad():
                gap = (run() - plain).abs().mean().item()
        except (NotImplementedError, TypeError, AttributeError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
        else:
            if gap < (1e-4 if spec.dtype == torch.float32 else 0.2):
                return True
            reason = f"its log-probs moved by {gap:.2g} in the self-check"
        model.set_attn_implementation(original)
    logger.warning("This model cannot share prefixes (%s). Each sequence runs alone: exact, but slower.", reason)
    return False


def _local_attention(spec: ModelSpec) -> str | None:
    """Windows and chunks, which a short self-check would not reach."""
    config = spec.architecture.get_text_config().to_dict()
    kinds = set(config.get("layer_types") or config.get("attention_layers") or ())
    if not kinds and config.get("sliding_window"):
        kinds = {"sliding_attention"}
    if (config.get("sliding_window") or 0) >= spec.context:
        kinds.discard("sliding_attention")
    kinds -= {"full_attention", "global"}
    return f"it has {', '.join(sorted(kinds))} layers" if kinds else None
