"""OpenAI's Responses API."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from rlray.data.history import History, Message, ToolCall, system
from rlray.data.roles import standard_role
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
from rlray.endpoint.chat_completions import openai_error


class Responses:
    """One episode's side of the API. It keeps the responses, so that a request can name a previous one."""

    def __init__(self) -> None:
        self._stored: dict[str, tuple[str | None, list[Json]]] = {}
        """By a response's id: the id of its previous one, and its own input and output items."""

    def read(self, body: Json) -> Call:
        if body.get("conversation") or body.get("background"):
            raise ValueError("`conversation` and `background` are not supported. Use previous_response_id")
        messages = _messages(self._items_up_to(body.get("previous_response_id")) + _input_items(body))
        if body.get("instructions"):
            messages.insert(0, system(text_of(body["instructions"])))
        choice = body.get("tool_choice") or "auto"
        text_format = (body.get("text") or {}).get("format") or {}
        is_json = text_format.get("type") in ("json_schema", "json_object")
        return Call(
            History(messages, map(_schema, body.get("tools") or ()) if choice != "none" else ()),
            max_tokens=body.get("max_output_tokens"),
            forced_tool=choice["name"] if isinstance(choice, dict) else choice == "required",
            json_schema=dict(text_format.get("schema") or {}) if is_json else None,
            one_tool_call=body.get("parallel_tool_calls") is False,
            sampling=sampling_in(body),
        )

    def response(self, body: Json, answers: Sequence[Answer]) -> Json:
        (answer,) = answers
        response_id = _new_id("resp")
        output = _output_items(answer)
        self._stored[response_id] = (body.get("previous_response_id"), _input_items(body) + output)
        return {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.get("model") or "policy",
            "status": "incomplete" if answer.hit_length else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if answer.hit_length else None,
            "error": None,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": body.get("tools") or [],
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }

    def events(self, body: Json, answers: Sequence[Answer]) -> Iterator[Event]:
        response = self.response(body, answers)
        begun: Json = {"response": response | {"status": "in_progress", "output": [], "usage": None}}
        events = [("created", begun), ("in_progress", begun)]
        for index, item in enumerate(response["output"]):
            events += _item_events(index, item)
        events.append((response["status"], {"response": response}))
        for number, (name, data) in enumerate(events):
            yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number} | data

    def error(self, kind: ErrorKind, message: str) -> Json:
        return openai_error(kind, message)

    def _items_up_to(self, response_id: str | None) -> list[Json]:
        items: list[Json] = []
        while response_id is not None:
            if response_id not in self._stored:
                raise ValueError(f"this episode has no response {response_id!r:.80}")
            response_id, own_items = self._stored[response_id]
            items = own_items + items
        return items


def _input_items(body: Json) -> list[Json]:
    given = body.get("input") or []
    return [{"role": "user", "content": given}] if isinstance(given, str) else list(given)


def _schema(tool: Json) -> Json:
    if tool["type"] != "function":
        raise ValueError(f"a tool of the type {tool['type']!r:.40} runs at OpenAI. Only functions are supported")
    return tool_schema(tool["name"], tool.get("description"), tool.get("parameters"))


def _messages(items: list[Json]) -> list[Message]:
    """One reply is several items in a row: its reasoning, its text and its calls."""
    messages: list[Message] = []
    reply: list[Json] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind in ("reasoning", "function_call") or item.get("role") == "assistant":
            reply.append(item)
            continue
        if reply:
            messages.append(_reply(reply))
            reply = []
        if kind == "function_call_output":
            messages.append(tool_message(item["call_id"], item["output"]))
        elif kind == "message":
            messages.append(Message(standard_role(item["role"]), text_of(item["content"])))
        else:
            raise ValueError(f"an input item of the type {kind!r:.40} is not supported")
    return [*messages, _reply(reply)] if reply else messages


def _reply(items: list[Json]) -> Message:
    reasoning = ""
    text = ""
    calls: list[ToolCall] = []
    for item in items:
        if item.get("type") == "reasoning":
            reasoning += "".join(part["text"] for part in item.get("content") or item.get("summary") or ())
        elif item.get("type") == "function_call":
            calls.append(tool_call(item["name"], item["arguments"], item["call_id"]))
        else:
            text += text_of(item["content"])
    return reply_message(text, reasoning, calls)


def _output_items(answer: Answer) -> list[Json]:
    items: list[Json] = []
    if answer.reasoning:
        content = [{"type": "reasoning_text", "text": answer.reasoning}]
        items.append({"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": content})
    if answer.text or not answer.tool_calls:
        part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}
        message = {"type": "message", "role": "assistant", "status": "completed", "content": [part]}
        items.append({"id": _new_id("msg")} | message)
    for call in answer.tool_calls:
        function = {"call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments)}
        items.append({"id": _new_id("fc"), "type": "function_call", "status": "completed"} | function)
    return items


def _item_events(index: int, item: Json) -> list[tuple[str, Json]]:
    at: Json = {"item_id": item["id"], "output_index": index}
    empty: dict[str, Any] = {"content": []}
    events: list[tuple[str, Json]] = []
    if item["type"] == "function_call":
        empty = {"arguments": ""}
        events.append(("function_call_arguments.delta", at | {"delta": item["arguments"]}))
        events.append(("function_call_arguments.done", at | {"arguments": item["arguments"], "name": item["name"]}))
    elif item["type"] == "message":
        (part,) = item["content"]
        at["content_index"] = 0
        events.append(("content_part.added", at | {"part": part | {"text": ""}}))
        events.append(("output_text.delta", at | {"delta": part["text"], "logprobs": []}))
        events.append(("output_text.done", at | {"text": part["text"], "logprobs": []}))
        events.append(("content_part.done", at | {"part": part}))
    added = ("output_item.added", {"output_index": index, "item": item | empty})
    return [added, *events, ("output_item.done", {"output_index": index, "item": item})]


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
