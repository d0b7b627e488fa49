"""Takes a row's prompt from its column or its template, and turns a prompt into a conversation."""

import json
import re
from typing import Any

from rlray.config import PLACEHOLDER, RowSettings
from rlray.data.history import History, Message, user
from rlray.tasks.csv_reader import column_name

_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


class Prompts:
    """Its methods raise a ValueError that says what is wrong with the row."""

    def __init__(self, config: RowSettings, system_prompt: str | None) -> None:
        self._config, self._system_prompt = config, system_prompt
        # Text and placeholders alternate. Values are never searched for placeholders, so a row's braces stay text.
        self._parts = PLACEHOLDER.split(config.prompt_template or "")
        self._parts[1::2] = [config.prompt_column if name == "prompt" else name for name in self._parts[1::2]]
        column = self._parts[1] if config.prompt_template else config.prompt_column
        self.needed_column = column if config.needs_prompt or config.prompt_template or column != "prompt" else None
        """None where a row may go without a prompt."""

    def take(self, row: dict[str, Any]) -> str | list[Any] | None:
        """The prompt. Without a template it is removed from the row, which leaves the task's payload."""
        if self._config.prompt_template:
            prompt = "".join(_text(row, part) if index % 2 else part for index, part in enumerate(self._parts))
        elif self.needed_column is None and row.get("prompt") is None:
            row.pop("prompt", None)
            return None
        else:
            prompt = row.pop(_key(row, self._config.prompt_column, "env.prompt_column"))
        if isinstance(prompt, str) and prompt.strip():
            if not self._config.prompt_template and _MESSAGES_AS_TEXT.match(prompt):
                raise ValueError("the prompt is a list of messages saved as text. Save it as a list, in JSONL.")
            return prompt
        if _are_token_ids(prompt):
            if self._system_prompt is not None:
                raise ValueError("the prompt is token ids, to which env.system_prompt cannot be added")
            return list(prompt)
        if not isinstance(prompt, list) or not prompt:
            raise ValueError(f"the prompt should be text, a list of messages or token ids, got {prompt!r:.80}")
        return [_message(message) for message in prompt]


def conversation(prompt: str | list[Any] | None, system_prompt: str | None = None) -> History:
    """A task's prompt as the model is asked it."""
    assert prompt, "the task has no prompt"
    if isinstance(prompt, str):
        return History([user(prompt)]).with_system(system_prompt)
    if _are_token_ids(prompt):
        return History([Message("user", "", extra={"token_ids": prompt})])
    return History.from_dicts(prompt).as_prompt().with_system(system_prompt)


def _are_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and set(map(type, prompt)) == {int} and min(prompt) >= 0


def _message(message: Any) -> Any:
    if isinstance(message, dict):
        # Parquet gives each message the keys of all others, as nulls, and chat templates ask which keys it has.
        message = {key: value for key, value in message.items() if value is not None}
        parts = message.get("content")
        if isinstance(parts, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts):
            message["content"] = "".join(part["text"] for part in parts)
    Message.from_dict(message)
    return message


def _key(row: dict[str, Any], name: str, setting: str) -> str:
    if name in row:
        return name
    if column_name(name) in row:  # The config may spell it as the CSV file's header does.
        return column_name(name)
    raise ValueError(f"there is no column {name!r} ({setting}), only {list(row)!s:.200}")


def _text(row: dict[str, Any], name: str) -> str:
    value = row[_key(row, name, "env.prompt_template")]
    if value is None or (isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]):
        raise ValueError(f"env.prompt_template needs text in the column {name!r}, got {value!r:.80}")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
