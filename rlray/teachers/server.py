"""A teacher behind a vLLM server, whose `prompt_logprobs` score the student's token ids."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp
import numpy as np

from rlray.config import VARIABLE, Config, TeacherConfig
from rlray.data.packed import PackedSegments, unpack_segments
from rlray.data.segment import Segment
from rlray.errors import RunError, TaskError, UserError
from rlray.generator.teaching import Logprobs
from rlray.host import is_loopback
from rlray.models.spec import ModelSpec
from rlray.redaction import check_secret
from rlray.teachers.model import check_context

logger = logging.getLogger(__name__)
# The requests that one generator has open at once.
MAX_REQUESTS = 32
MAX_PAUSE_SECONDS = 10


class ServerTeacher:
    """A `Teacher` that tries a request again for up to `teacher.timeout`, and then stops the run."""

    def __init__(self, config: TeacherConfig, session: aiohttp.ClientSession) -> None:
        self._config = config
        self._url = str(config.url).rstrip("/").removesuffix("/v1")
        self._session = session
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        self._name = config.name

    async def connect(self, student: ModelSpec) -> None:
        """Finds the server's model. Refuses one that cannot read all that the student may write."""
        try:
            models = {model["id"]: model for model in (await self._request("/v1/models"))["data"]}
            if self._name is None and len(models) == 1:
                (self._name,) = models
            if self._name not in models:
                raise UserError(f"Set teacher.name to one of the models at {self._url}: {list(models)!s:.300}")
            check_context(models[self._name].get("max_model_len") or student.context + 1, student, is_vllm=True)
            await self._check_vocabulary(student)
            await self._score(Segment([1, 2], [False, True]))
        except (KeyError, TypeError, TaskError) as error:
            raise UserError(f"teacher.url: {self._url} does not answer as a vLLM server does: {error}") from None

    async def _check_vocabulary(self, student: ModelSpec) -> None:
        tokenizer = await asyncio.to_thread(lambda: student.tokenizer)
        token_ids = sorted(tokenizer.get_vocab().values())
        answer = await self._request("/detokenize", {"model": self._name, "tokens": token_ids})
        if answer["prompt"] != await asyncio.to_thread(tokenizer.decode, token_ids):
            raise UserError(
                f"teacher.url: {self._name} has another vocabulary than the student. Choose one of the same family."
            )

    async def score(self, episodes: Sequence[PackedSegments]) -> list[Logprobs]:
        return await asyncio.gather(*(self._score(segment) for each in episodes for segment in unpack_segments(each)))

    async def _score(self, segment: Segment) -> Logprobs:
        token_ids = segment.token_ids.tolist()
        request = {"model": self._name, "prompt": token_ids, "max_tokens": 1, "prompt_logprobs": 0}
        async with self._slots:
            answer = await self._request("/v1/completions", request)
        try:
            positions = answer["choices"][0]["prompt_logprobs"]
            sampled = np.flatnonzero(segment.loss_mask).tolist()
            return np.array([positions[at][str(token_ids[at])]["logprob"] for at in sampled], np.float32)
        except (LookupError, TypeError, ValueError):
            raise TaskError("the teacher's answer lacks the log-probs of the prompt") from None

    async def _request(self, route: str, body: Any = None) -> Any:
        deadline = time.monotonic() + self._config.timeout
        cause = "it gave no answer"
        pause = 0.25
        while time.monotonic() < deadline:
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    return await self._request_once(route, body)
            except TimeoutError:
                break
            except (aiohttp.ClientError, ConnectionError, ValueError) as error:
                cause = str(error)
                logger.debug("Asking the teacher again, because %s", cause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)
        raise RunError(
            f"The teacher at {self._url} has failed for {self._config.timeout:g} s (teacher.timeout): {cause}"
        )

    async def _request_once(self, route: str, body: Any) -> Any:
        method = "GET" if body is None else "POST"
        async with self._session.request(method, self._url + route, json=body, allow_redirects=False) as response:
            if response.status == 200:
                return await response.json(content_type=None)
            problem = f"{method} {route} gave {response.status}: {await response.text(errors='replace')!r:.300}"
        if response.status in (408, 429) or response.status >= 500:
            raise ConnectionError(problem)
        if response.status in (400, 413, 422):
            raise TaskError(f"the teacher refused it: {problem}")
        advice = "Check teacher.api_key." if response.status in (401, 403) else "It has to be a vLLM server."
        raise UserError(f"teacher.url: {problem}. {advice}")


@contextlib.asynccontextmanager
async def open_server_teacher(config: Config) -> AsyncIterator[ServerTeacher]:
    headers = {}
    for name in VARIABLE.findall(config.teacher.api_key or ""):
        check_secret("teacher.api_key", name, in_header=True)
        headers["Authorization"] = f"Bearer {os.environ[name].strip()}"
    uses_proxies = not is_loopback(str(config.teacher.url))
    async with aiohttp.ClientSession(
        headers=headers, timeout=aiohttp.ClientTimeout(), trust_env=uses_proxies
    ) as session:
        teacher = ServerTeacher(config.teacher, session)
        await teacher.connect(await asyncio.to_thread(ModelSpec.from_config, config, weights=False))
        yield teacher
