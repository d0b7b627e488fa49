"""The packages that only some runs need."""

import importlib.util

from rlray.errors import UserError

# The module that shows whether an extra is installed.
MODULES = {
    "ifeval": "langdetect",
    "lora": "peft",
    "math": "math_verify",
    "mcp": "mcp",
    "nf4": "bitsandbytes",
    "tensorboard": "tensorboard",
    "vllm": "vllm",
    "wandb": "wandb",
}


def require(extra: str, user: str) -> None:
    """`user` is what needs it, in the words of the config. Nothing is imported."""
    spec = importlib.util.find_spec(MODULES[extra])
    if not spec or not spec.origin:  # A plain folder with that name is found too.
        raise UserError(f"{user} needs the `{extra}` extra. Run: pip install 'rlray[{extra}]'")
