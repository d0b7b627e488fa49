"""The lengths of a run's episodes, as far as its config tells them. No data is read."""

from dataclasses import dataclass
from typing import Self

from rlray.config import Config, DatasetConfig, OneEnv, members

# Where the context is left at its default, prompts and what follows each reply are taken to be at most this long.
PROMPT_TOKENS = 1024
OBSERVATION_TOKENS = 256


@dataclass(frozen=True)
class Workload:
    prompt: int
    longest: int
    """The tokens of the longest episode, with its prompt."""
    multi_turn: bool

    @classmethod
    def of(cls, config: Config, context: int, prompt_tokens: int = PROMPT_TOKENS) -> Self:
        """A user who has set `generators.max_context` is taken to expect episodes that fill it.

        No other setting bounds a demonstration, so those always count at the full context.
        """
        turns = max(map(_most_turns, members(config.env).values()))
        after_prompt = turns * config.sampling.max_tokens + (turns - 1) * OBSERVATION_TOKENS
        fills_context = config.generators.max_context or config.imitates
        longest = context if fills_context else min(context, prompt_tokens + after_prompt)
        prompt = max(longest - after_prompt, min(prompt_tokens, longest // 2))
        return cls(prompt, longest, multi_turn=turns > 1)

    @property
    def typical_prompt(self) -> float:
        """Times are estimated for prompts and episodes of half their limits."""
        return self.prompt / 2

    @property
    def typical(self) -> float:
        return self.longest / 2

    @property
    def typical_sampled(self) -> float:
        """Between several turns, half of the tokens are taken to be observations."""
        return (self.typical - self.typical_prompt) / (2 if self.multi_turn else 1)

    def step_tokens(self, config: Config) -> float:
        """The tokens that a typical step computes, with each prompt once."""
        of_group = self.typical_prompt + config.train.group_size * (self.typical - self.typical_prompt)
        return config.train.groups_per_step * of_group

    def longest_pass(self, config: Config) -> int:
        """The most tokens in one pass of the learner. See `learner.packing.micro_batches`."""
        beyond_longest = config.learner.tree_headroom * self.longest
        if not self.multi_turn:  # A sibling joins only if it adds no more than it shares.
            added = min(self.prompt, self.longest - self.prompt)
            beyond_longest = min(beyond_longest, (config.train.group_size - 1) * added)
        return max(config.learner.micro_batch_tokens, self.longest + int(beyond_longest))


def _most_turns(env: OneEnv) -> int:
    turns = 1 if isinstance(env, DatasetConfig) else env.max_turns
    if env.tools and env.type != "agent":
        turns += env.max_tool_turns
    return turns if env.think_again_below is None else 2 * turns
