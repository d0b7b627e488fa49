"""Turns an allocator's failure into a message that names the settings to change."""

from rlray.config import Config


def out_of_memory(role: str, config: Config, cause: str) -> str:
    """The message for an actor in that role. The changes that cost least come first."""
    remedies = {"learner": _for_learner, "teacher": _for_teacher}.get(role, _for_generator)(config)
    first_line = cause.strip().partition("\n")[0]
    return (
        f"The {role} ran out of memory. Try, in this order: {'; '.join(remedies)}. "
        f"`rlray plan` shows what fits. ({first_line:.300})"
    )


def _for_learner(config: Config) -> list[str]:
    settings = config.learner
    remedies = []
    if settings.activation_checkpointing is not True:
        remedies.append("learner.activation_checkpointing=true")
    remedies.append(f"a learner.micro_batch_tokens below {settings.micro_batch_tokens}")
    if settings.offload == "none" and config.train.optimizer == "adamw" and not config.lora.rank:
        remedies.append("learner.offload=optimizer")
    if settings.tree_headroom:
        remedies.append("learner.tree_headroom=0")
    return [*remedies, f"more learner.workers than {settings.workers}", "a lower generators.max_context"]


def _for_teacher(config: Config) -> list[str]:
    return [f"more teacher.gpus than {config.teacher.gpus or 1:g}", "a lower generators.max_context"]


def _for_generator(config: Config) -> list[str]:
    settings = config.generators
    remedies = ["a lower generators.batching.max_size", "a lower generators.max_context"]
    if config.weights.transport == "collective":
        remedies.append("weights.transport=object_store, which keeps updates off the GPU")
    return [*remedies, f"more generators.gpus than {settings.gpus or 1:g}"]
