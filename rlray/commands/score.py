"""Scores ready-made completions, for `rlray score`."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlray.config import RewardSettings
from rlray.config.paths import anchor_paths
from rlray.config.yaml_text import parse_yaml
from rlray.data.history import History, assistant, user
from rlray.errors import TaskError, UserError
from rlray.rewards.arguments import is_conversation
from rlray.rewards.scorer import Scorer
from rlray.tasks.readers import read_rows

ROWS_AT_ONCE = 256
ATTEMPTS = 3


def score_file(reward: str, source: str) -> Iterator[dict[str, float | None]]:
    """`reward` is as `env.reward`: a name, or YAML for a list or a mapping."""
    spec = parse_yaml(reward, "--reward") if reward.startswith(("[", "{")) else reward
    spec = anchor_paths({"env": {"reward": spec}}, Path.cwd())["env"]["reward"]
    return score_rows(spec, ((row.where, row.values) for row in read_rows(source, "completion")))


def score_rows(reward: Any, rows: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[dict[str, float | None]]:
    """Yields `reward` and its parts for each row, in order. `reward` is anything that `env.reward` may be.

    A lone function's parts have their plain names. Each row comes after its place, which a UserError names.
    """
    try:
        settings = RewardSettings(reward=reward)
    except ValidationError as error:
        raise UserError(f"The reward {reward!r} is not valid: {error.errors()[0]['msg']}") from None
    functions, scorer, located = settings.reward_functions, Scorer(settings, 0), iter(rows)
    if not functions:
        raise UserError("No reward is named")
    with asyncio.Runner() as runner:
        try:
            runner.run(scorer.start())
            while chunk := list(itertools.islice(located, ROWS_AT_ONCE)):
                results, failure = runner.run(_score_until_failure(scorer, chunk, plain=len(functions) == 1))
                yield from results
                if failure:
                    raise failure
        finally:
            runner.run(scorer.aclose())


async def _score_until_failure(
    scorer: Scorer, rows: list[tuple[str, dict[str, Any]]], plain: bool
) -> tuple[list[dict[str, float | None]], UserError | None]:
    """No call is left under way, so none can time out while the results are slowly read."""
    calls, results = [asyncio.create_task(_score(scorer, row, plain)) for _, row in rows], []
    try:
        for (where, _), call in zip(rows, calls, strict=True):
            try:
                results.append(await call)
            except TaskError as error:
                return results, UserError(f"{where}: {error}")
        return results, None
    finally:
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)


async def _score(scorer: Scorer, row: dict[str, Any], plain: bool) -> dict[str, float | None]:
    if "completion" not in row:
        raise TaskError(f"there is no column 'completion', only {list(row)}")
    prompt, completion = row.get("prompt"), row["completion"]
    if isinstance(completion, int | float):  # A bare answer, which JSON or Parquet holds as a number.
        completion = str(completion)
    if not isinstance(completion, str) and not is_conversation(completion):
        raise TaskError(f"the completion should be text or a list of messages, got {completion!r:.80}")
    replies = [assistant(completion).to_dict()] if isinstance(completion, str) else completion
    opening: Any = prompt if is_conversation(prompt) else [user(prompt).to_dict()] if isinstance(prompt, str) else []
    try:
        messages = History.from_dicts([*opening, *replies]).to_dicts()
    except ValueError as error:
        raise TaskError(str(error)) from None
    given = {name: [value] for name, value in row.items() if name not in ("prompt", "completion")} | {
        "prompts": [prompt],
        "completions": [replies if is_conversation(prompt) else completion],
        "completion_ids": [row.get("completion_ids")],
    }
    episode = {"messages": messages, "steps": [], "ending": "done", "truncated": False}
    scores = await scorer.call(given, [episode], 0, ATTEMPTS, {})
    reward, parts = scorer.combine(scores, 0)
    return {"reward": reward} | (scores[0].parts[0] if plain else {k: v for k, v in parts.items() if k != "reward"})
