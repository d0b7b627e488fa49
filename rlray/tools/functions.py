"""The user's Python functions as tools. They run in worker processes, and a worker that takes too long is killed.

`Functions` is the generator's side. Each worker runs this module as a program, which starts a `ToolService`.
"""

import asyncio
import contextlib
import inspect
import traceback
from collections.abc import AsyncIterator
from typing import Any

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json

from rlray.config import ToolSettings
from rlray.errors import TaskError, UserError
from rlray.tools.source import Caller, CallError, timeout_message, tool_schema
from rlray.user_code import find_callable
from rlray.workers import Pool, Service


class Functions:
    """The tool source for Python functions. All episodes share its workers, each of which runs one call at a time.

    `env.tool_timeout` does not count the wait for a worker.
    """

    def __init__(self, functions: list[str], settings: ToolSettings) -> None:
        self._pool = Pool("rlray.tools.functions", functions, settings.tool_workers, "env.tools")
        self._timeout = settings.tool_timeout

    async def start(self) -> list[dict[str, Any]]:
        return await self._pool.start()

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Caller]:
        yield self._call

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            reply = await self._pool.ask({"name": name, "arguments": arguments}, self._timeout)
        except TaskError as error:
            raise TaskError(f"the tool {name} failed: {error}") from None
        if "failure" in reply:
            raise TaskError(f"the tool {name} failed: {reply['failure']}")
        if "error" in reply:
            raise CallError(reply["error"])
        if "result" not in reply:
            raise CallError(timeout_message(self._timeout))
        return str(reply["result"])


class LoadedFunction:
    """One imported function in a worker, with the schema that its signature and its docstring give.

    The function may be async, its type hints anything that Pydantic takes, and its docstring in Google, NumPy or reST
    style. A result that is no text becomes JSON.
    """

    def __init__(self, spec: str) -> None:
        self.name = spec.rpartition(":")[2]
        function = find_callable("env.tools", spec)
        if not inspect.isroutine(function):
            raise UserError(f"env.tools: {spec} should be a function")
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(function)  # type: ignore[arg-type]
            parameters = self._adapter.json_schema()
        except (PydanticUserError, NameError) as error:
            first_sentence = str(error).partition(". ")[0]
            raise UserError(f"env.tools: the parameters of {spec} have no JSON schema: {first_sentence}") from None
        if parameters.get("type") != "object":
            raise UserError(f"env.tools: {spec} should take all its arguments by name")
        parameters.pop("additionalProperties", None)

        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        for documented in docstring.params:
            if documented.description and documented.arg_name in parameters["properties"]:
                parameters["properties"][documented.arg_name].setdefault("description", documented.description)
        description = (docstring.description or "").strip()
        self.schema = tool_schema(self.name, description, parameters)

    def call(self, arguments: dict[str, Any], runner: asyncio.Runner) -> dict[str, str]:
        """Returns a `result`, an `error` to tell the model, or a `failure` of the tool that fails the episode."""
        try:
            result = self._adapter.validate_python(arguments)  # Validating a function's arguments also calls it.
            if inspect.iscoroutine(result):
                result = runner.run(result)
            if not isinstance(result, str):
                result = to_json(result, fallback=str).decode()
            return {"result": result}
        except ValidationError as error:
            return {"error": _describe_invalid_arguments(error)}
        except (TaskError, ConnectionError) as error:
            return {"failure": "".join(traceback.format_exception(error)).rstrip()}
        except Exception as error:  # noqa: BLE001 - Any other exception is blamed on the arguments.
            return {"error": f"{type(error).__name__}: {error}"}


def _describe_invalid_arguments(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        argument = ".".join(str(key) for key in problem["loc"])
        problems.append(f"{argument}: {problem['msg']}")
    return "; ".join(problems)


class ToolService(Service):
    """Answers the requests of `Functions`, in a worker process."""

    def load(self, functions: list[str]) -> list[dict[str, Any]]:
        loaded = [LoadedFunction(spec) for spec in functions]
        self._functions = {function.name: function for function in loaded}
        return [function.schema for function in loaded]

    def answer(self, request: dict[str, Any]) -> None:
        function = self._functions[request["name"]]
        self.reply(request, function.call(request["arguments"], self.runner))


if __name__ == "__main__":
    ToolService().run()
