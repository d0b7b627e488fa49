"""The forward pass that the learner and the Transformers engine share: one flat row of tokens from many sequences.

Only attention and recurrent layers mix tokens. Here the model hands both to the caller's `Mixing`, and does all else
itself. The learner's prefix trees and the engine's cache are each a `Mixing`. A model may mix tokens in a way that this
would bypass, so each is compared with the model's plain forward pass before use.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from rlray.models.attention import AttentionRules
from rlray.models.head import Head
from rlray.models.recurrent import Mixer, has_unknown_recurrence, recurrent_modules
from rlray.models.spec import ModelSpec, layers
from rlray.models.wrappers import set_text_attention

logger = logging.getLogger(__name__)

# The mean gap of log-probs that a self-check accepts.
FP32_TOLERANCE = 1e-4
BF16_TOLERANCE = 0.2
# The name under which custom attention is registered with Transformers.
_IMPLEMENTATION = "rlray"
# Other types may have limits that the self-check is too short to reach, such as chunks or a number of selected keys.
_STATELESS_LAYERS = {"full_attention", "global", "sliding_attention", "mlp", "moe"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid"}


class Mixing(Protocol):
    """Decides, for one pass, which tokens of the row see which."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rules: AttentionRules) -> Tensor:
        """Takes and returns [1, heads, tokens, head size]. Keys and values may have fewer heads."""

    def recur(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Runs a recurrent module over each sequence. Takes and returns [1, tokens, hidden]."""


def mixed_states(
    model: PreTrainedModel, head: Head, token_ids: Tensor, positions: Tensor, mixing: Mixing, kept: Tensor
) -> Tensor:
    """Runs one flat row of tokens, and returns the head's input for the tokens `kept`."""
    return head.states(model, kept, input_ids=token_ids[None], position_ids=positions[None], mixing=mixing)


def _custom_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, mixing: Mixing, **options: Any
) -> tuple[Tensor, None]:
    """Adapts Transformers' attention interface to the `Mixing` that was passed to the model."""
    if mask is not None or options.get("position_bias") is not None:
        raise NotImplementedError("its attention has a mask or a bias of its own")
    window = _effective_window(options.get("sliding_window"), module.config)
    if window != _effective_window(_configured_window(module), module.config):
        raise NotImplementedError("its attention and its config disagree about the window")
    head_size = query.shape[-1]
    value_size = value.shape[-1]
    sinks = options.get("s_aux")
    rules = AttentionRules(
        scale=options.get("scaling") or head_size**-0.5,
        window=window,
        softcap=options.get("softcap"),
        sinks=None if sinks is None else sinks[:, None],
    )
    if value_size < head_size:  # As in DeepSeek's latent attention. Fused kernels take a single size.
        value = nn.functional.pad(value, (0, head_size - value_size))
    output = mixing.attend(module, query, key, value, rules)
    return output[..., :value_size].transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _custom_attention)


def _configured_window(module: Any) -> int | None:
    """The window that the model's own masks would give an attention module. Most configs lack these attributes."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None)


def _effective_window(window: int | None, config: Any) -> int | None:
    """Returns None for a window that covers the model's entire context."""
    return window if window and window < getattr(config, "max_position_embeddings", math.inf) else None


class _RecurrentRoute:
    """Sends a layer's recurrent module through the `Mixing` of the layer's call.

    Not every layer passes its keyword arguments on, so the `Mixing` is taken from the call of the layer itself. That
    call is also what activation checkpointing repeats.
    """

    def __init__(self, layer: nn.Module, module: nn.Module) -> None:
        self._layer_forward = layer.forward
        self._module_forward = module.forward
        self._mixer = Mixer(module)
        self._mixing: Mixing | None = None
        self.is_verified = False
        """Whether a pass has come this way, and the module has shown that it continues a state."""
        layer.forward = self._run_layer
        module.forward = self._run_module

    def _run_layer(self, *args: Any, **options: Any) -> Any:
        self._mixing = options.get("mixing")
        try:
            return self._layer_forward(*args, **options)
        finally:
            self._mixing = None

    def _run_module(self, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
        if self._mixing is None:
            return self._module_forward(hidden_states, *args, **options)
        if not self.is_verified:  # Checked within a pass, because only then is a sharded layer gathered.
            if not self._mixer.continues_its_state(hidden_states):
                raise NotImplementedError("its recurrent layers cannot continue from a state")
            self.is_verified = True
        return self._mixing.recur(self._mixer, hidden_states)


def is_recurrent(model: PreTrainedModel) -> bool:
    return any(recurrent_modules(layer) for layer in layers(model))


def sharing_obstacle(model: PreTrainedModel) -> str | None:
    """Returns why a model cannot share prefixes, as far as its structure shows. It may be on the meta device."""
    if any(map(has_unknown_recurrence, layers(model))):
        return "it has recurrent layers of an unknown kind"
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or getattr(config, "attention_layers", None) or ())
    unknown = layer_types - _STATELESS_LAYERS - (_RECURRENT_LAYERS if is_recurrent(model) else set())
    if unknown:
        return f"it has {', '.join(sorted(unknown))} layers"
    if not model._can_set_attn_implementation():
        return "it does not use the attention interface"
    return None


def adopt_mixing(
    model: PreTrainedModel, spec: ModelSpec, head: Head, plain: Callable[[], Tensor], mixed: Callable[[], Tensor]
) -> bool:
    """Switches the model to `Mixing` if that passes a self-check, and returns whether it did.

    Both functions compute the same log-probs: `plain` with the model's own forward pass, and `mixed` with a `Mixing`.
    """
    # cuDNN's attention makes a plan for each new shape, and nearly every pass has a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)

    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        set_text_attention(model, "eager")  # Transformers' default, SDPA, leaves soft-capping out.

    problem = sharing_obstacle(model) if head.layer else "its logits are not those of a linear head"
    if problem is None:
        with torch.no_grad():
            expected = plain()
        routes = [_RecurrentRoute(layer, module) for layer in layers(model) for module in recurrent_modules(layer)]
        with _attention_implementation(model, _IMPLEMENTATION):
            problem = self_check(mixed, expected, spec)
        # The tolerance in bf16 is too wide to be trusted with this.
        if problem is None and not all(route.is_verified for route in routes):
            problem = "its recurrent layers cannot be reached"
    if problem is None:
        set_text_attention(model, _IMPLEMENTATION)
        return True
    logger.warning("This model cannot share prefixes (%s). It runs its own forward pass: exact, but slower.", problem)
    return False


def use_mixing(model: PreTrainedModel) -> None:
    """Switches a model to `Mixing` without any check. That is for a model whose tensors have no values."""
    for layer in layers(model):
        for module in recurrent_modules(layer):
            _RecurrentRoute(layer, module).is_verified = True
    set_text_attention(model, _IMPLEMENTATION)


@contextlib.contextmanager
def _attention_implementation(model: PreTrainedModel, name: str) -> Iterator[None]:
    original = model.config._attn_implementation
    set_text_attention(model, name)
    try:
        yield
    finally:
        set_text_attention(model, original)


def self_check(run: Callable[[], Tensor], expected: Tensor, spec: ModelSpec) -> str | None:
    """Returns why `run` does not give the `expected` log-probs, or None if it does."""
    try:
        with torch.no_grad():
            gap = (run() - expected).abs().mean().item()
    except (NotImplementedError, TypeError, AttributeError, LookupError, ValueError, RuntimeError) as error:
        return str(error).partition("\n")[0]
    tolerance = FP32_TOLERANCE if spec.dtype == torch.float32 else BF16_TOLERANCE
    if gap < tolerance:
        return None
    return f"its log-probs moved by {gap:.2g} in the self-check"
