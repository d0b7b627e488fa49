"""The `lora` section: training a low-rank adapter in place of the model's weights."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rlray.config.section import Count, Section


class LoraConfig(Section):
    """Trains an adapter on a frozen model. See [LoRA](algorithms.md#lora)."""

    rank: int = Field(0, ge=0)
    """The adapter's rank. 0 trains all of the model's weights, without an adapter."""
    alpha: Count = 32
    """A layer computes with `W + alpha / rank * B @ A`."""
    targets: list[str] | None = Field(None, min_length=1)
    """The linear layers to adapt, by the end of their names, such as `q_proj`. By default all but the head."""
    quantize: Literal["nf4"] | None = None
    """`nf4` rounds the frozen linear layers to 4 bits, which saves the learner memory. Needs bitsandbytes."""

    @model_validator(mode="after")
    def _needs_a_rank(self) -> Self:
        changed = [name for name, field in type(self).model_fields.items() if dict(self)[name] != field.default]
        if changed and not self.rank:
            raise ValueError(f"{changed[0]} has no effect unless lora.rank is set")
        return self
