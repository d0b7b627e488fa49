"""A model's sizes as plain numbers: all that planning a run needs to know about it. This module loads no torch.

`rlray.models.footprint` measures them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSize:
    """One attention module."""

    heads: int
    kv_heads: int
    head_size: int
    window: int | None
    softcap: bool
    cached_heads: int
    """The heads in vLLM's cache. Latent attention has one, and a layer that reads another's keys has none."""
    cached_width: int
    """The numbers that each of those keeps for a token."""


@dataclass(frozen=True)
class Activations:
    """The bytes that one layer takes in training, for each token. Its weights and their gradients are not counted."""

    output: float
    """Activation checkpointing keeps only this."""
    saved: float
    """What it keeps for the backward pass otherwise, with its output."""
    peak: float
    """The most that is alive at any time in its forward and backward pass."""


@dataclass(frozen=True)
class LayerSizes:
    """One kind of layer. Weights are counted in numbers, not in bytes."""

    count: int
    weights: int
    active_weights: int
    """Those that a token is multiplied by. Of a mixture's experts it meets only a few."""
    expert_weights: int
    largest_tensor: int
    linear_weights: int
    """Those that `lora.quantize` packs."""
    adapter_weights: int
    attention: tuple[AttentionSize, ...]
    state_bytes: int
    """The recurrent state of one sequence."""
    on_one_rank: Activations
    """Under autocast over fp32 weights, which leaves part of them in fp32."""
    sharded: Activations
    """Under FSDP2, which gathers the weights in the compute precision."""


@dataclass(frozen=True)
class ModelSizes:
    """A model as one run uses it: its text tower alone, unquantized, in the run's precision and with its adapter."""

    layers: tuple[LayerSizes, ...]
    outer_weights: int
    """The weights outside the layers: the embeddings, the head and the last norm."""
    hidden_size: int
    vocab_size: int
    tied: bool
    capped_logits: bool
    context: int
    compute_bytes: int
    """The size of a number in the compute precision."""
    rough_because: str | None
    """Why the activations are only a rule of thumb, if they are."""

    @property
    def head_weights(self) -> int:
        return self.hidden_size * self.vocab_size

    @property
    def weights(self) -> int:
        return self.outer_weights + sum(layer.count * layer.weights for layer in self.layers)

    @property
    def active_weights(self) -> int:
        """The weights that a token is multiplied by. An embedding is only looked up."""
        return self.head_weights + sum(layer.count * layer.active_weights for layer in self.layers)

    @property
    def adapter_weights(self) -> int:
        return sum(layer.count * layer.adapter_weights for layer in self.layers)

    @property
    def trained_weights(self) -> int:
        """The weights that the optimizer changes, and that a weight update holds."""
        return self.adapter_weights or self.weights

    def attention_modules(self) -> list[AttentionSize]:
        modules: list[AttentionSize] = []
        for layer in self.layers:
            modules += layer.count * layer.attention
        return modules
