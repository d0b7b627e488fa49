"""The policy under training. It computes the log-probs of a tree's trained tokens."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlray.data.trajectory import Segment
from rlray.learner import sharding
from rlray.learner.attention import tree_attention
from rlray.learner.packing import Sample, Tree, build_tree, micro_batches, pack
from rlray.models import adapter
from rlray.models.forward import adopt_custom_attention, hidden_states, set_head_precision, token_logprobs
from rlray.models.spec import ModelSpec, layers
from rlray.store.location import Location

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
    """Holds fp32 weights, or an fp32 adapter, and computes in the spec's dtype.

    If it is sharded, all ranks make each pass together. With `recompute` it uses activation checkpointing.
    """

    def __init__(
        self, spec: ModelSpec, sharded: bool = False, recompute: bool = False, saved_model: Location | None = None
    ) -> None:
        """The weights come from `saved_model`, a checkpoint's Hugging Face folder, or else from the spec's folder."""
        self.spec = spec
        if sharded:
            self.module = _trainable(spec, empty=True)
            self._root = _Root(self.module)
            sharding.shard(self._root, self.module, spec, lambda: _trainable(spec), saved_model)
        else:
            folder = saved_model.fetch(owner=saved_model) if saved_model else spec.folder
            self.module = _trainable(dataclasses.replace(spec, folder=folder)).to(spec.device)
            self._root = _Root(self.module)
        if recompute:
            # Transformers' own switch works only in training mode, which would turn dropout on.
            for layer in layers(self.module):
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        set_head_precision(self.module, spec)
        self.shares_prefixes = self._self_check()
        """Whether a tree gives this model's exact log-probs. If not, each sample runs alone."""

    def compile(self) -> None:
        """Compiles each layer's norms and feed-forward block. Attention is left out: its shapes differ by tree."""
        for layer in layers(self.module):
            for name, part in layer.named_children():
                is_attention = ("attn" in name or "attention" in name) and "norm" not in name
                if not is_attention:
                    part.compile(dynamic=True)

    def micro_batches(self, samples: Iterable[Sample], budget: int) -> list[list[Sample]]:
        return micro_batches(samples, budget if self.shares_prefixes else 0)

    def tree(self, samples: Sequence[Sample]) -> Tree:
        """The tree of one micro-batch, with its trained tokens on the model's device."""
        tree = build_tree(samples)
        return dataclasses.replace(tree, trained=tree.trained.to(self.module.device))

    def padding_tree(self) -> Tree:
        """The smallest tree, for a rank that has run out of work and has to take part in the others' passes."""
        return self.tree([_fully_trained([0, 0])])

    def logprobs(self, tree: Tree, temperature: float) -> Tensor:
        """The log-prob of each row of `tree.trained`."""
        return self._pass(tree, temperature, self.shares_prefixes)[0]

    def logprobs_and_entropies(self, tree: Tree, temperature: float, train_entropy: bool) -> tuple[Tensor, Tensor]:
        """The entropies have a gradient only with `train_entropy`."""
        entropy: Entropy = "train" if train_entropy else "measure"
        logprobs, entropies = self._pass(tree, temperature, self.shares_prefixes, entropy)
        return logprobs, entropies if train_entropy else entropies.detach()

    @torch.no_grad()
    def score(self, token_ids: list[int]) -> list[float]:
        """The log-prob of each token after the first, at temperature 1."""
        return self.logprobs(self.tree([_fully_trained(token_ids)]), 1.0).tolist()

    def _pass(self, tree: Tree, temperature: float, as_tree: bool, entropy: Entropy = "skip") -> Tensor:
        """Returns [2, trained tokens]: the log-probs, and the entropies or zeros."""
        scores: Tensor = self._root(functools.partial(self._forward, tree, temperature, as_tree, entropy))
        return scores

    def _forward(self, tree: Tree, temperature: float, as_tree: bool, entropy: Entropy) -> Tensor:
        device = self.module.device
        token_ids = tree.token_ids.to(device)
        # Siblings' first tokens are predicted by the same node, whose logits are computed once.
        nodes, rows = tree.trained["nodes"].to(device).unique(return_inverse=True)
        targets = tree.trained["token_ids"].to(device)
        with torch.autocast(device.type, self.spec.dtype, enabled=self.spec.dtype != torch.float32):
            if as_tree:
                attend = tree_attention(tree, device)
                states = hidden_states(self.module, token_ids, tree.positions.to(device), attend)[nodes]
                head = self.module.get_output_embeddings()
            else:  # The model's own forward pass, with whatever it does to attention and logits.
                logits = self.module(input_ids=token_ids[None], use_cache=False, logits_to_keep=nodes).logits[0]
                states = logits if len(logits) == len(nodes) else logits[nodes]
                head = nn.Identity()
            return self._score_in_chunks(head, states, rows, targets, temperature, entropy)

    def _score_in_chunks(
        self, head: nn.Module, states: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: Entropy
    ) -> Tensor:
        """Scores `targets[i]` after `states[rows[i]]`, with only one chunk's logits alive at a time."""

        def score(chunk: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
            logprobs = token_logprobs(head(chunk), temperature)  # [chunk, vocabulary]
            picked = logprobs[rows, targets]
            if entropy == "skip":
                return torch.stack([picked, torch.zeros_like(picked)])
            if entropy == "measure":
                logprobs = logprobs.detach()
            entropies = -(logprobs.exp() * logprobs).sum(-1)
            return torch.stack([picked, entropies[rows]])

        size = max(1, CHUNK_LOGITS // self.spec.vocab_size)
        # The backward pass starts with the last chunk, which therefore is not recomputed. So the short one comes first.
        shortfall = -len(states) % size
        chunks = states.tensor_split(list(range(size - shortfall, len(states), size)))
        scores = states.new_zeros(2, len(targets), dtype=torch.float32)
        start = 0
        for chunk in chunks:
            in_chunk = (start <= rows) & (rows < start + len(chunk))
            arguments = (chunk, rows[in_chunk] - start, targets[in_chunk])
            if chunk is chunks[-1]:
                scores[:, in_chunk] = score(*arguments)
            else:
                scores[:, in_chunk] = checkpoint(score, *arguments, use_reentrant=False)
            start += len(chunk)
        return scores

    @torch.no_grad()
    def _self_check(self) -> bool:
        """Compares a small tree with the model's own forward pass, and keeps tree attention if they agree."""
        generator = random.Random(0)
        stem, left, right, other = (generator.choices(range(self.spec.vocab_size), k=5) for _ in range(4))
        samples = [_fully_trained(token_ids) for token_ids in (stem + left, stem + right, other)]
        plain = torch.cat([self._pass(chain, 1.0, as_tree=False)[0] for chain in pack(samples, 0)])
        (tree,) = pack(samples, 64)
        exact = adopt_custom_attention(self.module, self.spec, lambda: self._pass(tree, 1.0, as_tree=True)[0], plain)
        if isinstance(self._root, FSDPModule):
            self._root.reset_iter_state()  # The trial may have broken off in the middle of a pass.
        return exact


def _trainable(spec: ModelSpec, empty: bool = False) -> PreTrainedModel:
    """The model in host memory or, if `empty`, on the meta device. A frozen base needs no fp32 master weights."""
    dtype = spec.dtype if spec.lora.rank else torch.float32
    module = spec.skeleton(dtype) if empty else dataclasses.replace(spec, device="cpu").load(dtype)
    return adapter.attach(module, spec) if spec.lora.rank else module


def _fully_trained(token_ids: list[int]) -> Sample:
    """A sample in which every token after the first is trained."""
    segment = Segment()
    segment.add_context(token_ids[:1])
    zeros = [0] * (len(token_ids) - 1)
    segment.add_sampled(token_ids[1:], logprobs=zeros, versions=zeros)
    return Sample(segment, 0.0)
