"""A teacher at a URL: a real vLLM server, and a fake one that injects faults."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest
from aiohttp import web

from rlray import RunError, UserError
from rlray.data.packed import pack_tokens
from rlray.engines.vllm_settings import set_environment_defaults
from rlray.errors import TaskError
from rlray.teachers.server import open_server_teacher
from tests import runs
from tests import tiny as t
from tests.groups import make_group
from tests.marks import needs_vllm
from tests.teachers.plain import assert_taught_by

DISTILL = {"type": "distill"}


@needs_vllm
@pytest.mark.slow
async def test_a_run_learns_from_a_real_vllm_server(configure, untied, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("TEACHER_KEY", "a-key-of-the-teacher")
    set_environment_defaults(t.DEVICE)
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(untied), "--enforce-eager"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--no-enable-chunked-prefill"]
    variables = os.environ | {"VLLM_API_KEY": os.environ["TEACHER_KEY"], "VLLM_CPU_KVCACHE_SPACE": "1"}
    with (tmp_path / "server.log").open("w") as log:
        server = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
    try:
        teacher = {"url": f"http://127.0.0.1:{port}/v1", "api_key": "${TEACHER_KEY}", "timeout": 240}
        config = configure(loss=DISTILL, teacher=teacher, generators={"max_context": 256})
        assert await runs.train(config)  # It waits for the server to start.
        runs.assert_accounted(config)
        assert_taught_by(untied, runs.episodes(config))
        with pytest.raises(UserError, match=r"gave 401.*Check teacher\.api_key"):
            async with open_server_teacher(configure(loss=DISTILL, teacher={"url": teacher["url"]})):
                pass
    finally:
        server.terminate()
        server.wait()


@contextlib.asynccontextmanager
async def faulty_server(statuses, text=None):
    """Gives each token a log-prob of -1. Each request for log-probs first takes a status from `statuses`, if any."""

    async def models(request):
        return web.json_response({"data": [{"id": "teacher"}]})

    async def detokenize(request):
        return web.json_response({"prompt": text or t.make_tokenizer().decode((await request.json())["tokens"])})

    async def completions(request):
        if statuses:
            return web.json_response({"choices": [{}]}, status=statuses.pop(0))
        positions = [{str(token_id): {"logprob": -1}} for token_id in (await request.json())["prompt"]]
        return web.json_response({"choices": [{"prompt_logprobs": positions}]})

    app = web.Application()
    app.add_routes(
        [web.get("/v1/models", models), web.post("/detokenize", detokenize), web.post("/v1/completions", completions)]
    )
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def test_a_busy_server_is_asked_again_and_no_failure_becomes_a_score(configure, tiny):
    packed = pack_tokens(make_group(0, [0], t.load_plain(tiny)))
    statuses = []
    async with (
        faulty_server(statuses) as url,
        open_server_teacher(configure(loss=DISTILL, teacher={"url": url})) as teacher,
    ):
        statuses += [503, 429]
        assert {value for logprobs in await teacher.score(packed) for value in logprobs} == {-1}
        assert not statuses
        for status, message in ((400, "the teacher refused it"), (200, "lacks the log-probs")):
            statuses.append(status)
            with pytest.raises(TaskError, match=message):
                await teacher.score(packed)


async def test_a_server_that_stays_down_or_has_another_vocabulary_stops_the_run(configure):
    async with faulty_server([500] * 100) as url:
        with pytest.raises(RunError, match=r"has failed for 1 s \(teacher\.timeout\)"):
            await runs.train(configure(loss=DISTILL, teacher={"url": url, "timeout": 1}))
    async with faulty_server([], text="other tokens") as url:
        with pytest.raises(UserError, match="another vocabulary"):
            await runs.train(configure(loss=DISTILL, teacher={"url": url}))
