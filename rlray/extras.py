"""Error messages for an optional package that is missing, and for an installation that is broken."""

import importlib.util
import traceback

from rlray.errors import UserError

# For each extra: a module that it installs, and the setting that needs it, worded as the subject of a message.
EXTRAS = {
    "ifeval": ("langdetect", "The reward ifeval"),
    "judge": ("openai", "The reward judge"),
    "lora": ("peft", "lora.rank, or an adapter as model,"),
    "math": ("math_verify", "The reward math"),
    "mcp": ("mcp", "An MCP server in env.tools"),
    "nf4": ("bitsandbytes", "lora.quantize"),
    "tensorboard": ("tensorboard", "monitor.tensorboard"),
    "vllm": ("vllm", "generators.engine=vllm, or auto on a GPU,"),
    "wandb": ("wandb", "monitor.wandb"),
}


def require(extra: str) -> None:
    """Raises a UserError if the extra is not installed. Imports nothing."""
    module, needed_by = EXTRAS[extra]
    spec = importlib.util.find_spec(module)
    if not spec or not spec.origin:  # A plain folder with that name is found too.
        raise UserError(f"{needed_by} needs the `{extra}` extra. Run: pip install 'rlray[{extra}]'")


def broken_install(error: BaseException) -> UserError:
    """Returns an error that names the root cause of a failed import. Transformers hides it behind its own message."""
    while error.__cause__:
        error = error.__cause__
    modules = [frame.filename for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    module = modules[-1] if modules else "one"
    message = " ".join(str(error).split())
    return UserError(
        f"The installed packages do not work together. Importing {module} gives {type(error).__name__}: {message:.400}"
    )
