"""What to say of a package that is missing or broken."""

import importlib.util
import traceback

from rlray.errors import UserError

# The module that shows whether an extra is installed, and what needs it, in the words of the config.
EXTRAS = {
    "ifeval": ("langdetect", "The reward ifeval"),
    "lora": ("peft", "lora.rank"),
    "math": ("math_verify", "The reward math"),
    "mcp": ("mcp", "An MCP server in env.tools"),
    "nf4": ("bitsandbytes", "lora.quantize"),
    "tensorboard": ("tensorboard", "monitor.tensorboard"),
    "vllm": ("vllm", "generators.engine=vllm, or auto on a GPU,"),
    "wandb": ("wandb", "monitor.wandb"),
}


def require(extra: str) -> None:
    """Nothing is imported."""
    module, user = EXTRAS[extra]
    spec = importlib.util.find_spec(module)
    if not spec or not spec.origin:  # A plain folder with that name is found too.
        raise UserError(f"{user} needs the `{extra}` extra. Run: pip install 'rlray[{extra}]'")


def broken_install(error: BaseException) -> UserError:
    """Names the first cause of a failed import, which Transformers hides behind a message of its own."""
    while error.__cause__:
        error = error.__cause__
    modules = [frame.filename for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return UserError(
        f"The installed packages do not work together. Importing {modules[-1] if modules else 'one'} gives "
        f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
    )
