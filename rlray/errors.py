"""rlray's exceptions. The class of an exception decides what happens next."""

import re

# The words of torch's allocators on a GPU and on a CPU, and those of vLLM when its cache gets too little.
_OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|CUDA (error: )?out of memory|can't allocate memory|No available memory for the cache"
    r"|KV cache is needed|Free memory on device|exceeds available Mamba cache"
)


class UserError(Exception):
    """The config, the data or the user's code is wrong. Ends the run; the command exits with status 2."""


class RunError(Exception):
    """The run cannot go on, and restarting an actor would not help. The command exits with status 1."""


class UnavailableError(RunError):
    """A process cannot get a service, or memory, just now. An actor is restarted; a command exits with status 1."""


class TaskError(Exception):
    """One task failed. It is retried, and set aside if it keeps failing."""


class EnvLostError(TaskError):
    """The environment went away mid-episode, most likely through no fault of the task."""


class LimitError(TaskError):
    """An episode has reached a limit, so the model cannot reply again."""


class ContextFullError(LimitError):
    """The conversation fills the context. A shorter one would still be answered."""


class DisconnectedError(Exception):
    """Another actor did not answer. The supervisor replaces it; the caller waits or gives up."""


class WeightsError(Exception):
    """A weight version is incomplete or does not score as it does on the learner."""


def is_out_of_memory(error_text: str) -> bool:
    """Whether a dependency's error says that memory ran out. Most of those have no class of their own."""
    return bool(_OUT_OF_MEMORY.search(error_text))
