"""The `env` section in each of its types: where tasks come from, and how their episodes run.

Each `type` is marked FIXED_EVEN_IF_NEW, because that is how a resume notices an environment added to a mix.
"""

import os
import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from rlray.config.rewards import RewardSettings
from rlray.config.section import (
    Count,
    OnResume,
    PathKind,
    Seconds,
    Section,
    as_list,
    refuse_secret_in_headers,
    refuse_secret_in_url,
    variables_in,
)
from rlray.config.tools import ToolSettings
from rlray.config.variables import variables_of

PLACEHOLDER = re.compile(r"\{\{ *([^{}\s][^{}]*?) *\}\}")
"""Matches `{{name}}` in a prompt template or an observation template."""

_Text = Annotated[str, Field(coerce_numbers_to_str=True)]


def is_hub(source: str) -> bool:
    """Whether a source of rows is a dataset on the hub. Any other source is a local file, folder or glob."""
    return source.startswith("hf://")


class RowSettings(Section):
    """Tasks from rows. A dataset needs them. Any other type of `env` uses seeds as tasks when it has no `path`."""

    needs_prompt: ClassVar[bool] = False
    """Whether every row must have a prompt."""

    # A checkpoint holds a fingerprint of the rows, so the files may move.
    path: Annotated[str | None, PathKind.DATA, OnResume.MAY_CHANGE] = Field(None, min_length=1)
    """A JSONL, JSON, CSV, TSV or Parquet file, a folder, a glob, or `hf://datasets/OWNER/NAME[/SUBSET]/SPLIT`.

    In Python, `rows` takes [a table](python.md) in its place, and `eval_rows` in that of `eval_path`.
    """
    prompt_column: str = "prompt"
    """The column with the prompt: text, a list of messages, or a list of token ids. Only a dataset must have one."""
    prompt_template: str | None = None
    """Builds the prompt from columns, each written as `{{name}}`. `{{prompt}}` stands for `prompt_column`."""
    eval_path: Annotated[str | None, PathKind.DATA, OnResume.MAY_CHANGE] = None
    """Evaluation tasks, in any form that `path` takes."""
    holdout: float = Field(0, ge=0, lt=1)
    """The share of the distinct tasks in `path` that is kept out of training, for evaluation."""
    holdout_by: Annotated[list[str] | None, OnResume.FIXED_EVEN_IF_NEW] = Field(None, min_length=1)
    """Rows that agree in these columns are [held out together](data.md#held-out-tasks). For a dataset, the prompt."""
    row_rules: Literal[1, 2] = 2
    """1 reads and holds out rows [as the first release did](data.md#runs-of-the-first-release). Its runs keep that."""

    @field_validator("holdout_by", mode="before")
    @classmethod
    def _columns_as_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("prompt_template")
    @classmethod
    def _names_a_column(cls, template: str | None) -> str | None:
        if template is not None and not PLACEHOLDER.search(template):
            raise ValueError("it names no column. Write one in double braces, as in {{question}}")
        if template is not None and re.search(r"\\boxed\{\{(?!\{)", template):  # It could give the answer away.
            raise ValueError(r"double braces stand for a column's value. Write \boxed{} with single ones")
        return template

    @model_validator(mode="after")
    def _rows_to_read(self) -> Self:
        if self.eval_path and self.holdout:
            raise ValueError("give eval_path or holdout, not both (eval_path=null removes a recipe's own)")
        if self.holdout_by and not self.holdout:
            raise ValueError("holdout_by needs a holdout")
        for name, field in RowSettings.model_fields.items():
            if self.path is None and vars(self)[name] != field.default:
                raise ValueError(f"{name} needs a path")
        return self

    @property
    def has_held_out(self) -> bool:
        """Whether there are tasks to evaluate on. Seeds always have a held-out range."""
        return self.path is None or bool(self.eval_path or self.holdout)


class EnvSection(ToolSettings, RewardSettings):
    """Tools, rewards and limits. Each environment of a mix has its own."""

    system_prompt: str | None = None
    """A system message for every conversation that has none."""
    max_episode_tokens: Annotated[Count | None, OnResume.RECORDED] = None
    """Tokens that the model may write in one episode, over all its replies."""
    invalid_reward: float = 0
    """Added to the reward for a reply with an invalid action, so that it does not beat a lost game. Not for agents."""
    think_again_below: float | None = None
    """A training episode with less reward than this gets a second try, which alone is scored. Not for agents."""
    think_again_prompt: str = "That is not right yet. Think again, then give your answer."
    """The message before the second try."""
    episode_timeout: Annotated[Seconds, OnResume.MAY_CHANGE] = 1800
    """Seconds that one episode may take. Waiting for a session on the server does not count."""
    attempts: Annotated[Count, OnResume.MAY_CHANGE] = 3
    """Attempts at a failing episode or reward call before its task is set aside."""

    @property
    def secrets(self) -> list[str]:
        names = super().secrets + variables_of([function.options for function in self.reward_functions])
        judges = [function for function in self.reward_functions if function.function == "judge"]
        if "OPENAI_API_KEY" in os.environ and any("api_key" not in judge.options for judge in judges):
            names.append("OPENAI_API_KEY")
        return names


class ObservationReward(Section):
    """One entry of `observation_rewards`."""

    weight: float = 1
    """Its factor in the episode's reward. At 0 it is only logged."""
    over: Literal["sum", "last", "max"] = "sum"
    """How the values of an episode's steps become one."""

    @model_validator(mode="before")
    @classmethod
    def _from_number_or_mapping(cls, entry: object) -> object:
        if isinstance(entry, cls):
            return entry
        if not isinstance(entry, dict):
            return {"weight": entry}
        for key in entry:
            if key not in cls.model_fields:
                raise ValueError(f"it has the keys weight and over, not {key}. Write a nested field as a.b")
        return entry


class SteppedSection(EnvSection):
    """An environment that answers actions with observations."""

    max_actions: Count = 1
    """Actions that one reply may hold. They run in order, until the episode ends or one is invalid."""
    macro_observations: Literal["last", "all"] = "last"
    """What the model sees after a reply with several actions."""
    observation_rewards: Annotated[dict[str, ObservationReward], OnResume.FIXED_EVEN_IF_NEW] = {}
    """Observation fields to add to the reward, each with its weight or `{weight, over}`. At 0 it is only logged."""


class DatasetConfig(RowSettings, EnvSection):
    """Prompts from files or the Hugging Face hub, scored by your function."""

    needs_prompt = True

    type: Annotated[Literal["dataset"], OnResume.FIXED_EVEN_IF_NEW] = "dataset"
    """May be left out when `path` is given."""
    skip_unplayable: Annotated[bool, OnResume.MAY_CHANGE] = False
    """Set aside prompts that are too long or that the chat template refuses, in place of refusing the dataset."""
    special_tokens: bool | None = None
    """Whether a row's prompt may spell [special tokens](data.md#special-tokens). By default, under `plain` alone."""
    reward_only_columns: list[str] | None = None
    """Columns that only the reward gets, although [their names](data.md#columns-for-the-model) are for the model."""

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if not self.path:
            raise ValueError("a dataset needs a path")
        return self


class DemonstrationsConfig(DatasetConfig):
    """[Conversations to imitate](data.md#demonstrations). A `reward` is used only in evaluation."""

    type: Annotated[Literal["demonstrations"], OnResume.FIXED_EVEN_IF_NEW] = "demonstrations"  # type: ignore[assignment]
    """Has to be stated."""
    messages_column: str | None = None
    """The column with the whole conversation. By default `messages` or `conversations`."""
    completion_column: str | None = None
    """The column with what follows the prompt, as text or as messages. By default `completion`."""
    min_reward: float | None = None
    """Keeps only the rows whose column `reward` is at least this, as of a run's `trajectories`."""

    @model_validator(mode="after")
    def _one_layout(self) -> Self:
        if self.messages_column and self.completion_column:
            raise ValueError("give messages_column or completion_column, not both")
        if self.think_again_below is not None:
            raise ValueError("think_again_below has no effect, since demonstrations are not sampled")
        return self


class OpenEnvConfig(RowSettings, SteppedSection):
    """Episodes on an OpenEnv server."""

    type: Annotated[Literal["openenv"], OnResume.FIXED_EVEN_IF_NEW] = "openenv"
    """May be left out when `url` or `server` is given."""
    url: Annotated[list[str], OnResume.MAY_CHANGE] = []
    """The server's address, or a list of replicas."""
    headers: Annotated[dict[str, str], OnResume.MAY_CHANGE] = {}
    """Sent with every request. Each value takes its secret from an environment variable: `Bearer ${TOKEN}`."""
    # On resume `url` may take its place, but another server may not.
    server: Annotated[str | None, PathKind.SERVER, OnResume.MAY_BE_UNSET] = None
    """A server for rlray to launch: a folder with an `openenv.yaml`, or the name of a shipped sample."""
    replicas: Annotated[Count, OnResume.MAY_CHANGE] = 1
    """Copies of `server` to launch. With `url` it is ignored, like `server_variables`, so a recipe can take either."""
    server_variables: Annotated[dict[str, _Text], OnResume.FIXED_EVEN_IF_NEW] = {}
    """Environment variables for `server`, beside rlray's own. They are saved with the run, so put no secret here."""
    reset: Annotated[dict[str, JsonValue], OnResume.FIXED_EVEN_IF_NEW] = {}
    """Arguments for every reset, beside the task's seed."""
    reset_columns: list[str] | None = None
    """The columns of `path` that are sent as reset arguments. By default all but the prompt."""
    split: str | None = None
    """Takes the tasks from this split of the server's own task list."""
    eval_split: Annotated[str | None, OnResume.MAY_CHANGE] = None
    """The split of the server's task list to evaluate on."""
    observation_fields: list[str] | None = Field(None, min_length=1)
    """The fields that the model sees, a nested one as `a.b`. By default all but metadata and rewards."""
    observation_template: str | None = None
    """Builds what the model sees from fields, each written as `{{name}}`."""
    render: Annotated[str | None, PathKind.CODE] = None
    """`file.py:function` or `module:function` that turns an observation into text."""
    parse: Annotated[str | None, PathKind.CODE] = None
    """`file.py:function` or `module:function` that turns a reply into an action, or into a list of them."""
    action_errors: str | None = r"(?i)\b(invalid|illegal|unknown) (action|move|literal)|\bis not a (valid|legal) "
    """A pattern for more of the server's exceptions that mean a [bad action](environments.md#actions). Null is none."""
    max_turns: Annotated[Count, OnResume.RECORDED] = 4
    """Replies of the model per episode, not counting those that only call `env.tools`."""
    step_timeout: Annotated[Seconds, OnResume.MAY_CHANGE] = 120
    """Seconds that one reset or step may take, and one call of `render` or `parse`."""
    connect_timeout: Annotated[Seconds, OnResume.MAY_CHANGE] = 120
    """Seconds that the server may stay down, or full at the start. Mid-run, a full server only causes a warning."""

    @field_validator("url", mode="before")
    @classmethod
    def _url_as_list(cls, value: object) -> object:
        if value is None or isinstance(value, str):
            return as_list(value)
        return value

    @field_validator("action_errors")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it is no regular expression: {error}") from None
        return pattern

    @model_validator(mode="before")
    @classmethod
    def _holds_no_secret(cls, data: object) -> object:
        """Refuses secrets in `url` and `headers` before the fields' own checks, whose errors would repeat them."""
        if not isinstance(data, dict):
            return data
        refuse_secret_in_url(data.get("url"), "env.headers")
        refuse_secret_in_headers(data.get("headers", {}))
        return data

    @model_validator(mode="after")
    def _one_server(self) -> Self:
        if bool(self.url) == bool(self.server):
            raise ValueError("give either url or server (server=null removes a recipe's own)")
        for url in self.url:
            if not re.match(r"(http|ws)s?://[^/]", url):
                raise ValueError(f"url {url!r} must start with http://, https://, ws:// or wss://")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.path and self.split:
            raise ValueError("give path or split, not both (null removes a recipe's own)")
        if self.eval_split and not self.split:
            raise ValueError("eval_split needs a split")
        if self.reset_columns and not self.path:
            raise ValueError("reset_columns needs a path")
        ways_to_render = [way for way in (self.observation_fields, self.observation_template, self.render) if way]
        if len(ways_to_render) > 1:
            raise ValueError("give only one of observation_fields, observation_template and render")
        if self.observation_template is not None and not PLACEHOLDER.search(self.observation_template):
            raise ValueError("observation_template names no field. Write one in double braces, as in {{board}}")
        if "seed" in self.reset:
            raise ValueError("reset may not hold a seed, which would make every task the same; set the run's seed")
        return self

    @property
    def has_held_out(self) -> bool:
        return bool(self.eval_split) if self.split else super().has_held_out

    @property
    def secrets(self) -> list[str]:
        """The environment variables that the section names."""
        return super().secrets + variables_in(self.headers.values())


class CodeSection(RowSettings, EnvSection):
    """[Your own code](environments.md#your-own-code): an Env class, a Gymnasium-style environment or an agent loop."""

    type: Annotated[Literal["python", "gym", "agent"], OnResume.FIXED_EVEN_IF_NEW]
    """`python`, `gym` or `agent`."""
    code: Annotated[str, PathKind.CODE]
    """`file.py:name` or `module:name`: the class, the function that makes a Gym environment, or the agent."""
    options: Annotated[dict[str, JsonValue], OnResume.FIXED_EVEN_IF_NEW] = {}
    """Keyword arguments for `code`. A value may take a [secret](clusters.md#secrets) as `${NAME}`."""
    max_turns: Annotated[Count, OnResume.RECORDED] = 32
    """Replies of the model per episode. Replies that only call `env.tools` count only for an agent."""
    block_timeout: Annotated[Seconds, OnResume.MAY_CHANGE] = 120
    """Seconds that the code may run without returning or awaiting."""

    @property
    def secrets(self) -> list[str]:
        return super().secrets + variables_of(self.options)

    @field_validator("code")
    @classmethod
    def _source_and_name(cls, code: str) -> str:
        source, _, name = code.rpartition(":")
        if not (source and name.isidentifier()):
            raise ValueError("write file.py:name or module:name")
        return code


class PythonConfig(CodeSection, SteppedSection):
    type: Annotated[Literal["python"], OnResume.FIXED_EVEN_IF_NEW]
    """Your own Env class."""


class GymConfig(CodeSection, SteppedSection):
    type: Annotated[Literal["gym"], OnResume.FIXED_EVEN_IF_NEW]
    """A text environment with Gymnasium's `reset` and `step`."""


class AgentSection(RowSettings, EnvSection):
    """[An agent](agents.md), which drives its episodes itself: a function or a command."""

    endpoint_host: Annotated[str, OnResume.MAY_CHANGE] = "127.0.0.1"
    """The address on which each generator serves the model. An agent in a container may need another than loopback."""

    @field_validator("invalid_reward")
    @classmethod
    def _nothing_is_invalid(cls, value: float) -> float:
        if value:
            raise ValueError("an agent judges its own actions, so it has to count this into its reward itself")
        return value

    @field_validator("think_again_below")
    @classmethod
    def _not_for_agents(cls, value: float | None) -> None:
        if value is not None:
            raise ValueError("an agent writes its own turns, so it has to ask for a second try itself")


class AgentConfig(CodeSection, AgentSection):
    type: Annotated[Literal["agent"], OnResume.FIXED_EVEN_IF_NEW]
    """Your own `async def run(task, llm)`."""


class CommandConfig(AgentSection):
    """[Any program](agents.md#a-command) that speaks OpenAI's or Anthropic's API."""

    type: Annotated[Literal["command"], OnResume.FIXED_EVEN_IF_NEW] = "command"
    """May be left out when `command` is given."""
    command: Annotated[list[_Text], PathKind.COMMAND] = Field(min_length=1)
    """A program and its arguments. `python` is rlray's own, and a `.py` file is looked for beside the config."""
    max_turns: Annotated[Count, OnResume.RECORDED] = 32
    """Replies of the model per episode."""
    max_processes: Annotated[Count, OnResume.MAY_CHANGE] = 32
    """How many commands a generator runs at once. The wait for a turn does not count for `episode_timeout`."""

    @model_validator(mode="after")
    def _brings_its_own_tools(self) -> Self:
        if self.tools:
            raise ValueError("a command offers and runs its own tools, so `tools` would have no effect")
        return self
