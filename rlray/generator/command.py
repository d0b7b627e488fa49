"""An agent that is a program: `env.type: command`. It runs once for each episode."""

import asyncio
import json
import os
import shutil
import sys
import tempfile
from typing import IO, Any
from urllib.parse import urlsplit

from rlray.config import CommandConfig
from rlray.data.task import Task
from rlray.errors import TaskError, UserError
from rlray.generator.llm import LLM
from rlray.host import Tether

# How much of the end of the output is read for the reward, and how much of it an error quotes.
READ_BYTES = 2**20
QUOTED_CHARACTERS = 4000


class Command:
    def __init__(self, config: CommandConfig) -> None:
        """Raises a UserError if the program or its script is missing."""
        program, *arguments = config.command
        self._arguments = [sys.executable if program == "python" else program, *arguments]
        if shutil.which(self._arguments[0]) is None:
            raise UserError(f"env.command: there is no program {program}. Write the command as a list of its words.")
        if program == "python" and arguments and arguments[0].endswith(".py") and not os.path.isfile(arguments[0]):
            raise UserError(f"env.command: {arguments[0]} is neither beside the config nor in the working folder")

    async def __call__(self, task: Task, llm: LLM) -> dict[str, Any] | None:
        """Runs the program, and returns the reward with its parts, if it printed one."""
        # With files in place of pipes, a child that the program leaves behind cannot hold up the episode's end.
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            given = {"id": task.id, "seed": task.seed, "prompt": task.prompt, "payload": task.payload}
            stdin.write(json.dumps(given).encode() + b"\n")
            stdin.seek(0)
            process = await asyncio.create_subprocess_exec(
                *self._arguments, stdin=stdin, stdout=stdout, stderr=stderr, env=_variables(llm), start_new_session=True
            )
            tether = Tether(process.pid)
            try:
                status = await process.wait()
            finally:
                tether.kill()
            if status:
                ends = [_end_of(file)[-QUOTED_CHARACTERS // 2 :].strip() for file in (stdout, stderr)]
                raise TaskError(
                    "\n".join([f"the command ended with status {status}. Its last output:", *filter(None, ends)])
                )
            return _result_in(_end_of(stdout))


def _variables(llm: LLM) -> dict[str, str]:
    host = urlsplit(llm.base_url).hostname
    not_proxied = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), host]))
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("ANTHROPIC_AUTH_TOKEN", "RAY_AUTH_TOKEN")
    }
    return inherited | {
        "OPENAI_BASE_URL": llm.base_url,
        "OPENAI_API_BASE": llm.base_url,  # LangChain and LiteLLM prefer this older name.
        "OPENAI_API_KEY": llm.api_key,
        "ANTHROPIC_BASE_URL": llm.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": llm.api_key,
        "NO_PROXY": not_proxied,
        "no_proxy": not_proxied,
        "CUDA_VISIBLE_DEVICES": "",  # The engine has taken the GPU's memory.
    }


def _end_of(file: IO[bytes]) -> str:
    file.seek(max(0, os.fstat(file.fileno()).st_size - READ_BYTES))
    return file.read().decode(errors="replace")


def _result_in(output: str) -> dict[str, Any] | None:
    """Reads the last line. Its other numbers are the reward's parts."""
    line = output.strip().rpartition("\n")[2].strip()
    try:
        result = json.loads(line)
    except ValueError:
        if line.startswith("{") and ("'reward':" in line or '"reward":' in line):
            raise TaskError(f"the command's last line is not JSON. Print it with json.dumps: {line:.200}") from None
        return None
    if not isinstance(result, dict) or "reward" not in result:
        return None
    return {name: value for name, value in result.items() if name == "reward" or isinstance(value, int | float)}
