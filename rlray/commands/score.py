"""`rlray score`: scores ready-made completions."""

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
    """Scores each row of a dataset. `reward` is as `env.reward`: a name, or YAML for a list or a mapping."""
    spec = parse_yaml(reward, "--reward") if reward.startswith(("[", "{")) else reward
    spec = anchor_paths({"env": {"reward": spec}}, Path.cwd())["env"]["reward"]
    rows = ((row.where, row.values) for row in read_rows(source, "completion"))
    return score_rows(spec, rows)


def score_rows(reward: Any, rows: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[dict[str, float | None]]:
    """Yields `reward` and its parts for each row, in order. `reward` is anything that `env.reward` may be.

    `rows` holds (location, values) pairs, and a UserError names the location. With only one reward function, the
    names of its parts have no prefix.
    """
    try:
        settings = RewardSettings(reward=reward)
    except ValidationError as error:
        raise UserError(f"The reward {reward!r} is not valid: {error.errors()[0]['msg']}") from None
    if not settings.reward_functions:
        raise UserError("No reward is named")
    lone_function = len(settings.reward_functions) == 1
    scorer = Scorer(settings, steps=1)  # A function may divide by `trainer_state.max_steps`.
    remaining = iter(rows)
    with asyncio.Runner() as runner:
        try:
            runner.run(scorer.start())
            while chunk := list(itertools.islice(remaining, ROWS_AT_ONCE)):
                results, failure = runner.run(_score_until_failure(scorer, chunk, lone_function))
                yield from results
                if failure:
                    raise failure
        finally:
            runner.run(scorer.aclose())


async def _score_until_failure(
    scorer: Scorer, rows: list[tuple[str, dict[str, Any]]], lone_function: bool
) -> tuple[list[dict[str, float | None]], UserError | None]:
    """Scores rows concurrently. Returns the results before the first row that fails, and that row's error.

    No call is left running, so none can time out while the caller slowly reads the results.
    """
    calls = [asyncio.create_task(_score_row(scorer, row, lone_function)) for _, row in rows]
    results = []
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


async def _score_row(scorer: Scorer, row: dict[str, Any], lone_function: bool) -> dict[str, float | None]:
    """Scores a row as a group of one episode."""
    prompt = row.get("prompt")
    completion = _completion_of(row)
    replies = [assistant(completion).to_dict()] if isinstance(completion, str) else completion
    try:
        messages = History.from_dicts([*_prompt_messages(prompt), *replies]).to_dicts()
    except ValueError as error:
        raise TaskError(str(error)) from None

    arguments = {name: [value] for name, value in row.items() if name not in ("prompt", "completion")}
    arguments["prompts"] = [prompt]
    arguments["completions"] = [replies if is_conversation(prompt) else completion]
    arguments["completion_ids"] = [row.get("completion_ids")]
    episode = {"messages": messages, "steps": [], "ending": "done", "truncated": False}
    scores = await scorer.call(arguments, [episode], 0, ATTEMPTS, {})

    reward, parts = scorer.combine(scores, 0)
    if lone_function:
        return {"reward": reward, **scores[0].parts[0]}
    return {"reward": reward} | {name: value for name, value in parts.items() if name != "reward"}


def _completion_of(row: dict[str, Any]) -> Any:
    """The row's completion, as text or as a list of messages."""
    if "completion" not in row:
        raise TaskError(f"there is no column 'completion', only {list(row)}")
    completion = row["completion"]
    if isinstance(completion, int | float):  # A bare answer, which JSON or Parquet holds as a number.
        return str(completion)
    if not isinstance(completion, str) and not is_conversation(completion):
        raise TaskError(f"the completion should be text or a list of messages, got {completion!r:.80}")
    return completion


def _prompt_messages(prompt: Any) -> list[Any]:
    """The messages before the completion. A row without a prompt, or with token ids, has none."""
    if is_conversation(prompt):
        return prompt
    if isinstance(prompt, str):
        return [user(prompt).to_dict()]
    return []
