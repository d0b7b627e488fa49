"""Anthropic's Messages API."""

import json
import uuid
from collections.abc import Iterator, Sequence

from rlray.data.history import History, Message, system
from rlray.endpoint.calls import (
    Answer,
    Call,
    ErrorKind,
    Event,
    Json,
    reply_message,
    sampling_in,
    text_of,
    tool_call,
    tool_message,
    tool_schema,
)

_ERROR_TYPES = {"key": "authentication_error", "route": "not_found_error", "failure": "api_error"}
# Clients want a signature on a thinking block, and send it back. It is not checked.
_SIGNATURE = "rlray"


class AnthropicMessages:
    def read(self, body: Json) -> Call:
        messages = [system(text_of(body["system"]))] if body.get("system") else []
        for message in body["messages"]:
            messages += _messages(message)
        choice = body.get("tool_choice") or {"type": "auto"}
        tools = map(_schema, body.get("tools") or ()) if choice["type"] != "none" else ()
        output_format = (body.get("output_config") or {}).get("format") or body.get("output_format")
        return Call(
            History(messages, tools).as_prompt(),  # A last assistant message is a prefill.
            max_tokens=body.get("max_tokens"),
            stop=body.get("stop_sequences") or (),
            forced_tool=choice["name"] if choice["type"] == "tool" else choice["type"] == "any",
            json_schema=dict(output_format["schema"]) if output_format else None,
            one_tool_call=bool(choice.get("disable_parallel_tool_use")),
            sampling=sampling_in(body),
        )

    def response(self, body: Json, answers: Sequence[Answer]) -> Json:
        (answer,) = answers
        blocks: list[Json] = []
        if answer.reasoning:
            blocks.append({"type": "thinking", "thinking": answer.reasoning, "signature": _SIGNATURE})
        if answer.text or not answer.tool_calls:
            blocks.append({"type": "text", "text": answer.text})
        for call in answer.tool_calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": body.get("model") or "policy",
            "content": blocks,
            "stop_reason": _stop_reason(answer),
            "stop_sequence": answer.stop_string,
            "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens},
        }

    def events(self, body: Json, answers: Sequence[Answer]) -> Iterator[Event]:
        message = self.response(body, answers)
        ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        yield _event("message_start", message=message | dict.fromkeys(ending) | {"content": []})
        for index, block in enumerate(message["content"]):
            empty, deltas = _in_deltas(block)
            yield _event("content_block_start", index=index, content_block=block | empty)
            for delta in deltas:
                yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta=ending, usage=message["usage"])
        yield _event("message_stop")

    def error(self, kind: ErrorKind, message: str) -> Json:
        if kind == "context":  # Frameworks know this error by its words.
            message = f"prompt is too long: {message}"
        return {"type": "error", "error": {"type": _ERROR_TYPES.get(kind, "invalid_request_error"), "message": message}}


def _schema(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise ValueError(f"the tool {tool.get('name')!r:.40} has no input_schema. Anthropic's own tools do not work")
    return tool_schema(tool["name"], tool.get("description"), tool["input_schema"])


def _messages(message: Json) -> list[Message]:
    """A user's message also holds the results of tools, which are messages of their own here."""
    content = message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    texts = [
        block for block in blocks if block["type"] not in ("thinking", "redacted_thinking", "tool_use", "tool_result")
    ]
    if message["role"] == "assistant":
        reasoning = "".join(block["thinking"] for block in blocks if block["type"] == "thinking")
        calls = [
            tool_call(block["name"], block["input"], block["id"]) for block in blocks if block["type"] == "tool_use"
        ]
        return [reply_message(text_of(texts), reasoning, calls)]
    results = [
        tool_message(block["tool_use_id"], block.get("content")) for block in blocks if block["type"] == "tool_result"
    ]
    if results and not texts:
        return results
    return [*results, Message(message["role"], text_of(texts))]


def _stop_reason(answer: Answer) -> str:
    if answer.hit_length:
        return "max_tokens"
    if answer.tool_calls:
        return "tool_use"
    return "stop_sequence" if answer.stop_string else "end_turn"


def _in_deltas(block: Json) -> tuple[Json, list[Json]]:
    """Returns the fields with which a block starts, and the deltas that complete it."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    thinking = {"type": "thinking_delta", "thinking": block["thinking"]}
    return {"thinking": "", "signature": ""}, [thinking, {"type": "signature_delta", "signature": _SIGNATURE}]


def _event(name: str, **data: object) -> Event:
    return name, {"type": name, **data}
