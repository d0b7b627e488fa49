"""Takes a row's prompt from its column or its template, and turns a prompt into a conversation."""

import json
import re
from typing import Any

from rlray.config import PLACEHOLDER, RowSettings
from rlray.data.history import History, Message, user
from rlray.tasks.csv_reader import column_name

_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


class Prompts:
    """Takes the prompt from each row of a dataset, by `env.prompt_column` or `env.prompt_template`."""

    def __init__(self, config: RowSettings, system_prompt: str | None) -> None:
        self._config = config
        self._system_prompt = system_prompt
        # The template's text is at the even indices, and its column names are at the odd ones. Values are never
        # searched for placeholders, so braces in a row stay text.
        self._parts = PLACEHOLDER.split(config.prompt_template or "")
        self._parts[1::2] = [config.prompt_column if name == "prompt" else name for name in self._parts[1::2]]

        self.needed_column: str | None = None
        """A column that every row must have. It is None where a row may go without a prompt."""
        if config.prompt_template:
            self.needed_column = self._parts[1]
        elif config.needs_prompt or config.prompt_column != "prompt":
            self.needed_column = config.prompt_column

    def take(self, row: dict[str, Any]) -> str | list[Any] | None:
        """Returns the row's prompt, or raises a ValueError that says what is wrong with the row.

        Without a template the prompt is removed from `row`, which leaves the task's payload.
        """
        if self._config.prompt_template:
            return self._checked(self._fill_template(row))
        if self.needed_column is None and row.get("prompt") is None:
            row.pop("prompt", None)
            return None
        key = _find_column(row, self._config.prompt_column, "env.prompt_column")
        return self._checked(row.pop(key))

    def _fill_template(self, row: dict[str, Any]) -> str:
        parts = self._parts.copy()
        parts[1::2] = [_column_text(row, name) for name in parts[1::2]]
        return "".join(parts)

    def _checked(self, prompt: Any) -> str | list[Any]:
        """The prompt as text, token ids or messages."""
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
        return [_checked_message(message) for message in prompt]


def conversation(prompt: str | list[Any] | None, system_prompt: str | None = None) -> History:
    """Turns a task's prompt into the conversation that the model continues."""
    assert prompt, "the task has no prompt"
    if isinstance(prompt, str):
        return History([user(prompt)]).with_system(system_prompt)
    if _are_token_ids(prompt):
        return History([Message("user", "", extra={"token_ids": prompt})])
    return History.from_dicts(prompt).as_prompt().with_system(system_prompt)


def _are_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and set(map(type, prompt)) == {int} and min(prompt) >= 0


def _checked_message(message: Any) -> Any:
    """The message without null keys, and with a content of text parts joined."""
    if isinstance(message, dict):
        # Parquet gives each message the keys of all others, as nulls, and chat templates ask which keys it has.
        message = {key: value for key, value in message.items() if value is not None}
        parts = message.get("content")
        if isinstance(parts, list) and all(_is_text_part(part) for part in parts):
            message["content"] = "".join(part["text"] for part in parts)
    Message.from_dict(message)  # Raises for an invalid message.
    return message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _find_column(row: dict[str, Any], name: str, setting: str) -> str:
    """The row's key for the column `name`, which comes from the config key `setting`."""
    if name in row:
        return name
    if column_name(name) in row:  # The config may spell it as the CSV file's header does.
        return column_name(name)
    raise ValueError(f"there is no column {name!r} ({setting}), only {list(row)!s:.200}")


def _column_text(row: dict[str, Any], name: str) -> str:
    """A column's value for a template. What is not text is written as JSON."""
    value = row[_find_column(row, name, "env.prompt_template")]
    first_item = value[0] if isinstance(value, list) and value else None
    is_conversation = isinstance(first_item, dict) and "role" in first_item
    if value is None or is_conversation:
        raise ValueError(f"env.prompt_template needs text in the column {name!r}, got {value!r:.80}")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
