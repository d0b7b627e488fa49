"""A teacher whose model is in this process, under Transformers or vLLM."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from rlray.config import BatchingConfig, Config, GeneratorsConfig
from rlray.data.packed import PackedSegments, unpack_segments
from rlray.data.segment import Segment
from rlray.engines.vllm import VllmEngine
from rlray.errors import TaskError, UserError
from rlray.generator.teaching import Logprobs
from rlray.learner.model import PolicyModel
from rlray.learner.packing import Sample
from rlray.models.device import keep_to_share
from rlray.models.source import find_teacher
from rlray.models.spec import ModelSpec

# The most segments of a group that vLLM scores at once.
VLLM_REQUESTS = 16


def teacher_spec(config: Config, student: ModelSpec, weights: bool = True) -> ModelSpec:
    """Returns the spec of `teacher.model`. Refuses one that cannot read all that the student may write."""
    spec = ModelSpec.from_source(
        find_teacher(config, weights),
        device=student.device,
        dtype=student.dtype,
        fp32_head=student.fp32_head,
        trust_remote_code=student.trust_remote_code,
        chat_template="plain",  # It reads the student's tokens, so it needs no template of its own.
    )
    known = spec.tokenizer.get_vocab()
    differing = {
        token_id: token for token, token_id in student.tokenizer.get_vocab().items() if known.get(token) != token_id
    }
    if differing:
        first = min(differing)
        raise UserError(
            f"teacher.model has another vocabulary than the student: {len(differing)} ids differ, such as {first}, "
            f"which is {differing[first]!r} to the student. Choose a teacher of the same family."
        )
    limit = spec.position_limit or student.context + 1
    spec = replace(spec, max_context=min(limit, student.context + 1))
    if config.teacher.uses_vllm:
        limit = spec.context  # vLLM takes nothing longer, and longrope may have capped it.
    check_context(limit, student, is_vllm=config.teacher.uses_vllm)
    return spec


def check_context(limit: int, student: ModelSpec, is_vllm: bool) -> None:
    """Refuses a teacher that cannot score the longest episode. vLLM keeps one position free for a reply."""
    if is_vllm:
        limit -= 1
    if limit < student.context:
        raise UserError(
            f"The teacher reads at most {limit} tokens, and the student's context is {student.context}. "
            f"Set generators.max_context={limit}."
        )


class ModelTeacher:
    """A `Teacher` that scores one group at a time, within `recovery.engine_timeout`."""

    def __init__(self, config: Config, spec: ModelSpec, model: PolicyModel | VllmEngine) -> None:
        self._config = config
        self._vocab_size = spec.vocab_size
        self._model = model
        self._turn = asyncio.Lock()

    async def score(self, episodes: Sequence[PackedSegments]) -> list[Logprobs]:
        segments = [segment for episode in episodes for segment in unpack_segments(episode)]
        highest_id = max(int(segment.token_ids.max()) for segment in segments)
        if highest_id >= self._vocab_size:  # Models of one family pad their vocabulary differently.
            raise TaskError(f"the student sampled the id {highest_id}, which the teacher does not have")
        timeout = self._config.recovery.engine_timeout
        try:
            async with self._turn, asyncio.timeout(timeout):
                if isinstance(self._model, PolicyModel):
                    return await asyncio.to_thread(self._score_as_trees, self._model, segments)
                return await _score_one_by_one(self._model, segments)
        except TimeoutError:
            raise TimeoutError(f"Scoring a group took more than {timeout:g} s (recovery.engine_timeout)") from None

    @torch.no_grad()
    def _score_as_trees(self, model: PolicyModel, segments: list[Segment]) -> list[Logprobs]:
        settings = self._config.learner
        samples = [Sample(segment, 0.0, owner=index) for index, segment in enumerate(segments)]
        scored: dict[int, Logprobs] = {}
        for batch in model.micro_batches(samples, settings.micro_batch_tokens, settings.tree_headroom):
            logprobs = model.logprobs(model.tree(batch), temperature=1.0).float().cpu()
            parts = logprobs.split([sample.segment.sampled_tokens for sample in batch])
            scored |= {int(sample.owner): part.numpy() for sample, part in zip(batch, parts, strict=True)}
        return [scored[index] for index in range(len(segments))]


async def _score_one_by_one(engine: VllmEngine, segments: list[Segment]) -> list[Logprobs]:
    slots = asyncio.Semaphore(VLLM_REQUESTS)

    async def score(segment: Segment) -> Logprobs:
        async with slots:
            logprobs = await engine.score(segment.token_ids)
        return np.array(logprobs, np.float32)[segment.loss_mask[1:]]

    return await asyncio.gather(*map(score, segments))


@contextlib.asynccontextmanager
async def open_model_teacher(config: Config, gpus: float = 0) -> AsyncIterator[ModelTeacher]:
    """Loads `teacher.model`. Slow work runs in a thread, so that health checks go on."""
    spec = await asyncio.to_thread(lambda: teacher_spec(config, ModelSpec.from_config(config, weights=False)))
    keep_to_share(gpus)
    if not config.teacher.uses_vllm:
        yield ModelTeacher(config, spec, await asyncio.to_thread(PolicyModel, spec, frozen=True))
        return
    # vLLM's default is up to 1,024 requests. With recurrent layers it does not start unless it has a state for each.
    settings = GeneratorsConfig(vllm=config.teacher.vllm, batching=BatchingConfig(max_size=VLLM_REQUESTS))
    engine = await asyncio.to_thread(VllmEngine, spec, settings, gpus)
    async with contextlib.aclosing(engine):
        await engine.load_own_files()
        yield ModelTeacher(config, spec, engine)
