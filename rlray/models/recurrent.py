"""Layers that carry a state from token to token: linear attention, state-space layers and short convolutions.

Transformers gives all of them one cache interface. `Mixer` calls a layer's own code with a stand-in for that cache,
which starts from any state and lets gradients through. So a branch can continue from its parent's state, and the layer
uses its makers' kernels where those are installed.
"""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

State = dict[tuple[str, int], Tensor]
"""One layer's state after one sequence: its "conv" and "recurrent" tensors by number, each with a batch of 1.

It is empty before the first token.
"""
_CACHE_ARGUMENTS = ("cache_params", "past_key_values")


class Mixer:
    """The recurrent module of a layer."""

    def __init__(self, module: nn.Module) -> None:
        self._forward = module.forward
        self._cache_argument = _cache_argument(module)

    def __call__(self, hidden: Tensor, states: Sequence[State]) -> tuple[Tensor, list[State]]:
        """Continues a state with each row of `hidden`, [rows, tokens, hidden]. Returns the output and the new states.

        Rows of one token take the layer's decoding kernel, which may have no gradient.
        """
        cache = _Cache(states)
        output: Tensor = self._forward(hidden, **{self._cache_argument: cache})
        new_states: list[State] = [{} for _ in states]
        for kind, tensors in (("conv", cache.conv_states), ("recurrent", cache.recurrent_states)):
            for number, tensor in tensors.items():
                for state, row in zip(new_states, tensor.split(1), strict=True):
                    state[kind, number] = row
        return output, new_states

    def continues_its_state(self, example: Tensor) -> bool:
        """Whether several tokens at once start from every part of a state. In Mamba 1 only a single token does.

        `example` is any input of the module. A part that is NaN must show in the output, so no tolerance is needed.
        """
        hidden = example[:1, :1].repeat(1, 2, 1)
        _, (state,) = self(hidden, [{}])
        poisoned_states = [state | {name: torch.full_like(part, torch.nan)} for name, part in state.items()]
        return bool(state) and all(self(hidden, [poisoned])[0].isnan().any() for poisoned in poisoned_states)


def recurrent_modules(layer: nn.Module) -> list[nn.Module]:
    """Returns the parts of a layer that have a state. Every known kind has a short convolution, and takes a cache."""
    return [
        part
        for part in layer.children()
        if _cache_argument(part) and any(isinstance(module, nn.Conv1d) for module in part.children())
    ]


def has_unknown_recurrence(layer: nn.Module) -> bool:
    """Whether the layer has a convolution outside its `recurrent_modules`."""
    known = {module for part in recurrent_modules(layer) for module in part.children()}
    return any(isinstance(module, nn.Conv1d) and module not in known for module in layer.modules())


def _cache_argument(module: nn.Module) -> str:
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in parameters), "")


class _Cache:
    """Stands in for Transformers' `Cache`, and for its entry of one layer."""

    # Keeps a layer from updating the convolution's state in place, without calling `update_conv_state`.
    record_past = True

    def __init__(self, states: Sequence[State]) -> None:
        self.conv_states: dict[int, Tensor] = {}
        self.recurrent_states: dict[int, Tensor] = {}
        example = max(states, key=len)
        self._has_state = bool(example)
        for (kind, number), like in example.items():
            rows = [state[kind, number] if state else torch.zeros_like(like) for state in states]
            tensors = self.conv_states if kind == "conv" else self.recurrent_states
            tensors[number] = torch.cat(rows)  # A copy, since a decoding kernel may overwrite it.

    @property
    def layers(self) -> Self:
        return self

    def __getitem__(self, layer_idx: int) -> Self:
        return self

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return self._has_state

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **options: Any
    ) -> Tensor:
        """Returns the convolution's `inputs`, [rows, channels, tokens], after the inputs that came before them."""
        earlier = self.conv_states.get(state_idx)
        if earlier is None:
            earlier = inputs.new_zeros(*inputs.shape[:2], conv_kernel_size)
        joined = torch.cat([earlier, inputs], -1)
        self.conv_states[state_idx] = joined[..., -conv_kernel_size:].clone()
        return joined

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **options: Any) -> Tensor:
        self.recurrent_states[state_idx] = state
        return state
