"""The cases. Each step has two passes, and each pass is one tree: a prompt of 64 tokens and four replies."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.workload import config_of, random_group
from rlray import Config
from rlray.data.trajectory import Group

PROMPT = 64
REPLIES = 4
LORA = {"lora": {"rank": 32}}
NF4 = {"lora": {"rank": 32, "quantize": "nf4"}}
KL = {"loss": {"kl": 0.01}}


@dataclass(frozen=True)
class Case:
    """`model` is a family of tests/families.py for a real run, and a name in tests/real_models.py for a fake one."""

    model: str
    tokens: int
    """In each pass."""
    ranks: int = 1
    checkpointing: bool = False
    dtype: str = "bfloat16"
    sections: dict[str, Any] = field(default_factory=dict)

    def config(self, folder: str) -> Config:
        learner = {
            "workers": self.ranks,
            "micro_batch_tokens": self.tokens,
            "activation_checkpointing": self.checkpointing,
        }
        return config_of(folder, learner=learner, precision={"dtype": self.dtype}, **self.sections)

    def group(self, number: int, vocab: int) -> Group:
        """A group whose tree fills a pass. The last token of a reply does not go through the model."""
        return random_group(number, vocab, REPLIES, PROMPT, (self.tokens - PROMPT) // REPLIES + 1)

    def row(self) -> dict[str, Any]:
        options = ["checkpointing"] if self.checkpointing else []
        for section, settings in self.sections.items():
            options += [f"{section}.{key}={value}" for key, value in settings.items()]
        row = {"model": self.model, "dtype": self.dtype, "ranks": self.ranks, "tokens": self.tokens}
        return row | {"options": " ".join(options)}


# Small models, whose resident memory is measured.
REAL = [
    Case("qwen3", 2048, dtype="float32"),
    Case("qwen3", 4096),
    Case("qwen3", 4096, checkpointing=True),
    Case("qwen3", 2048, ranks=2),
    Case("qwen2", 2048, sections=KL),
    Case("qwen2", 4096, sections=LORA),
    Case("qwen2", 4096, sections=NF4),
    Case("qwen3_moe", 2048),
    Case("qwen3_moe", 4096, ranks=2, checkpointing=True),
    Case("qwen3_5", 2048, dtype="float32"),
    Case("gpt_oss", 4096, sections=LORA),
    Case("gemma3", 2048),
]

# Published models, on fake tensors.
FAKE = [
    Case("Qwen/Qwen2.5-1.5B-Instruct", 4096, checkpointing=True),
    Case("Qwen/Qwen2.5-7B-Instruct", 16384, ranks=4),
    Case("Qwen/Qwen2.5-7B-Instruct", 16384, ranks=4, checkpointing=True),
    Case("Qwen/Qwen2.5-7B-Instruct", 2048, ranks=8),
    Case("Qwen/Qwen2.5-7B-Instruct", 32768, ranks=8, checkpointing=True, sections=KL),
    Case("Qwen/Qwen2.5-7B-Instruct", 8192, sections=LORA),
    Case("Qwen/Qwen3-32B", 16384, ranks=16, checkpointing=True),
    Case("Qwen/Qwen3-32B", 49152, ranks=64, checkpointing=True),
    Case("Qwen/Qwen3-32B", 16384, ranks=2, checkpointing=True, sections=LORA),
    Case("Qwen/Qwen3-30B-A3B", 16384, ranks=16, checkpointing=True),
    Case("Qwen/Qwen3.5-9B", 8192, ranks=8, checkpointing=True),
    Case("openai/gpt-oss-20b", 16384, ranks=4, checkpointing=True, sections=LORA),
]
