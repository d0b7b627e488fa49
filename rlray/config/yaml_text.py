"""Parses YAML as people mean it, where PyYAML would silently read something else."""

import re
from typing import Any

import yaml

from rlray.errors import UserError

_TAG = "tag:yaml.org,2002:"
_INT = re.compile(r"[-+]?(0|[1-9][0-9_]*)$")
_FLOAT = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(inf|Inf|INF|nan|NaN|NAN))$", re.ASCII)


class _Loader(yaml.SafeLoader):
    """A safe loader with plainer numbers. It refuses repeated keys and LaTeX that was read as an escape."""

    def resolve(self, kind: type[Any], value: Any, implicit: Any) -> str:
        """Picks a value's type. PyYAML takes 1e-5 for text, 010 for 8, 1:30 for 90 and 2025-01-31 for a date."""
        tag = str(super().resolve(kind, value, implicit))
        is_unquoted_scalar = kind is yaml.ScalarNode and implicit[0]
        if not is_unquoted_scalar or tag.removeprefix(_TAG) in ("bool", "null", "merge"):
            return tag
        if _INT.match(value):
            return _TAG + "int"
        if _FLOAT.match(value):
            return _TAG + "float"
        return _TAG + "str"

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal(key, "put text that starts with {{ in single quotes")
            if key.value in seen:
                raise _refusal(key, f"the key {key.value!r} is repeated")
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        text = super().construct_scalar(node)
        if re.search("[\a\b\f\v]", str(text)):
            raise _refusal(node, r"in double quotes, the start of \boxed or \frac is an escape. Use single quotes.")
        return text


def _refusal(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def parse_yaml(text: str | bytes, where: str) -> Any:
    """Parses YAML, or raises a UserError that starts with `where`."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{where}{line}: {error.problem}{_hint(error)}") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{where} is not plain text in UTF-8 ({error.reason}). Save it as UTF-8.") from None
    except ValueError as error:
        raise UserError(f"{where} is not readable as YAML: {error}") from None


def _hint(error: yaml.MarkedYAMLError) -> str:
    """Advice for a mistake that cannot be seen in an editor, or that PyYAML's message does not point to."""
    mark = error.problem_mark
    source = mark.buffer if mark and mark.buffer else ""
    if "'\\t'" in str(error.problem):
        return ". Indent with spaces, not tabs."
    if re.search(r":\xa0|^ *\xa0", source, re.MULTILINE):
        return ". Replace the no-break spaces in it with plain ones."
    if re.search(r": +(\{\{|\*)", source):
        return ". Put text that starts with {{ or * in single quotes."
    return ""
