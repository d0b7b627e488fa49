"""Takes a row's prompt from its column or its template, and turns a prompt into a conversation."""

import json
import unicodedata
from typing import Any

from rlray.config import PLACEHOLDER, RowSettings
from rlray.data.history import History, Message, user
from rlray.tasks.csv_reader import column_name
from rlray.tasks.messages import as_written, is_conversation, messages_in_text, read_messages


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
        prompt = row.pop(find_column(row, self._config.prompt_column, "env.prompt_column"))
        if isinstance(prompt, str) and self._config.row_rules > 1:
            prompt = messages_in_text(prompt) or prompt
        return self._checked(prompt)

    def question(self, prompt: str | list[Any], row: dict[str, Any]) -> str:
        """What a prompt asks, without its form: the roles, a template's own text, a prefill, and white space."""
        if self._config.prompt_template:
            text = " ".join(self._column_text(row, name) for name in self._parts[1::2])
        elif isinstance(prompt, str):
            text = prompt
        elif isinstance(prompt[0], int):
            text = str(prompt)
        else:
            has_prefill = len(prompt) > 1 and prompt[-1]["role"] == "assistant"
            text = " ".join([message.get("content", "") for message in (prompt[:-1] if has_prefill else prompt)])
        return " ".join(unicodedata.normalize("NFC", text).split())

    def _fill_template(self, row: dict[str, Any]) -> str:
        parts = self._parts.copy()
        parts[1::2] = [self._column_text(row, name) for name in parts[1::2]]
        return "".join(parts)

    def _column_text(self, row: dict[str, Any], name: str) -> str:
        """A column's value for a template. What is not text is written as JSON."""
        value = row[find_column(row, name, "env.prompt_template")]
        holds_messages = is_conversation(value)
        if isinstance(value, str) and name == self._config.prompt_column and self._config.row_rules > 1:
            holds_messages = messages_in_text(value) is not None  # Another column may be a transcript to be judged.
        if value is None or holds_messages:
            raise ValueError(f"env.prompt_template needs text in the column {name!r}, got {value!r:.80}")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def _checked(self, prompt: Any) -> str | list[Any]:
        """The prompt as text, token ids or messages."""
        if isinstance(prompt, str) and prompt.strip():
            return prompt
        if _are_token_ids(prompt):
            if self._system_prompt is not None:
                raise ValueError("the prompt is token ids, to which env.system_prompt cannot be added")
            return list(prompt)
        if not isinstance(prompt, list) or not prompt:
            raise ValueError(f"the prompt should be text, a list of messages or token ids, got {prompt!r:.80}")
        if self._config.row_rules == 1:
            return [as_written(message) for message in prompt]
        return read_messages(prompt)


def conversation(prompt: str | list[Any] | None, system_prompt: str | None = None) -> History:
    """Turns a task's prompt into the conversation that the model continues."""
    assert prompt, "the task has no prompt"
    if isinstance(prompt, str):
        return History([user(prompt)]).with_system(system_prompt)
    if _are_token_ids(prompt):
        return History([Message("user", "", extra={"token_ids": prompt})])
    return History.from_dicts(prompt).as_prompt().with_system(system_prompt)


def _are_token_ids(prompt: Any) -> bool:
    if not isinstance(prompt, list) or not prompt or type(prompt[0]) is not int:
        return False
    return set(map(type, prompt)) == {int} and min(prompt) >= 0


def find_column(row: dict[str, Any], name: str, setting: str) -> str:
    """The row's key for the column `name`, which comes from the config key `setting`."""
    if name in row:
        return name
    if column_name(name) in row:  # The config may spell it as the CSV file's header does.
        return column_name(name)
    raise ValueError(f"there is no column {name!r} ({setting}), only {list(row)!s:.200}")
