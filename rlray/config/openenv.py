"""The `env` section for an OpenEnv server."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from rlray.config.episode import SteppedSection
from rlray.config.rows import PLACEHOLDER, RowSettings
from rlray.config.section import VARIABLE, Count, Seconds


class OpenEnvConfig(RowSettings, SteppedSection):
    """Episodes on an OpenEnv server."""

    type: Literal["openenv"] = "openenv"
    """May be left out when `url` or `server` is given."""
    url: list[str] = []
    """The server's address, or a list of replicas."""
    headers: dict[str, str] = {}
    """Sent with every request. Each value takes its secret from an environment variable: `Bearer ${TOKEN}`."""
    server: str | None = None
    """A server for rlray to launch: a folder with an `openenv.yaml`, or the name of a shipped sample."""
    replicas: Count = 1
    """Copies of `server` to launch. Like the next key it is ignored with `url`, so that a recipe can take either."""
    server_variables: dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]] = {}
    """Environment variables for `server`, beside rlray's own. They are saved with the run, so put no secret here."""
    reset: dict[str, JsonValue] = {}
    """Arguments for every reset, beside the task's seed."""
    reset_columns: list[str] | None = None
    """The columns of `path` that are sent as reset arguments. By default all but the prompt."""
    split: str | None = None
    """Takes the tasks from this split of the server's own task list."""
    eval_split: str | None = None
    """The split of the server's task list to evaluate on."""
    observation_fields: list[str] | None = Field(None, min_length=1)
    """The fields that the model sees, a nested one as `a.b`. By default all but metadata and rewards."""
    observation_template: str | None = None
    """Builds what the model sees from fields, each written as `{{name}}`."""
    render: str | None = None
    """`file.py:function` or `module:function` that turns an observation into text."""
    parse: str | None = None
    """`file.py:function` or `module:function` that turns a reply into an action, or into a list of them."""
    action_errors: str | None = r"(?i)\b(invalid|illegal|unknown) (action|move|literal)|\bis not a (valid|legal) "
    """A pattern for the server's exceptions that mean a bad action. The model is told these; others are failures."""
    max_turns: Count = 4
    """Replies of the model per episode, not counting those that only call `env.tools`."""
    step_timeout: Seconds = 120
    """Seconds that one reset or step may take, and one call of `render` or `parse`."""
    connect_timeout: Seconds = 120
    """Seconds that the server may stay down or full before the run stops."""

    @field_validator("url", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return [] if value is None else [value] if isinstance(value, str) else value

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
        """Before the fields' own checks, whose errors would repeat the value."""
        if isinstance(data, dict):
            if re.search(r"[@?]", str(data.get("url"))):
                raise ValueError("url may hold no credentials or query, since it is logged. Use env.headers")
            headers = data.get("headers", {})
            if not isinstance(headers, dict) or not all(VARIABLE.search(str(value)) for value in headers.values()):
                raise ValueError('each of headers should name a variable, as in {Authorization: "Bearer ${TOKEN}"}')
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
        if sum(map(bool, (self.observation_fields, self.observation_template, self.render))) > 1:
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
        return super().secrets + [name for value in self.headers.values() for name in VARIABLE.findall(value)]
