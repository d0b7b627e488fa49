"""For `rlray check`: has vLLM rehearse a weight update, in a process of its own and without any weights.

No kernel runs. On a node without a GPU, vLLM's CUDA build can say only whether it knows the architecture.
"""

import importlib.util
import logging
from pathlib import Path
from typing import Any

import torch

from rlray.config import GeneratorsConfig
from rlray.engines.vllm_model import OTHER_ENGINE, ServedModel
from rlray.engines.vllm_settings import engine_arguments, set_environment_defaults, validated_config
from rlray.errors import UserError
from rlray.models.spec import ModelSpec
from rlray.workers import IMPORT_TIMEOUT, Service, Worker, WorkerLostError

logger = logging.getLogger(__name__)


async def check_vllm(spec: ModelSpec, config: GeneratorsConfig, gpus: float) -> str:
    """Raises a UserError if vLLM cannot serve the model, or cannot update it. Returns a description of the engine."""
    if importlib.util.find_spec("vllm") is None:  # A cluster may have it only on the generators' nodes.
        return _unverified("it is not installed on this node")
    setup = {
        "folder": str(spec.folder),
        "device": spec.device,
        "dtype": str(spec.dtype).removeprefix("torch."),
        "fp32_head": spec.fp32_head,
        "max_context": spec.context,
        "trust_remote_code": spec.trust_remote_code,
        "generators": config.model_dump(include={"batching", "vllm"}),
        "gpus": gpus,
    }
    worker = await Worker.start(__name__, quiet=True)
    try:
        reply = await worker.load(setup, IMPORT_TIMEOUT)
    except WorkerLostError as error:
        return _unverified(str(error))
    finally:
        await worker.kill()

    if "error" in reply:
        raise UserError(reply["error"])
    if "late" in reply:
        return _unverified(f"it took more than {IMPORT_TIMEOUT} s")
    result = reply["loaded"]
    if "unverified" in result:
        return _unverified(result["unverified"])
    ignored = result["ignored"]
    if ignored:
        logger.warning(
            "vLLM's code for this model ignores %d of its tensors, such as %s. If the model computes with those, the "
            "first weight update will fail. %s",
            len(ignored),
            ignored[0],
            OTHER_ENGINE,
        )
    return f"vLLM, which loads {result['tensors'] - len(ignored)} of {result['tensors']} tensors as {result['class']}"


def _unverified(reason: str) -> str:
    logger.warning("vLLM could not rehearse a weight update: %s. `rlray check --smoke` makes a real one.", reason)
    return "vLLM"


class _RehearsalService(Service):
    """The other process. vLLM changes its environment, starts process groups and logs freely."""

    def load(self, setup: dict[str, Any]) -> dict[str, Any]:
        config = GeneratorsConfig(**setup.pop("generators"))
        gpus = setup.pop("gpus")
        setup.update(folder=Path(setup["folder"]), dtype=getattr(torch, setup["dtype"]))
        spec = ModelSpec(**setup)
        set_environment_defaults(spec.device)
        try:
            return _rehearse(spec, config, gpus)
        except ImportError as error:
            raise UserError(f"vLLM cannot import what this model needs: {error}. {OTHER_ENGINE}") from None
        except RuntimeError as error:  # As when a model's code reads a value, of which the meta device has none.
            return {"unverified": str(error).partition("\n")[0]}


def _rehearse(spec: ModelSpec, config: GeneratorsConfig, gpus: float) -> dict[str, Any]:
    from vllm import ModelRegistry
    from vllm.platforms import current_platform

    served = ServedModel.of(spec)
    if current_platform.is_unspecified():
        if not gpus:
            raise UserError(f"This build of vLLM needs a GPU, and the generators have none. {OTHER_ENGINE}")
        verb = "knows" if served.class_name in ModelRegistry.get_supported_archs() else "has no code of its own for"
        return {"unverified": f"it {verb} {served.class_name}, and needs a GPU on this node to build it"}

    from rlray.engines.vllm_rehearsal import rehearse_update

    arguments = engine_arguments(spec, served, config, gpus, spare_bytes=0)
    one_worker = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "distributed_executor_backend": "uni"}
    _, vllm_config = validated_config(arguments | one_worker)
    parts = [part for parts_of_one in served.parts.values() for part in parts_of_one]
    ignored = rehearse_update(vllm_config, parts, arguments)
    return {"class": vllm_config.model_config.architecture, "tensors": len(parts), "ignored": ignored}


if __name__ == "__main__":
    _RehearsalService().run()
