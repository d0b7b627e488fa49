"""OpenAI's Chat Completions API."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence

from rlray.data.history import History, Message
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

_ERROR_CODES = {"key": "invalid_api_key", "context": "context_length_exceeded", "limit": "episode_limit_reached"}


class ChatCompletions:
    def read(self, body: Json) -> Call:
        if body.get("functions"):
            raise ValueError("`functions` is not supported. Use `tools`")
        choice = body.get("tool_choice") or "auto"
        tools = [tool["function"] for tool in body.get("tools") or ()] if choice != "none" else []
        schemas = [tool_schema(tool["name"], tool.get("description"), tool.get("parameters")) for tool in tools]
        stop = body.get("stop") or ()
        limit = body.get("max_completion_tokens")
        return Call(
            History(map(_message, body["messages"]), schemas),
            max_tokens=body.get("max_tokens") if limit is None else limit,
            stop=[stop] if isinstance(stop, str) else stop,
            choices=1 if body.get("n") is None else body["n"],
            forced_tool=choice["function"]["name"] if isinstance(choice, dict) else choice == "required",
            json_schema=_json_schema(body.get("response_format") or {}),
            one_tool_call=body.get("parallel_tool_calls") is False,
            sampling=sampling_in(body),
        )

    def response(self, body: Json, answers: Sequence[Answer]) -> Json:
        choices = [
            {"index": index, "message": _reply(answer), "finish_reason": _finish_reason(answer), "logprobs": None}
            for index, answer in enumerate(answers)
        ]
        return _header(body, "chat.completion") | {"choices": choices, "usage": _usage(answers)}

    def events(self, body: Json, answers: Sequence[Answer]) -> Iterator[Event]:
        header = _header(body, "chat.completion.chunk")
        for index, answer in enumerate(answers):
            delta = _reply(answer)
            for number, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = number
            yield None, header | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
            yield None, header | {"choices": [{"index": index, "delta": {}, "finish_reason": _finish_reason(answer)}]}
        if (body.get("stream_options") or {}).get("include_usage"):
            yield None, header | {"choices": [], "usage": _usage(answers)}
        yield None, "[DONE]"

    def error(self, kind: ErrorKind, message: str) -> Json:
        return openai_error(kind, message)


def openai_error(kind: ErrorKind, message: str) -> Json:
    if kind == "context":  # Some frameworks know this error by its words.
        message = f"This model's maximum context length is exceeded: {message}"
    error_type = "server_error" if kind == "failure" else "invalid_request_error"
    return {"error": {"message": message, "type": error_type, "param": None, "code": _ERROR_CODES.get(kind)}}


def _message(message: Json) -> Message:
    role = standard_role(message["role"])
    if role == "tool":
        return tool_message(message.get("tool_call_id"), message.get("content"))
    if role != "assistant":
        return Message(role, text_of(message.get("content")))
    calls = [
        tool_call(call["function"]["name"], call["function"].get("arguments") or {}, call.get("id"))
        for call in message.get("tool_calls") or ()
    ]
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return reply_message(text_of(message.get("content")), reasoning, calls)


def _json_schema(response_format: Json) -> Json | None:
    if response_format.get("type") == "json_schema":
        return dict(response_format["json_schema"].get("schema") or {})
    return {} if response_format.get("type") == "json_object" else None


def _header(body: Json, kind: str) -> Json:
    model = body.get("model") or "policy"
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _reply(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.tool_calls:
        message["content"] = answer.text or None
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in answer.tool_calls
        ]
    return message


def _finish_reason(answer: Answer) -> str:
    if answer.hit_length:
        return "length"
    return "tool_calls" if answer.tool_calls else "stop"


def _usage(answers: Sequence[Answer]) -> Json:
    prompt = answers[0].prompt_tokens
    completion = sum(answer.completion_tokens for answer in answers)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
