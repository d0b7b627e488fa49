"""Maps a model's tensors in memory to those of its checkpoint format, by Transformers' own conversion rules.

In memory Transformers renames some tensors and fuses others, such as a layer's experts. Each stored tensor is still a
view of one in memory, so the mapping is plain data that another process can apply without copying anything.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from rlray.errors import UserError
from rlray.models.spec import named_weights


class StoredPart(NamedTuple):
    """A checkpoint's tensor, as a view of a contiguous tensor in memory. Strides and offset count elements."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, name: str, view: Tensor) -> "StoredPart":
        return cls(name, tuple(view.shape), view.stride(), int(view.storage_offset()))


def stored_parts(skeleton: PreTrainedModel) -> dict[str, list[StoredPart]]:
    """Returns the checkpoint's tensors that each of a model's `named_weights` holds."""
    weights = {name: torch.empty(like.shape, device="meta") for name, like in named_weights(skeleton).items()}
    name_of = {tensor: name for name, tensor in weights.items()}
    with _KeepingViews():
        stored = revert_weight_conversion(skeleton, weights)

    parts: dict[str, list[StoredPart]] = {name: [] for name in weights}
    for stored_name, view in stored.items():
        source = view if view._base is None else view._base
        if source not in name_of:
            raise UserError(f"model: the checkpoint's {stored_name} is no slice of a tensor that is trained")
        parts[name_of[source]].append(StoredPart.of(stored_name, view))
    return parts


def as_stored(
    tensors: Iterable[tuple[str, Tensor]], parts: Mapping[str, Sequence[Sequence[Any]]]
) -> Iterator[tuple[str, Tensor]]:
    """Yields views of `tensors` under the checkpoint's names. A name that `parts` lacks is passed on as it is."""
    for name, tensor in tensors:
        if name not in parts:
            yield name, tensor
            continue
        source = tensor.contiguous()
        for stored_name, shape, strides, offset in parts[name]:
            yield stored_name, source.as_strided(shape, strides, source.storage_offset() + offset)


class _KeepingViews(TorchFunctionMode):
    """Skips `contiguous()`, with which Transformers' rules turn their views into copies."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.contiguous:
            return args[0]
        return function(*args, **(kwargs or {}))
