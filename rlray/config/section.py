"""What all sections of a config share: their base class, common types, and the markers on their fields.

A marker stands in a field's annotation, as in `path: Annotated[str, PathKind.DATA, OnResume.MAY_CHANGE]`.
`rlray.config.walk` reads the markers for path resolution, for packaging a job and for the resume check.
"""

import enum
import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

Count = Annotated[int, Field(ge=1)]
Name = Annotated[str, Field(pattern=r"^[\w-]+$")]
Seconds = Annotated[float, Field(gt=0)]

VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
"""Matches `${NAME}`, by which a value takes a secret from an environment variable."""


class PathKind(enum.Enum):
    """Marks a field whose value may hold a path, and says what the path leads to."""

    MODEL = enum.auto()
    """A model folder, or a name on the hub."""
    DATA = enum.auto()
    """A file, folder or glob of rows, or a dataset on the hub."""
    TEMPLATE = enum.auto()
    """A Jinja file, or the name of a built-in chat template."""
    SERVER = enum.auto()
    """A folder with an `openenv.yaml`, or the name of a shipped sample."""
    CODE = enum.auto()
    """`file.py:name`, `module:name` or a built-in name, alone or in a list. The path is the part before the colon."""
    COMMAND = enum.auto()
    """A program and its arguments. Each word that ends in `.py` is a path."""
    RUN = enum.auto()
    """A run's folder or URI."""
    RUN_AT_STEP = enum.auto()
    """`RUN@STEP`. The path is the part before the `@`."""


class OnResume(enum.Enum):
    """Marks how a field may differ from the saved config when a run resumes. It holds for all keys below the field."""

    FIXED = enum.auto()
    """The value may not change. This is the rule of a field without a marker.

    Of an input path only the last part is compared, since a job has its own copy of each file. A key that the saved
    config lacks is not compared, since a later release has added it.
    """
    FIXED_EVEN_IF_NEW = enum.auto()
    """As FIXED, but a key that the saved config lacks is a change too, since only the user can have added it."""
    MAY_CHANGE = enum.auto()
    """The value has no bearing on what is learned."""
    RECORDED = enum.auto()
    """The value may change, which changes what is learned from then on. The run records that with its step."""
    MAY_BE_UNSET = enum.auto()
    """The value may change to or from None, but not from one value to another."""
    MAY_MOVE_WITH_RUN = enum.auto()
    """The path must be the same, either as it is or relative to the run's folder."""


class Section(BaseModel):
    """The base of all sections. A field's docstring is its entry in docs/configuration.md."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _paths_as_text(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in data.items()}

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_for_a_number(cls, value: object, info: ValidationInfo) -> object:
        """Pydantic would take true for 1 and false for 0, and YAML also reads yes, no, on and off as those."""
        if _holds_boolean(value) and _takes_only_numbers(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("should be a number, not true, false, yes, no, on or off")
        return value


def _holds_boolean(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_boolean, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_boolean, value))
    return isinstance(value, bool)


def _takes_only_numbers(annotation: Any) -> bool:
    """Whether a type has a place for a number and none for a boolean. A section in it checks its own values."""
    types = _leaf_types(annotation)
    return bool(types & {int, float}) and bool not in types


def _leaf_types(annotation: Any) -> set[Any]:
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        return set(map(type, arguments))
    if get_origin(annotation) is Annotated:
        return _leaf_types(arguments[0])
    if not arguments:
        return {annotation}
    return set().union(*map(_leaf_types, arguments))


def as_list(value: object) -> list[object]:
    """The items of a setting that takes a list, a single item, or None for no items."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def refuse_secret_in_url(url: object, key_for_secrets: str) -> None:
    if re.search(r"[@?]", str(url)):
        raise ValueError(f"url may hold no credentials or query, since it is logged. Use {key_for_secrets}")


def refuse_secret_in_headers(headers: object) -> None:
    if not isinstance(headers, dict) or not all(VARIABLE.search(str(value)) for value in headers.values()):
        raise ValueError('each of headers should name a variable, as in {Authorization: "Bearer ${TOKEN}"}')


def refuse_unknown_keys(section: type[Section], data: dict[str, Any], subject: str) -> None:
    """For an item of a list, where a dotted key would not say what the item's keys are."""
    for key in data:
        if key not in section.model_fields:
            raise ValueError(f"{subject} has the keys {', '.join(section.model_fields)}; {key} is none of them")


def variables_in(texts: Iterable[str]) -> list[str]:
    """The names of the environment variables that the texts refer to as `${NAME}`."""
    names = []
    for text in texts:
        names += VARIABLE.findall(text)
    return names


def expand_variables(text: str) -> str:
    """Replaces each `${NAME}` with that environment variable, which has to have passed `check_secret`."""
    return VARIABLE.sub(lambda found: os.environ[found[1]].strip(), text)
