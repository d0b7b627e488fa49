"""The policy under training. It computes the log-probs of a tree's trained tokens."""

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlray.learner import sharding
from rlray.learner.attention import TreeAttention
from rlray.learner.head import Entropy, Scoring, score_tokens
from rlray.learner.packing import Sample, Tree, build_rows, build_tree, fully_trained, micro_batches, padded_batches
from rlray.learner.recurrence import MIN_SHARED_TOKENS, TreeRecurrence
from rlray.models import adapter
from rlray.models.attention import AttentionRules
from rlray.models.device import on_device
from rlray.models.forward import adopt_mixing, is_recurrent, mixed_states, self_check
from rlray.models.head import Head, find_head
from rlray.models.recurrent import Mixer, recurrent_modules
from rlray.models.spec import ModelSpec, layers
from rlray.store.location import Location


class _Root(nn.Module):
    """FSDP gathers the embedding and the head around a call of the root module, so every pass is made through one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class _TreeMixing:
    """The `Mixing` in which each token sees only its ancestors."""

    def __init__(self, tree: Tree, device: torch.device, dtype: torch.dtype) -> None:
        self._tree = tree
        self._dtype = dtype
        self._attention = TreeAttention(tree, device)
        self._recurrence: TreeRecurrence | None = None

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rules: AttentionRules) -> Tensor:
        # Under autocast, the rotary embedding leaves queries and keys in fp32.
        return self._attention(query.to(self._dtype), key.to(self._dtype), value.to(self._dtype), rules)

    def recur(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        if self._recurrence is None:
            self._recurrence = TreeRecurrence(self._tree, hidden.device)
        return self._recurrence(mixer, hidden)


class PolicyModel:
    """Holds fp32 weights, or an fp32 adapter, and computes in the spec's dtype.

    If it is sharded, all ranks make each pass together.
    """

    def __init__(
        self,
        spec: ModelSpec,
        sharded: bool = False,
        recompute_above: float = math.inf,
        saved_model: Location | None = None,
        frozen: bool = False,
    ) -> None:
        """A pass of more than `recompute_above` tokens uses activation checkpointing.

        The weights come from `saved_model`, a checkpoint's Hugging Face folder, or else from the spec's folder. A
        `frozen` model only scores, so it holds them in the spec's dtype.
        """
        self._recompute_above = recompute_above
        self._pass_tokens = 0
        self.spec = spec
        if frozen:
            self.module = spec.load(spec.dtype).requires_grad_(False)
            self._root = _Root(self.module)
        elif sharded:
            self.module = _trainable(spec, empty=True)
            self._root = _Root(self.module)
            sharding.shard(self._root, self.module, spec, lambda: _trainable(spec), saved_model)
        else:
            # Unlike several ranks, a single one downloads a bucket's folder before it reads it.
            trained = saved_model.fetch(owner=saved_model) if saved_model else None
            self.module = _trainable(spec, trained=trained).to(spec.device)
            self._root = _Root(self.module)
            _use_sparse_lookup_gradient(self.module)
            if spec.dtype != torch.float32 and not spec.lora.rank:
                _autocast_experts(self.module, spec.dtype)
        with self._autocast(), torch.no_grad():
            self._head: Head = self._root(functools.partial(find_head, self.module, spec.fp32_head))
        samples = self._self_check_samples()
        self.shares_prefixes = self._adopt_trees(samples)
        """Whether a tree gives this model's exact log-probs. If not, each sample has a row of its own."""
        self._pads = not self.shares_prefixes and self._can_pad(samples)
        """Whether a pass may then have several rows."""
        if recompute_above < math.inf:
            # Transformers' own switch works only in training mode, which would turn dropout on.
            for layer in layers(self.module):
                layer.forward = functools.partial(self._run_layer, layer.forward)

    def compile(self) -> None:
        """Compiles each layer's norms and feed-forward block. What mixes tokens is left out: it differs by tree."""
        for layer in layers(self.module):
            for part in layer.children():
                is_attention = any("Attention" in type(module).__name__ for module in part.modules())
                if not is_attention and part not in recurrent_modules(layer):
                    part.compile(dynamic=True)

    def micro_batches(self, samples: Iterable[Sample], budget: int, headroom: float) -> list[list[Sample]]:
        if self.shares_prefixes:
            return micro_batches(samples, budget, headroom)
        return padded_batches(samples, budget if self._pads else 0)

    def tree(self, samples: Sequence[Sample]) -> Tree:
        """The tree of one micro-batch, with its trained tokens on the model's device."""
        tree = build_tree(samples) if self.shares_prefixes else build_rows(samples)
        trained = tree.trained.apply(lambda column: on_device(column, self.module.device))
        return dataclasses.replace(tree, trained=trained)

    def padding_tree(self) -> Tree:
        """The smallest tree, for a rank that has run out of work and has to take part in the others' passes."""
        return self.tree([fully_trained([0, 0])])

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
        return self.logprobs(self.tree([fully_trained(token_ids)]), 1.0).tolist()

    def _pass(self, tree: Tree, temperature: float, as_tree: bool, entropy: Entropy = "skip") -> Tensor:
        """Returns [2, trained tokens]: the log-probs, and the entropies or zeros."""
        scoring = Scoring(self._head, self.spec.dtype, temperature, entropy)
        scores: Tensor = self._root(functools.partial(self._forward, tree, as_tree, scoring))
        return scores

    def _forward(self, tree: Tree, as_tree: bool, scoring: Scoring) -> Tensor:
        self._pass_tokens = len(tree.token_ids)
        device = self.module.device
        token_ids = on_device(tree.token_ids, device)
        # Siblings' first tokens are predicted by the same node, whose logits are computed once.
        nodes, rows = tree.nodes.unique(return_inverse=True)
        nodes = on_device(nodes, device)
        with self._autocast():
            if as_tree:
                mixing = _TreeMixing(tree, device, self.spec.dtype)
                positions = on_device(tree.positions, device)
                states = mixed_states(self.module, self._head, token_ids, positions, mixing, nodes)
            else:
                states = self._head.states(self.module, nodes, input_ids=token_ids.view(tree.rows, -1))
        return score_tokens(states, rows, on_device(tree.trained["token_ids"], device), scoring)

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._pass_tokens > self._recompute_above:
            return checkpoint(forward, *args, use_reentrant=False, **options)
        return forward(*args, **options)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.spec.device, self.spec.dtype, enabled=self.spec.dtype != torch.float32)

    def _self_check_samples(self) -> list[Sample]:
        """Two branches of one stem, and another root, in a tree's order. Only tokens after the stem are scored."""
        generator = random.Random(0)
        lengths = (MIN_SHARED_TOKENS if is_recurrent(self.module) else 5, 6, 6, 6)
        stem, left, right, other = (generator.choices(range(self.spec.vocab_size), k=length) for length in lengths)
        samples = [fully_trained(stem + left, len(stem)), fully_trained(stem + right, len(stem)), fully_trained(other)]
        (in_order,) = micro_batches(samples, sum(lengths))
        return in_order

    @torch.no_grad()
    def _each_alone(self, samples: list[Sample]) -> Tensor:
        return torch.cat([self._pass(build_rows([sample]), 1.0, as_tree=False)[0] for sample in samples])

    def _adopt_trees(self, samples: list[Sample]) -> bool:
        """Compares a small tree with the model's own forward pass, and keeps trees if they agree."""
        is_exact = adopt_mixing(
            self.module,
            self.spec,
            self._head,
            plain=lambda: self._each_alone(samples),
            mixed=lambda: self._pass(build_tree(samples), 1.0, as_tree=True)[0],
        )
        self._end_trial()
        return is_exact

    def _can_pad(self, samples: list[Sample]) -> bool:
        """Whether padded rows in one pass give what each gives alone."""
        if self._head.layer is None:  # The pass would hold the logits of every row.
            return False
        expected = self._each_alone(samples)
        problem = self_check(lambda: self._pass(build_rows(samples), 1.0, as_tree=False)[0], expected, self.spec)
        self._end_trial()
        return problem is None

    def _end_trial(self) -> None:
        if isinstance(self._root, FSDPModule):
            self._root.reset_iter_state()  # The trial may have broken off in the middle of a pass.


def _trainable(spec: ModelSpec, empty: bool = False, trained: Path | None = None) -> PreTrainedModel:
    """The model in host memory or, if `empty`, on the meta device. A frozen base needs no fp32 master weights."""
    dtype = spec.dtype if spec.lora.rank else torch.float32
    module = spec.skeleton(dtype) if empty else dataclasses.replace(spec, device="cpu").load(dtype, trained)
    return adapter.attach(module, spec) if spec.lora.rank else module


def _autocast_experts(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Makes fused experts compute in `dtype`, as they do under FSDP. Autocast leaves their grouped products in fp32."""

    def forward(experts: nn.Module, own_forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        weights = dict(experts.named_parameters(recurse=False))
        if all(weight.dtype == dtype for weight in weights.values()):  # This is the call from below.
            return own_forward(*args, **options)
        rounded = {name: weight.to(dtype) for name, weight in weights.items()}
        return torch.func.functional_call(experts, rounded, args, options)

    for module in model.modules():
        is_stack_of_matrices = any(weight.dim() == 3 for weight in module.parameters(recurse=False))
        if is_stack_of_matrices and not isinstance(module, nn.Conv1d):
            module.forward = functools.partial(forward, module, module.forward)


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
