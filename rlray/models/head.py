"""A model's LM head, taken apart from the rest so that logits can be computed for a few tokens at a time.

Many models scale or soft-cap their logits, each under its own config keys. `find_head` measures that in place of
knowing the keys: it has the head return known logits, and sees what the model makes of them.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# No soft cap bends the first of these logits, and every soft cap stops the second.
_TINY_LOGIT = 2.0**-20
_HUGE_LOGIT = 2.0**40
# A CPU converts this many columns of a bf16 matrix to fp32 at a time.
_CONVERTED_COLUMNS = 4096


@dataclass(frozen=True)
class Head:
    """Turns last hidden states into logits: `cap * tanh(scale * layer(states) / cap)`."""

    layer: nn.Linear | None
    """None if the model does something else. The "states" are then the logits of its own forward pass."""
    fp32: bool = True
    """Whether the product of bf16 operands is left in fp32. It has no effect without a `layer`."""
    scale: float = 1.0
    cap: float | None = None

    def states(self, model: PreTrainedModel, kept: Tensor, **inputs: Any) -> Tensor:
        """Runs the model, and returns the head's input for the tokens `kept`, which are counted across all rows."""
        if self.layer is None:
            # Code that comes with a model may ignore `logits_to_keep`. Without a head there is only one row.
            logits: Tensor = model(use_cache=False, logits_to_keep=kept, **inputs).logits[0]
            return logits if len(logits) == len(kept) else logits[kept]
        with self.bypassed() as seen:
            model(use_cache=False, **inputs)
        return seen[0].flatten(0, 1)[kept]

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[list[Tensor]]:
        """Within the block, the layer computes no logits. Its inputs are added to the list that this yields."""
        assert self.layer is not None
        seen: list[Tensor] = []
        vocab_size = self.layer.out_features

        def record(states: Tensor) -> Tensor:
            seen.append(states)
            return states.new_empty(len(states), 0, vocab_size)

        with _replaced_forward(self.layer, record):
            yield seen

    def logits(self, states: Tensor) -> Tensor:
        """Returns fp32 logits for [tokens, hidden] states, without a gradient."""
        if self.layer is None:
            return states.float()
        if self.layer.weight.dtype == torch.float32:
            return self._bend(self.layer(states))
        return self.logits_with(states, self.layer.weight, self.layer.bias)

    def logits_with(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The same with a given weight and bias. The result is a new tensor."""
        states = states.to(weight.dtype)
        if not self.fp32:
            return self._bend(nn.functional.linear(states, weight, bias).float())
        logits = fp32_product(states, weight.T)
        return self._bend(logits if bias is None else logits.add_(bias))

    def _bend(self, logits: Tensor) -> Tensor:
        """Scales and caps logits in place."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


@torch.no_grad()
def find_head(model: PreTrainedModel, fp32: bool) -> Head:
    """Measures what the model does to its logits, with one forward pass of two tokens."""
    layer = model.get_output_embeddings()
    if type(layer) is not nn.Linear:
        return Head(None)
    known = torch.linspace(-50, 50, layer.out_features, device=model.device)
    known[0] = _TINY_LOGIT
    known[1] = _HUGE_LOGIT
    with _replaced_forward(layer, lambda states: known.repeat(*states.shape[:2], 1)):
        token_ids = torch.ones(1, 2, dtype=torch.long, device=model.device)
        found = model(input_ids=token_ids, use_cache=False).logits[0, -1].float()

    scale = found[0].item() / _TINY_LOGIT
    largest = found[1].item()
    head = Head(layer, fp32, scale, cap=largest if largest < scale * _HUGE_LOGIT / 2 else None)
    explains_logits = found.shape == known.shape and torch.allclose(head._bend(known), found, rtol=1e-5, atol=1e-5)
    return head if explains_logits else Head(None)


@contextlib.contextmanager
def _replaced_forward(layer: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    own_forward = vars(layer).get("forward")
    layer.forward = forward
    try:
        yield
    finally:
        if own_forward is None:
            del layer.forward
        else:
            layer.forward = own_forward


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies two matrices of one dtype, and does not round the result to it. It has no gradient."""
    if left.dtype == torch.float32:
        return left @ right
    if left.is_cuda:  # Tensor cores add up in fp32 anyway.
        return torch.mm(left, right, out_dtype=torch.float32)
    left = left.float()
    product = left.new_empty(len(left), right.shape[1])
    for target, columns in zip(product.split(_CONVERTED_COLUMNS, 1), right.split(_CONVERTED_COLUMNS, 1), strict=True):
        target.copy_(left @ columns.float())
    return product


def token_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """Returns the fp32 log-probs of the distribution that tokens are sampled from and scored under."""
    logits = logits.float()
    if temperature != 1:
        logits = logits / temperature
    return torch.log_softmax(logits, dim=-1)
