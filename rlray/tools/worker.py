"""The process that runs tool functions."""

import asyncio
import inspect
import traceback
from typing import Any

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json

from rlray.errors import TaskError, UserError
from rlray.tools.source import tool_schema
from rlray.user_code import find_callable
from rlray.workers import Service


class Tool:
    def __init__(self, spec: str) -> None:
        function, self.name = find_callable("env.tools", spec), spec.rpartition(":")[2]
        if not inspect.isroutine(function):
            raise UserError(f"env.tools: {spec} should be a function")
        try:
            self.adapter: TypeAdapter[Any] = TypeAdapter(function)  # type: ignore[arg-type]
            parameters = self.adapter.json_schema()
        except (PydanticUserError, NameError) as error:
            cause = str(error).partition(". ")[0]
            raise UserError(f"env.tools: the parameters of {spec} have no JSON schema: {cause}") from None
        if parameters.get("type") != "object":
            raise UserError(f"env.tools: {spec} should take all its arguments by name")
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        for each in docstring.params:
            if each.description and each.arg_name in parameters["properties"]:
                parameters["properties"][each.arg_name].setdefault("description", each.description)
        parameters.pop("additionalProperties", None)
        self.schema = tool_schema(self.name, (docstring.description or "").strip(), parameters)

    def call(self, arguments: dict[str, Any], runner: asyncio.Runner) -> dict[str, str]:
        try:
            result = self.adapter.validate_python(arguments)  # Validating a function's arguments also calls it.
            if inspect.iscoroutine(result):
                result = runner.run(result)
            return {"result": result if isinstance(result, str) else to_json(result, fallback=str).decode()}
        except ValidationError as error:
            return {"error": "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())}
        except (TaskError, ConnectionError) as error:
            return {"failure": "".join(traceback.format_exception(error)).rstrip()}
        except Exception as error:  # noqa: BLE001 - Whatever the function makes of the arguments goes to the model.
            return {"error": f"{type(error).__name__}: {error}"}


class ToolService(Service):
    def load(self, functions: list[str]) -> list[dict[str, Any]]:
        tools = [Tool(spec) for spec in functions]
        self._tools = {tool.name: tool for tool in tools}
        return [tool.schema for tool in tools]

    def answer(self, request: dict[str, Any]) -> None:
        self.reply(request, self._tools[request["name"]].call(request["arguments"], self.runner))


if __name__ == "__main__":
    ToolService().run()
