"""The reference model of the KL term, and the KL as a penalty on rewards."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from rlray.config import Config
from rlray.data.trajectory import Group, Trajectory
from rlray.errors import RunError
from rlray.learner import sharding
from rlray.learner.model import PolicyModel
from rlray.learner.packing import Tree
from rlray.models.adapter import factors, switched_off
from rlray.models.spec import ModelSpec

# Returns the log-probs of a tree's trained tokens, without a gradient. All ranks call it together.
Reference = Callable[[Tree], Tensor]


def load_reference(config: Config, original: ModelSpec, policy: PolicyModel, sharded: bool) -> Reference:
    """The reference is always the run's `model`, and never a checkpoint. With LoRA it shares the policy's base.

    `policy` must not have a checkpoint's adapter yet.
    """
    temperature = config.sampling.temperature

    def without_adapter(tree: Tree) -> Tensor:
        with torch.no_grad(), switched_off(policy.module):
            return policy.logprobs(tree, temperature)

    if original.lora.rank and original.start.factors:
        return _with_first_adapter(policy, temperature)
    if original.lora.rank:
        return without_adapter

    # A second fp32 copy, sharded like the policy, computes as the policy does. So the KL starts at 0.
    frozen = PolicyModel(original, sharded)
    if policy.shares_prefixes and not frozen.shares_prefixes:
        raise RunError("The policy passed the self-check for shared prefixes, and its KL reference did not")

    def with_frozen_copy(tree: Tree) -> Tensor:
        with torch.no_grad():
            return frozen.logprobs(tree, temperature)

    return with_frozen_copy


def _with_first_adapter(policy: PolicyModel, temperature: float) -> Reference:
    """The reference for a run that goes on training an adapter. Each pass swaps that adapter's first values in."""
    parameters = list(factors(policy.module).values())

    def own_shards() -> list[Tensor]:
        return [sharding.local(parameter.detach()) for parameter in parameters]

    first = [shard.clone() for shard in own_shards()]

    @torch.no_grad()
    def reference(tree: Tree) -> Tensor:
        shards = own_shards()
        trained = [shard.clone() for shard in shards]
        torch._foreach_copy_(shards, first)
        try:
            return policy.logprobs(tree, temperature)
        finally:
            torch._foreach_copy_(shards, trained)

    return reference


def with_bonuses(groups: Sequence[Group], bonuses: Mapping[int, float]) -> list[Group]:
    """Copies of the groups with a bonus added to each turn's rewards.

    `bonuses` numbers the turns of all scored episodes from 0, in the order of the groups.
    """
    changed_groups = []
    first_turn = 0
    for group in groups:
        trajectories = list(group.trajectories)
        for index, trajectory in enumerate(trajectories):
            if trajectory.reward is not None:
                numbers = range(first_turn, first_turn + len(trajectory.turns))
                trajectories[index] = _add_to_turns(trajectory, [bonuses.get(number, 0.0) for number in numbers])
                first_turn = numbers.stop
        changed_groups.append(dataclasses.replace(group, trajectories=trajectories))
    return changed_groups


def _add_to_turns(trajectory: Trajectory, bonuses: list[float]) -> Trajectory:
    assert trajectory.reward is not None
    turns = []
    for turn, bonus in zip(trajectory.turns, bonuses, strict=True):
        turns.append(dataclasses.replace(turn, rewards=[*turn.rewards, bonus]))
    return dataclasses.replace(trajectory, turns=turns, reward=trajectory.reward + sum(bonuses))
