"""What all sections of a config share."""

import os
import re
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1)]
Name = Annotated[str, Field(pattern=r"^[\w-]+$")]
Seconds = Annotated[float, Field(gt=0)]
# A secret in a value, by the name of its environment variable.
VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _paths_as_text(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in data.items()}
