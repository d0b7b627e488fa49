"""Walks over a config in its plain form, guided by the section classes and the markers on their fields.

The data need not be valid. Paths are resolved before validation, and a saved config may come from another release.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from rlray.config.schema import Config
from rlray.config.section import OnResume, PathKind, Section

OMIT = object()
"""Returned by a visitor to leave a setting out of the result."""
_UNKNOWN_FIELD = FieldInfo()


@dataclass(frozen=True)
class Setting:
    """One value of a config, with what the markers say about it."""

    key: str
    """The dotted key, such as `env.mix.game.url` or `env.tools[].command`."""
    value: Any
    path_kind: PathKind | None
    on_resume: OnResume


Visitor = Callable[[Setting], Any]


def map_settings(data: dict[str, Any], visit: Visitor) -> dict[str, Any]:
    """Returns a config's plain data with `visit(setting)` in place of each value. `data` is left as it is.

    Sections are entered at any depth, also in lists and in mappings by name, and are not visited themselves. A list
    is visited as one value, after the sections in it.
    """
    return _map_section(data, [Config], "", OnResume.FIXED, visit)


def path_kind_of(field: FieldInfo) -> PathKind | None:
    return next((marker for marker in field.metadata if isinstance(marker, PathKind)), None)


def on_resume_of(field: FieldInfo, inherited: OnResume) -> OnResume:
    """A field's resume rule. A marker on an enclosing field, which is `inherited`, overrides the field's own."""
    if inherited is not OnResume.FIXED:
        return inherited
    return next((marker for marker in field.metadata if isinstance(marker, OnResume)), OnResume.FIXED)


def sections_in(annotation: Any) -> list[type[Section]]:
    """The section classes that a type names, through unions, lists and mappings."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    sections = []
    for argument in get_args(annotation):
        sections += sections_in(argument)
    return sections


def _map_section(data: Any, sections: list[type[Section]], prefix: str, inherited: OnResume, visit: Visitor) -> Any:
    """Maps a mapping that stands for one of `sections`. Anything else, such as a short form, is returned as it is."""
    if not isinstance(data, dict):
        return data
    result = {}
    for name, value in data.items():
        mapped = _map_field(value, _find_field(sections, name), f"{prefix}{name}", inherited, visit)
        if mapped is not OMIT:
            result[name] = mapped
    return result


def _find_field(sections: list[type[Section]], name: str) -> FieldInfo:
    """The field of that name. The sections of a union mark a shared name alike, so the first that has it will do."""
    for section in sections:
        if name in section.model_fields:
            return section.model_fields[name]
    return _UNKNOWN_FIELD


def _map_field(value: Any, field: FieldInfo, key: str, inherited: OnResume, visit: Visitor) -> Any:
    on_resume = on_resume_of(field, inherited)
    sections = sections_in(field.annotation)
    if sections and isinstance(value, dict):
        if get_origin(field.annotation) is not dict:
            return _map_section(value, sections, f"{key}.", on_resume, visit)
        return {
            name: _map_section(entry, sections, f"{key}.{name}.", on_resume, visit) for name, entry in value.items()
        }
    if sections and isinstance(value, list):
        value = [_map_section(item, sections, f"{key}[].", on_resume, visit) for item in value]
    return visit(Setting(key, value, path_kind_of(field), on_resume))
