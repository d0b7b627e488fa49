"""The `teacher` section: the model whose log-probs a student is trained towards."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from rlray.config.runtime import Resources, check_engine
from rlray.config.section import VARIABLE, Count, OnResume, PathKind, Seconds, refuse_secret_in_url

_KEYS_OF_A_SERVER = {"name", "api_key", "timeout"}


class TeacherConfig(Resources):
    """The [teacher](algorithms.md#distillation): actors that rlray starts from `model`, or a vLLM server at `url`."""

    model: Annotated[str | None, PathKind.MODEL, OnResume.MAY_MOVE_WITH_RUN] = Field(None, min_length=1)
    """A folder, or a hub `NAME[@REVISION]`. It must have the student's vocabulary."""
    count: Annotated[Count, OnResume.MAY_CHANGE] = 1
    """Actors for `model`. With several `gpus` each, vLLM runs tensor-parallel over them."""
    engine: Annotated[Literal["auto", "vllm", "transformers"], OnResume.MAY_CHANGE] = "auto"
    """`auto` is Transformers, which computes a group's shared prefixes once. With several `gpus` it is vLLM."""
    vllm: Annotated[dict[str, JsonValue], OnResume.MAY_CHANGE] = {}
    """Further engine arguments for vLLM."""
    url: Annotated[str | None, OnResume.RECORDED] = None
    """The address of a `vllm serve` of your own, in place of `model`."""
    name: Annotated[str | None, OnResume.RECORDED] = None
    """The model to ask for at `url`, if the server has several."""
    api_key: Annotated[str | None, OnResume.MAY_CHANGE] = None
    """The server's key, as the name of an environment variable: `${TEACHER_KEY}`."""
    timeout: Annotated[Seconds, OnResume.MAY_CHANGE] = 600
    """Seconds that the server may fail to answer a request before the run stops."""

    @model_validator(mode="before")
    @classmethod
    def _holds_no_secret(cls, data: object) -> object:
        """Refuses secrets before the fields' own checks, whose errors would repeat them."""
        if not isinstance(data, dict):
            return data
        refuse_secret_in_url(data.get("url"), "teacher.api_key")
        if data.get("api_key") is not None and not VARIABLE.fullmatch(str(data["api_key"])):
            raise ValueError("api_key should name a variable, as in ${TEACHER_KEY}")
        return data

    @model_validator(mode="after")
    def _one_teacher(self) -> Self:
        if self.model and self.url:
            raise ValueError("give model or url, not both (model=null removes a recipe's own)")
        if self.url and not re.match(r"https?://[^/]", self.url):
            raise ValueError(f"url {self.url!r} must start with http:// or https://")
        for key, value in self:
            needed = "url" if key in _KEYS_OF_A_SERVER else "model"
            if key != "url" and value != TeacherConfig.model_fields[key].default and not getattr(self, needed):
                raise ValueError(f"{key} has no effect unless teacher.{needed} is set")
        check_engine(self.engine, self.vllm, self.gpus)
        return self

    @property
    def is_set(self) -> bool:
        return bool(self.model or self.url)

    @property
    def uses_vllm(self) -> bool:
        return self.engine == "vllm" or (self.engine == "auto" and (self.gpus or 0) > 1)
