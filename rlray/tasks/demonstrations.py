"""Splits a row of demonstrations into a prompt, and the messages after it that the model is to imitate."""

import re
from typing import Any

from rlray.config import DemonstrationsConfig
from rlray.data.roles import ROLES
from rlray.tasks.messages import messages_in_text, read_message
from rlray.tasks.prompts import find_column

DEMONSTRATION = "\0demonstration"
"""The key under which a split row has those messages. No column has such a name."""

_CONVERSATION_COLUMNS = ("messages", "conversations")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# A row with these columns is an episode that a run has recorded.
_COLUMNS_OF_AN_EPISODE = {"task_id", "group_id", "turns", "segments", "messages", "reward"}

Messages = list[dict[str, Any]]


def split_row(row: dict[str, Any], config: DemonstrationsConfig) -> dict[str, Any] | None:
    """Returns the row with its prompt in the prompt's column, and the rest of the conversation under DEMONSTRATION.

    Returns None for a row that is left out on purpose. Raises a ValueError that says what is wrong with any other.
    """
    if row.keys() >= _COLUMNS_OF_AN_EPISODE:
        return _split_episode(row, config)
    if config.min_reward is not None and not _is_good_enough(row, config.min_reward):
        return None

    if str(row.get("label")).lower() == "false":
        raise ValueError("its label is false, which marks a bad example. Remove such rows, or the column")
    row = dict(row)
    conversation_column = _conversation_column(row, config)
    if conversation_column:
        return row | _split_conversation(_read_conversation(row.pop(conversation_column)), config)

    # The column stays, since an evaluation's reward may take its reference from there.
    completion = row[find_column(row, config.completion_column or "completion", "env.completion_column")]
    prompt = None if config.prompt_template else row[find_column(row, config.prompt_column, "env.prompt_column")]
    prompt_messages = messages_in_text(prompt) if isinstance(prompt, str) else prompt
    if isinstance(prompt_messages, list) and prompt_messages and isinstance(prompt_messages[-1], dict):
        _refuse_a_prefill(read_message(prompt_messages[-1]))
    return row | {DEMONSTRATION: _up_to_the_last_reply(_read_completion(completion))}


def unseen_reasoning(row: dict[str, Any]) -> str | None:
    """A warning if the row has its reasoning in a column of its own."""
    for name in _REASONING_KEYS:
        if row.get(name):
            return f"the column {name!r} is not trained. Put it into the reply, between <think> and </think>."
    return None


def is_trained(message: dict[str, Any]) -> bool:
    """As in OpenAI's files for fine-tuning, a reply with `weight: 0` is only context."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _split_episode(row: dict[str, Any], config: DemonstrationsConfig) -> dict[str, Any] | None:
    if config.min_reward is None:
        raise ValueError(
            "it is an episode of a run, good or bad. Set env.min_reward to the least that is worth learning"
        )
    was_cut_off = row.get("ending") != "done" or any(turn["finish_reason"] == "length" for turn in row["turns"] or ())
    if was_cut_off or not _is_good_enough(row, config.min_reward):
        return None

    messages = _read_conversation(row["messages"])
    replies = [message for message in messages if message["role"] == "assistant"]
    if len(row["turns"]) > len(replies):
        raise ValueError("it is an episode of several conversations, of which its run has recorded only one")
    for example in replies[: len(replies) - len(row["turns"])]:  # These came with the prompt.
        example["weight"] = 0
    if any(is_trained(reply) and _is_empty(reply) for reply in replies):
        return None
    if any(reply.get("tool_calls") for reply in replies) and not config.tools and not row.get("tools"):
        raise ValueError(
            "the episode calls tools, and a run does not record their schemas. Set env.tools as in that run"
        )
    kept = {name: row[name] for name in ("tools", "chat_template_kwargs") if name in row}
    return kept | _split_conversation(messages, config)


def _is_good_enough(row: dict[str, Any], min_reward: float) -> bool:
    reward = row[find_column(row, "reward", "env.min_reward")]
    if reward is None or reward == "":
        return False
    try:
        return float(reward) >= min_reward
    except (TypeError, ValueError):
        raise ValueError(f"env.min_reward needs a number in the column 'reward', got {reward!r:.80}") from None


def _conversation_column(row: dict[str, Any], config: DemonstrationsConfig) -> str | None:
    """The column with the row's whole conversation. None if the row has a prompt and a completion instead."""
    if config.messages_column:
        return find_column(row, config.messages_column, "env.messages_column")
    if config.completion_column:
        return None
    found = [name for name in (*_CONVERSATION_COLUMNS, "completion") if row.get(name) not in (None, "")]
    if len(found) > 1:
        raise ValueError(
            f"it has both {found[0]!r} and {found[1]!r}. Name the one to learn in env.messages_column or "
            "env.completion_column"
        )
    if not found and "completion" not in row:
        raise ValueError(
            f"there is no 'messages' or 'completion', only {list(row)!s:.200}. Name another column in "
            "env.messages_column or env.completion_column"
        )
    return found[0] if found and found[0] != "completion" else None


def _split_conversation(messages: Messages, config: DemonstrationsConfig) -> dict[str, Any]:
    if config.prompt_template:
        raise ValueError("it is a whole conversation, so env.prompt_template has no effect")
    if messages[0]["role"] == "assistant":  # A greeting answers nothing.
        messages[0]["weight"] = 0
    messages = _up_to_the_last_reply(messages)
    first_reply = next(index for index, message in enumerate(messages) if is_trained(message))
    _refuse_a_prefill(messages[first_reply - 1])
    return {config.prompt_column: messages[:first_reply], DEMONSTRATION: messages[first_reply:]}


def _refuse_a_prefill(last_of_prompt: dict[str, Any]) -> None:
    if last_of_prompt["role"] == "assistant":
        raise ValueError("an assistant message comes straight before the first one to learn. Join the two")


def _up_to_the_last_reply(messages: Messages) -> Messages:
    trained = [index for index, message in enumerate(messages) if is_trained(message)]
    if not trained:
        raise ValueError("it has no assistant message to learn")
    for index in trained:
        if _is_empty(messages[index]):
            raise ValueError("an assistant message is empty, and would teach the model to say nothing")
    return messages[: trained[-1] + 1]


def _is_empty(reply: dict[str, Any]) -> bool:
    return not reply.get("content", "").strip() and not reply.get("tool_calls")


def _read_completion(value: Any) -> Messages:
    if type(value) is int:  # A table may hold an answer as a number.
        value = str(value)
    if isinstance(value, str):
        # Any other text is the reply itself, which may well be JSON.
        is_saved_list = value.lstrip().startswith("[") and re.search(r"""["'](role|from)["']""", value)
        saved_messages = messages_in_text(value, "completion") if is_saved_list else None
        value = saved_messages or [{"role": "assistant", "content": value}]
    if not isinstance(value, list | dict):
        raise ValueError(f"the completion should be text or messages, got {value!r:.80}")
    messages = _read_conversation([value] if isinstance(value, dict) else value)
    if messages[0]["role"] != "assistant":
        raise ValueError(
            f"the completion begins with a {messages[0]['role']} message. If it is the whole conversation, name its "
            "column in env.messages_column. If it is text to learn, make it an assistant message's content"
        )
    return messages


def _read_conversation(value: Any) -> Messages:
    messages = messages_in_text(value, "conversation") if isinstance(value, str) else value
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"the conversation should be a list of messages, got {value!r:.80}")
    read = [_with_reasoning_in_tags(read_message(message)) for message in messages]
    for message in read:
        if message["role"] not in ROLES:
            raise ValueError(f"the role {message['role']!r:.40} is unknown, so its message may or may not be a reply")
        if any(message.pop(key, True) in (False, 0) for key in ("train", "training")):  # Other libraries' spellings.
            message["weight"] = 0
        if message.get("weight", 1) not in (0, 1):
            raise ValueError(f"a message's weight should be 0 or 1, got {message['weight']!r:.80}")
    return read


def _with_reasoning_in_tags(message: dict[str, Any]) -> dict[str, Any]:
    """A reply as an episode would hold it: with its reasoning between `<think>` tags, before the answer."""
    reasonings = {message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str)} - {""}
    if message["role"] != "assistant" or not reasonings:
        return message
    content = message.get("content", "")
    if len(reasonings) > 1 or "</think>" in content:
        raise ValueError("an assistant message has its reasoning in two places")
    others = {key: value for key, value in message.items() if key not in _REASONING_KEYS}
    return others | {"content": f"<think>{reasonings.pop()}</think>{content}"}
