"""The policy under training: log-probs of a tree's trained tokens."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlray.data.trajectory import Segment
from rlray.learner import sharding
from rlray.learner.attention import tree_attention
from rlray.learner.packing import Sample, Tree, pack
from rlray.models import adapter
from rlray.models.forward import adopt_custom_attention, hidden_states, set_head_precision, token_logprobs
from rlray.models.spec import ModelSpec, layers

# Logits in one chunk: 256 MiB in fp32.
CHUNK_LOGITS = 2**26
Entropy = Literal["skip", "measure", "train"]


class _Root(nn.Module):
    """FSDP gathers the embedding and the head around a call of the root module, so every pass is made through one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class PolicyModel:
    """fp32 weights or adapter, computing in the spec's dtype. If it is sharded, all ranks make each pass together."""

    def __init__(self, spec: ModelSpec, sharded: bool = False, recompute: bool = False) -> None:
        self.spec = spec
        self.module = _trainable(spec, empty=True) if sharded else _trainable(spec).to(spec.device)
        self._root = _Root(self.module)
        if sharded:
            sharding.shard(self._root, self.module, spec, lambda: _trainable(spec))
        for layer in layers(self.module) if recompute else ():
            # Transformers' own switch works only in training mode, which would turn dropout on.
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        set_head_precision(self.module, spec)
        self.shares_prefixes = self._self_check()

    def compile(self) -> None:
        """Compiles each layer's norms and feed-forward block. Attention is left out: its shapes differ by tree."""
        for layer in layers(self.module):
            for name, part in layer.named_children():
                if ("attn" not in name and "attention" not in name) or "norm" in name:
                    part.compile(dynamic=True)

    def pack(self, samples: Iterable[Sample], budget: int) -> Iterator[Tree]:
        for tree in pack(samples, budget if self.shares_prefixes else 0):
            yield dataclasses.replace(tree, trained=tree.trained.to(self.module.device))

    def logprobs(self, tree: Tree, temperature: float) -> Tensor:
        """In the order of `tree.trained`."""
        return self._pass(tree, temperature, self.shares_prefixes)[0]

    def logprobs_and_entropies(self, tree: Tree, temperature: float, train_entropy: bool) -> tuple[Tensor, Tensor]:
        logprobs, entropies = self._pass(
            tree, temperature, self.shares_prefixes, "train" if train_entropy else "measure"
        )
        return logprobs, entropies if train_entropy else entropies.detach()

    @torch.no_grad()
    def score(self, token_ids: list[int]) -> list[float]:
        """The log-prob of each token after the first, at temperature 1."""
        (tree,) = self.pack([_whole(token_ids)], 0)
        return self.logprobs(tree, 1.0).tolist()

    def idle_tree(self) -> Tree:
        """For a rank that has run out of work and has to stay in step with the others."""
        (tree,) = self.pack([_whole([0, 0])], 0)
        return tree

    def _pass(self, tree: Tree, temperature: float, as_tree: bool, entropy: Entropy = "skip") -> Tensor:
        """[2, trained tokens]: the log-probs, and the entropies or zeros."""
        scores: Tensor = self._root(functools.partial(self._forward, tree, temperature, as_tree, entropy))
        return scores

    def _forward(self, tree: Tree, temperature: float, as_tree: bool, entropy: Entropy) -> Tensor:
        device, dtype = self.module.device, self.spec.dtype
        token_ids = tree.token_ids.to(device)
        nodes, rows = tree.trained["nodes"].to(device).unique(return_inverse=True)
        targets = tree.trained["token_ids"].to(device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            if not as_tree:  # The model's own forward pass, with whatever it does to attention and logits.
                logits = self.module(input_ids=token_ids[None], use_cache=False, logits_to_keep=nodes).logits[0]
                logits = logits if len(logits) == len(nodes) else logits[nodes]
                return self._chunked(lambda part: part, logits, rows, targets, temperature, entropy)
            hidden = hidden_states(self.module, token_ids, tree.positions.to(device), tree_attention(tree, device))
            return self._chunked(
                self.module.get_output_embeddings(), hidden[nodes], rows, targets, temperature, entropy
            )

    def _chunked(
        self,
        head: Callable[[Tensor], Tensor],
        states: Tensor,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        entropy: Entropy,
    ) -> Tensor:
        """Scores `targets[i]` after `states[rows[i]]`, with only one chunk's logits alive at a time."""

        def pick(part: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
            every = token_logprobs(head(part), temperature)
            picked = every[rows, targets]
            if entropy == "skip":
                return torch.stack([picked, torch.zeros_like(picked)])
            every = every if entropy == "train" else every.detach()
            return torch.stack([picked, -(every.exp() * every).sum(-1)[rows]])

        size = max(1, CHUNK_LOGITS // self.spec.vocab_size)
        # The backward pass starts with the last chunk, so that one need not be computed twice. It is a full one.
        lacking = -len(states) % size
        parts = states.tensor_split(list(range(size - lacking, len(states), size)))
        scores = states.new_zeros(2, len(targets), dtype=torch.float32)
        for index, part in enumerate(parts):
            here = (rows + lacking) // size == index
            arguments = (part, rows[here] - max(0, index * size - lacking), targets[here])
            last = index == len(parts) - 1
            scores[:, here] = pick(*arguments) if last else checkpoint(pick, *arguments, use_reentrant=False)
        return scores

    @torch.no_grad()
    def _self_check(self) -> bool:
        draw = random.Random(0)
        stem, left, right, other = (draw.choices(range(self.spec.vocab_size), k=5) for _ in range(4))
        samples = [_whole(ids) for ids in (stem + left, stem + right, other)]
        plain = torch.cat([self._pass(chain, 1.0, as_tree=False)[0] for chain in pack(samples, 0)])
        (tree,) = pack(samples, 64)
        exact = adopt_custom_attention(self.module, self.spec, lambda: self._pass(tree, 1.0, as_tree=True)[0], plain)
        if isinstance(self._root, FSDPModule):
            self._root.reset_iter_state()  # The trial may have broken off in mid-pass.
        return exact


def _trainable(spec: ModelSpec, empty: bool = False) -> PreTrainedModel:
    """In host memory, or else empty. A frozen base needs no master weights."""
    dtype = spec.dtype if spec.lora.rank else torch.float32
    module = spec.skeleton(dtype) if empty else dataclasses.replace(spec, device="cpu").load(dtype)
    return adapter.attach(module, spec) if spec.lora.rank else module


def _whole(token_ids: list[int]) -> Sample:
    """A sample that trains every token after the first."""
    count = len(token_ids)
    return Sample(Segment(token_ids, [False] + [True] * (count - 1), [0.0] * count, [0] * count), 0.0)
