"""The loss on held-out demonstrations. The learner computes it, so it needs no generator."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from rlray.chat.renderer import Renderer
from rlray.config import Config, DemonstrationsConfig, members
from rlray.data.task import Task
from rlray.envs.base import with_special_tokens_settled
from rlray.envs.demonstrations import DemonstrationReader
from rlray.errors import TaskError
from rlray.learner.learner import Learner
from rlray.learner.packing import Sample
from rlray.learner.ranks import Ranks
from rlray.models.spec import ModelSpec
from rlray.tools.toolbox import Tools

logger = logging.getLogger(__name__)


async def tool_schemas(config: Config) -> dict[str, list[dict[str, Any]]]:
    """The schemas of each environment's `tools`, which are part of its demonstrations' prompts."""
    schemas = {}
    for name, env in members(config.env).items():
        async with contextlib.aclosing(Tools(env)) as tools:
            await tools.start()
            schemas[name] = list(tools.schemas)
    return schemas


class HeldOutLoss:
    """Each rank holds the tokens of its share of each evaluation set. All ranks call `measure` together."""

    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        tasks: Mapping[str, Sequence[Task]],
        tools: Mapping[str, list[dict[str, Any]]],
        ranks: Ranks,
    ) -> None:
        """`tasks` are by evaluation set, and `tools` by environment."""
        reader = DemonstrationReader(Renderer(spec.tokenizer, config.chat.arguments), spec.stop_ids, spec.context)
        self._samples: dict[str, list[Sample]] = {name: [] for name in tasks}
        self._counts: dict[str, dict[str, int]] = {}
        for name, set_tasks in tasks.items():
            envs = members(config.eval_sets[name].env)
            failed = 0
            for task in set_tasks[ranks.rank :: ranks.size]:
                env = with_special_tokens_settled(envs[task.env], config.chat.template)
                assert isinstance(env, DemonstrationsConfig)
                try:
                    segments = reader.read(task, env, tools.get(task.env, [])).segments
                    self._samples[name] += [Sample(segment, 0.0) for segment in segments]
                except TaskError as error:
                    logger.warning("Left out of the evaluation: task %s: %s", task.id, error)
                    failed += 1
            failed = sum(ranks.all_gather(failed))
            self._counts[name] = {"tasks": len(set_tasks) - failed, "failed": failed}

    def measure(self, learner: Learner) -> dict[str, dict[str, Any]]:
        """Returns the metrics of each evaluation set."""
        return {
            name: {"loss": learner.mean_loss(samples)} | self._counts[name] for name, samples in self._samples.items()
        }
