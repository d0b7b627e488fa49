"""The policy under training. It computes the log-probs of a tree's trained tokens."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlray.data.trajectory import Segment
from rlray.learner import sharding
from rlray.learner.attention import tree_attention
from rlray.learner.head import Entropy, score_tokens
from rlray.learner.packing import Sample, Tree, build_tree, micro_batches, pack
from rlray.models import adapter
from rlray.models.forward import adopt_custom_attention, head_operand, hidden_states, set_head_precision
from rlray.models.spec import ModelSpec, layers
from rlray.store.location import Location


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
            _use_sparse_lookup_gradient(self.module)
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
        autocast = torch.autocast(device.type, self.spec.dtype, enabled=self.spec.dtype != torch.float32)
        if not as_tree:  # The model's own forward pass, with whatever it does to attention and logits.
            with autocast:
                logits = self.module(input_ids=token_ids[None], use_cache=False, logits_to_keep=nodes).logits[0]
            logits = logits if len(logits) == len(nodes) else logits[nodes]
            return score_tokens(logits, None, None, rows, targets, temperature, entropy)

        with autocast:
            hidden = hidden_states(self.module, token_ids, tree.positions.to(device), tree_attention(tree, device))
        head = self.module.get_output_embeddings()
        states = head_operand(hidden[nodes], self.spec)
        weight = head_operand(head.weight, self.spec)
        bias = None if head.bias is None else head_operand(head.bias, self.spec)
        return score_tokens(states, weight, bias, rows, targets, temperature, entropy)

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


def _use_sparse_lookup_gradient(module: PreTrainedModel) -> None:
    """Makes a tied embedding add only the rows that a pass looked up to the head's gradient, which stays dense.

    On a CPU, filling and adding a second dense gradient is a large part of a small pass.
    """
    head = module.get_output_embeddings()
    if head is None or module.device.type != "cpu":
        return
    for part in module.modules():
        if isinstance(part, nn.Embedding) and part.weight is head.weight:
            part.sparse = True


def _fully_trained(token_ids: list[int]) -> Sample:
    """A sample in which every token after the first is trained."""
    segment = Segment()
    segment.add_context(token_ids[:1])
    zeros = [0] * (len(token_ids) - 1)
    segment.add_sampled(token_ids[1:], logprobs=zeros, versions=zeros)
    return Sample(segment, 0.0)
