"""The columns that are meant for the model, besides the prompt: `tools`, `chat_template_kwargs` and media."""

from typing import Any

from rlray.config import PLACEHOLDER, DatasetConfig, OneEnv, check_chat_arguments
from rlray.tasks.messages import MEDIA_KEYS, decoded

TOOLS = "tools"
CHAT_ARGUMENTS = "chat_template_kwargs"
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_FOR_THE_REWARD = "If only the reward needs it, list it in env.reward_only_columns."


class ModelColumns:
    """Reads those columns from each row, or raises a ValueError. They stay in the row, so the reward gets them too."""

    def __init__(self, config: OneEnv) -> None:
        # Any other type of environment gets the entire row, and decides itself what the model sees.
        names = {CHAT_ARGUMENTS}
        if isinstance(config, DatasetConfig):
            names |= {TOOLS, *MEDIA_KEYS, *_SYSTEM_COLUMNS}
            names -= set(config.reward_only_columns or ())
            names -= {config.prompt_column, *PLACEHOLDER.findall(config.prompt_template or "")}
        self._names = names if config.row_rules > 1 else set()

    def check(self, row: dict[str, Any]) -> str | None:
        """Raises for a column that the model cannot be given. Returns a warning about one that it will not see."""
        if self._names.isdisjoint(row):
            return None
        self.tools(row)
        self.chat_arguments(row)
        for name in MEDIA_KEYS:
            if name in self._names and row.get(name) not in (None, "", [], "[]"):
                raise ValueError(f"it has the column {name!r}, and rlray trains on text only. {_FOR_THE_REWARD}")
        for name in _SYSTEM_COLUMNS:
            if name in self._names and row.get(name):
                return f"the model does not see the column {name!r}. Put it into the prompt. {_FOR_THE_REWARD}"
        return None

    def tools(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        """The schemas of the row's tools, in OpenAI's layout."""
        if TOOLS not in self._names or row.get(TOOLS) is None:
            return []
        try:
            tools = decoded(row[TOOLS], "it") or []
            return [_tool_schema(tool) for tool in (tools if isinstance(tools, list) else [tools])]
        except ValueError as error:
            raise ValueError(f"the column {TOOLS!r} is shown to the model, but {error}. {_FOR_THE_REWARD}") from None

    def chat_arguments(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row's variables for the chat template. A null is no value, since tables fill gaps with it."""
        if CHAT_ARGUMENTS not in self._names or row.get(CHAT_ARGUMENTS) is None:
            return {}
        arguments = decoded(row[CHAT_ARGUMENTS], CHAT_ARGUMENTS) or {}
        if not isinstance(arguments, dict):
            raise ValueError(f"{CHAT_ARGUMENTS} should be an object, got {arguments!r:.80}")
        if arguments.get(TOOLS):
            raise ValueError(f"{CHAT_ARGUMENTS} has tools. Move them to a column {TOOLS!r}, so that calls are parsed")
        try:
            check_chat_arguments(arguments)
        except ValueError as error:
            raise ValueError(f"in {CHAT_ARGUMENTS}, {error}") from None
        return {name: value for name, value in arguments.items() if value is not None}


def _tool_schema(tool: Any) -> dict[str, Any]:
    tool = decoded(tool, "each tool")
    function = (tool.get("function") or tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"each tool should be a JSON schema with a name, got {tool!r:.80}")
    function = _without_nulls(function)
    function.pop("type", None)
    for key in ("input_schema", "inputSchema"):  # The names that Anthropic and MCP use.
        if key in function and "parameters" not in function:
            function["parameters"] = function.pop(key)
    if "parameters" in function:
        parameters = decoded(function["parameters"], f"the parameters of {function['name']}") or {}
        if not isinstance(parameters, dict):
            raise ValueError(f"the parameters of {function['name']} should be an object, got {parameters!r:.80}")
        if all(isinstance(value, dict) for value in parameters.values()) and "properties" not in parameters:
            parameters = {"type": "object", "properties": parameters}  # Some datasets list the properties alone.
        function["parameters"] = parameters
    return {"type": "function", "function": function}


def _without_nulls(schema: Any) -> Any:
    """A schema without the null keys that it got from other rows, as in JSONL that was exported from a table."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    meant = ("default", "const")
    return {key: _without_nulls(value) for key, value in schema.items() if value is not None or key in meant}
