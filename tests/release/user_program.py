"""A user's program that uses every Python name, attribute and argument in the first release's manual.

Its functions assert what they are given. Users wrote such code against the release, so if a change to rlray makes this
file fail, mend rlray. `python user_program.py MODEL FOLDER URL` runs it on Ray.
"""

import asyncio
import dataclasses
import json
import random
import statistics
import sys
from pathlib import Path
from typing import Literal

import pydantic

import rlray
from rlray import LLM, Env, History, LimitError, Message, Outcome, Task, assistant, system, tool_result, user

CALL = {"id": "1", "type": "function", "function": {"name": "convert", "arguments": {"metres": 0.3048}}}
SCHEMA = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": {"type": "object"}}}
GROUP_SIZE = 3
STEPS = 2


def is_list_of(kind, values):
    return type(values) is list and all(type(value) is kind for value in values)


def use_conversations():
    history = History(messages=[system("Be brief.")], tools=[SCHEMA])
    history.append(user("2 + 2?"))
    history.extend([assistant("4"), Message(role="user", content="Sure?", extra={"name": "Ada"})])
    assert [message.role for message in history] == ["system", "user", "assistant", "user"]
    assert (len(history), history[2].content, history[-1].extra) == (4, "4", {"name": "Ada"})
    assert history.tools == [SCHEMA]
    assert history.to_dicts()[-1] == {"role": "user", "content": "Sure?", "name": "Ada"}
    assert History.from_dicts(history.to_dicts(), [SCHEMA]) == history

    reply = History.from_dicts([{"role": "assistant", "tool_calls": [CALL]}])[0]
    call = reply.tool_calls[0]
    assert (call.name, call.arguments, call.id) == ("convert", {"metres": 0.3048}, "1")
    assert reply.malformed_call is None
    result = tool_result(call, "1.0")
    assert (result.role, result.content, result.extra["tool_call_id"]) == ("tool", "1.0", "1")

    begun = History.from_text("<|im_start|>user\n2 + 2?<|im_end|>\n<|im_start|>assistant\nIt is")
    assert begun.unfinished_reply == "It is"
    assert History.from_dicts([{"role": "assistant", "content": "It", "unfinished": True}]).unfinished_reply == "It"


def use_configs():
    config = rlray.load_config(source="quickstart", overrides=["train.lr=3e-4", "lora.rank=16"])
    assert (config.train.lr, config.lora.rank) == (3e-4, 16)
    assert error_of(setattr, config, "seed", 1) is pydantic.ValidationError
    assert error_of(rlray.Config, model="m", output="o", env={}, train={"stpes": 1}) is pydantic.ValidationError
    assert error_of(rlray.load_config, "quickstart", ["train.stpes=1"]) is rlray.UserError
    assert issubclass(LimitError, rlray.TaskError)
    assert issubclass(rlray.RunError, Exception)


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (pydantic.ValidationError, rlray.UserError) as error:
        return type(error)
    return None


class GuessNumber(Env):
    def __init__(self, highest=9):
        self.highest = highest
        self.turns = 0

    async def reset(self, task):
        assert isinstance(task, Task)
        assert (type(task.id), type(task.seed), task.prompt, task.payload) == (str, int, None, {})
        assert task.env == "guess"
        secret = random.Random(task.seed).randint(1, self.highest)
        return History([user(f"Guess {secret}, from 1 to {self.highest}.")], [])

    async def step(self, reply):
        assert isinstance(reply, Message)
        assert (reply.role, type(reply.content), len(reply.tool_calls)) == ("assistant", str, 0)
        self.turns += 1
        if self.turns == 1:
            return Outcome([user("Answer with a number.")], invalid=True)
        if self.turns == 2:
            return Outcome(messages=[user("Higher.")], reward=0.5, observation={"coins": 2})
        return Outcome(reward=len(reply.content) / 10, done=True, truncated=False)

    async def close(self):
        self.turns = None


class Hangman:
    """A Gymnasium-style environment."""

    def reset(self, seed=None, options=None):
        assert type(seed) is int
        assert options["answer"] == "7"
        return {"word": "_ _"}, {}

    def step(self, text):
        assert type(text) is str
        return "Over.", len(text) / 10, True, False, {"lives": 3}


async def agent(task, llm):
    assert isinstance(llm, LLM)
    assert (task.prompt[:8], task.payload) == ("question", {"answer": "7"})
    assert [tool["function"]["name"] for tool in llm.tools] == ["convert"]
    plan = await llm.chat(f"Plan: {task.prompt}")
    notes = await asyncio.gather(
        llm.chat([user("One."), plan, {"role": "user", "content": "Two."}], max_tokens=2),
        llm.chat(messages=[user("Convert.")], tools=llm.tools),
    )
    assert all(isinstance(note, Message) for note in notes)
    results = await llm.call_tools(History.from_dicts([{"role": "assistant", "tool_calls": [CALL]}])[0])
    assert [(result.role, result.content) for result in results] == [("tool", "1.0")]
    try:
        await llm.chat("far too long " * 200)
    except LimitError:
        return {"reward": len(plan.content) / 10, "compacted": 1}
    raise rlray.TaskError("The prompt should not have fitted the context.")


def convert(metres: float, unit: Literal["feet", "miles"] = "feet") -> float:
    """Converts a length.

    Args:
        metres: The length in metres.
    """
    return metres / {"feet": 0.3048, "miles": 1609.344}[unit]


def render(observation: dict) -> str:
    return f"Total: {observation['total']}"


def parse(reply: str) -> dict | list[dict] | None:
    return [{"amount": 1 + len(reply) % 2}]


def brevity(prompts, completions, completion_ids, answer, episodes, trainer_state, log_metric, log_extra, **kwargs):
    assert is_list_of(str, prompts)
    assert is_list_of(str, completions)
    assert all(is_list_of(int, ids) for ids in completion_ids)
    assert answer == ["7"] * len(completions)
    assert type(trainer_state.global_step) is int
    assert trainer_state.max_steps == STEPS
    for episode in episodes:
        assert [message["role"] for message in episode["messages"]] == ["user", "assistant"]
        assert episode["steps"] == [{"observation": None, "reward": None}]
        assert (episode["ending"], type(episode["truncated"])) == ("done", bool)
    log_metric("calls", 1)
    log_extra("length", [len(text) for text in completions])
    return [
        {"reward": sum(ids) / 1000, "found": "7" in text} for ids, text in zip(completion_ids, completions, strict=True)
    ]


class Judge:
    def __init__(self, grade=0.0):
        self.grade = grade

    async def __call__(self, completions, **kwargs):
        """It leaves the third episode of a group unscored."""
        assert self.grade == 0.25
        return [None if index == 2 else self.grade for index in range(len(completions))]


def check_segment(segment):
    assert is_list_of(int, segment.token_ids)
    assert is_list_of(bool, segment.loss_mask)
    assert is_list_of(float, segment.logprobs)
    assert is_list_of(int, segment.versions)
    assert segment.token_ids and segment.loss_mask
    assert len(segment.token_ids + segment.versions) == 2 * len(segment.token_ids)
    assert segment.loss_mask.count(False) == segment.versions.count(-1)
    assert segment.logprobs[segment.loss_mask.index(True)] < 0
    assert json.loads(json.dumps(dataclasses.asdict(segment))) == vars(segment)
    assert segment == dataclasses.replace(segment)


def check_episode(episode):
    assert isinstance(episode.history, History)
    assert "assistant" in [message["role"] for message in episode.history.to_dicts()]
    assert (type(episode.seed), type(episode.extras), type(episode.parts)) == (int, dict, dict)
    assert episode.ending in ("done", "max_turns")
    assert type(episode.truncated) is bool
    assert episode.sampled_tokens == sum(sum(segment.loss_mask) for segment in episode.segments)
    for segment in episode.segments:
        check_segment(segment)
    for turn in episode.turns:
        assert episode.segments[turn.segment].loss_mask[turn.start : turn.end] == [True] * (turn.end - turn.start)
        assert turn.finish_reason in ("stop", "length")
        assert type(turn.rewards) is list
    json.dumps([dataclasses.asdict(turn) for turn in episode.turns])


def above_median(group):
    """An advantage: a number for the first episode, and one for each turn of the others."""
    assert (type(group.task_id), type(group.id), type(group.generator)) == (str, int, str)
    assert (type(group.metrics), type(group.retries), group.error, group.problem) == (dict, dict, None, None)
    assert group.started <= group.finished
    assert type(group.equal_rewards) is bool
    assert is_list_of(int, list(group.version_range()))
    assert group.rewards == [episode.reward for episode in group.trajectories if episode.reward is not None]
    assert len(dataclasses.asdict(group)["trajectories"]) == GROUP_SIZE
    median = statistics.median(group.rewards)
    advantages = []
    for episode in group.trajectories:
        check_episode(episode)
        value = 1.0 if episode.reward is not None and episode.reward >= median else -1.0
        advantages.append([value] * len(episode.turns) if advantages else value)
    return advantages


def reinforce(tokens):
    """An objective."""
    import torch  # The workers that import this file for a reward have no use for it.
    from tensordict import TensorDict

    assert isinstance(tokens, TensorDict)
    assert len(tokens.batch_size) == 1
    dtypes = dict.fromkeys(["token_ids", "nodes", "owners"], torch.int64)
    floats = ["logprobs", "sampler_logprobs", "reference_logprobs", "ratios", "advantages", "entropies"]
    dtypes |= dict.fromkeys([*floats, "weights", "episode_log_ratios"], torch.float32)
    for key, dtype in dtypes.items():
        assert (tokens[key].dtype, tokens[key].shape) == (dtype, tokens.batch_size), key
    assert all(tokens[key].requires_grad for key in ("logprobs", "ratios", "entropies"))
    assert torch.allclose(tokens["ratios"], (tokens["logprobs"] - tokens["sampler_logprobs"]).exp())
    assert set(tokens["advantages"].tolist()) <= {1.0, -1.0}
    return -tokens["ratios"].detach() * tokens["advantages"] * tokens["logprobs"]


def make_config(model, folder, url):
    """One environment of each kind, each with one group in each step."""
    rows = [json.dumps({"prompt": f"question {index}", "answer": "7"}) + "\n" for index in range(4)]
    path = folder / "rows.jsonl"
    path.write_text("".join(rows))
    here = Path(__file__).resolve()
    judge = {"function": f"{here}:Judge", "name": "judge", "weight": 0.5, "options": {"grade": 0.25}}
    mix = {
        "rows": {"path": str(path), "holdout": 0.25, "reward": [f"{here}:brevity", judge], "reward_workers": 1},
        "guess": {
            "type": "python",
            "code": f"{here}:GuessNumber",
            "options": {"highest": 20},
            "observation_rewards": {"coins": 0.1},
        },
        "gym": {"type": "gym", "code": f"{here}:Hangman", "path": str(path)},
        "agent": {"type": "agent", "code": f"{here}:agent", "path": str(path), "tools": [f"{here}:convert"]},
        "counter": {"url": f"{url}/counter", "render": f"{here}:render", "parse": f"{here}:parse", "max_turns": 2},
    }
    mix["agent"]["tool_workers"] = 1
    return rlray.Config(
        model=str(model),
        output=str(folder / "run"),
        env={"mix": mix},
        sampling={"max_tokens": 4},
        train={"steps": STEPS, "groups_per_step": len(mix), "group_size": GROUP_SIZE, "lr": 1e-3},
        loss={"advantage": f"{here}:above_median", "objective": f"{here}:reinforce", "kl": 0.01, "entropy": 0.01},
        eval={"tasks": 1, "samples": 2},
        generators={"engine": "transformers"},
        precision={"dtype": "float32"},
    )


def main(model, folder, url):
    use_conversations()
    use_configs()
    config = make_config(model, Path(folder), url)
    trained = rlray.train(config=config)
    assert trained == Path(folder) / "run" / "model"
    metrics = rlray.evaluate(config=config.model_copy(update={"model": str(trained)}))
    assert json.loads((Path(folder) / "run" / "evals.jsonl").read_text()) == metrics
    assert metrics["failed"] == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
