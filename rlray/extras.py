"""The packages that only some runs need."""

import importlib.util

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
