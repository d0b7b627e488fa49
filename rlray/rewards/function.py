"""A reward function as its worker sees it: how it is imported, what it is given, and what it may return."""

import inspect
import math
import re
import statistics
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pydantic import ValidationError

from rlray.config import RewardFunction
from rlray.errors import UserError
from rlray.extras import EXTRAS, require
from rlray.user_code import find_callable

BUILT_IN = {
    "gsm8k": "rlray.rewards.builtin.gsm8k:Gsm8k",
    "ifeval": "rlray.rewards.builtin.ifeval:IfEval",
    "math": "rlray.rewards.builtin.math:Math",
}
# The arguments that are no columns. A column may be called `episodes`, and then takes that argument's place.
RESERVED = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"})


def missing_column(name: str, arguments: Mapping[str, Any]) -> UserError:
    columns = [column for column in arguments if column not in RESERVED]
    return UserError(f"it needs the column {name!r}, and the task has {f'only {columns}' if columns else 'no columns'}")


class Function:
    def __init__(self, spec: RewardFunction) -> None:
        self.target, self.options = _find(spec.function), dict(spec.options)
        if inspect.isclass(self.target):
            self.target, self.options = _instantiate(self.target, spec), {}
        if not callable(self.target):
            raise UserError(f"env.reward: {spec.function} is a class without __call__")
        parameters = inspect.signature(self.target).parameters.values()
        self.rest = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        """The name of its `**kwargs`, if it has one."""
        self.named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if wrong := [name for name in self.options if name in RESERVED or not (self.rest or name in self.named)]:
            raise UserError(f"env.reward: {spec.function} has no option {wrong[0]!r}")

    @property
    def traits(self) -> dict[str, bool]:
        is_async = any(map(inspect.iscoroutinefunction, (self.target, type(self.target).__call__)))
        return {"is_async": is_async, "wants_episodes": "episodes" in self.named}


class Call:
    """One call of a function, on one group."""

    def __init__(self, function: Function, arguments: dict[str, Any], state: dict[str, Any]) -> None:
        self._function, self._count = function, len(arguments["completions"])
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._extras: defaultdict[str, list[Any]] = defaultdict(list)
        self._arguments = arguments | {
            "trainer_state": SimpleNamespace(**state),
            "log_metric": lambda name, value: self._metrics[str(name)].append(float(value)),
            "log_extra": lambda column, values: self._extras[str(column)].extend(values),
        }

    def start(self) -> Any:
        """What the function returns, which may have to be awaited."""
        function = self._function
        arguments = self._arguments | function.options
        for name, parameter in function.named.items():
            if parameter.default is parameter.empty and name not in arguments:
                raise missing_column(name, self._arguments)
        return function.target(**{name: v for name, v in arguments.items() if function.rest or name in function.named})

    def reply(self, returned: Any) -> dict[str, Any]:
        count = self._count
        if isinstance(returned, str | Mapping) or not isinstance(returned, Sized) or len(returned) != count:
            raise ValueError(
                f"it should return one float or None for each of {count} completions, not {returned!r:.80}"
            )
        for column, values in self._extras.items():
            if len(values) != count:
                raise ValueError(f"log_extra({column!r}) got {len(values)} values for {count} completions")
        rewards, parts = zip(*map(_split, returned), strict=True)  # type: ignore[call-overload]
        metrics = {name: statistics.fmean(values) for name, values in self._metrics.items()}
        return {"rewards": rewards, "parts": parts, "metrics": metrics, "extras": self._extras}

    def failure(self, error: BaseException) -> dict[str, Any]:
        """`unfit` says that the task does not suit the function, so that another try would not help."""
        own = (__file__, str(Path(__file__).with_name("worker.py")))
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename not in own]
        if isinstance(error, KeyError) and error.args and frames and self._function.rest:
            lookup = rf"\b{self._function.rest}\[['\"]{re.escape(str(error.args[0]))}['\"]\]"
            if re.search(lookup, frames[-1].line or ""):
                error = missing_column(error.args[0], self._arguments)
        if isinstance(error, UserError):
            return {"error": str(error), "unfit": True}
        trace = ["\nTraceback (most recent call last):\n", *traceback.format_list(frames)] if frames else []
        return {"error": "".join(trace + traceback.format_exception_only(error)).rstrip(), "unfit": False}


def _split(value: Any) -> tuple[float | None, dict[str, float | None]]:
    """What was returned for one completion, as its reward and its named parts."""
    if not isinstance(value, Mapping):
        return _number(value, "a reward"), {}
    if "reward" not in value:
        raise ValueError(f"a dict of named parts needs the key 'reward', and has only {list(value)}")
    parts = {str(name): _number(part, f"the part {name!r}") for name, part in value.items()}
    return parts.pop("reward"), parts


def _number(value: Any, what: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, str | list | dict) or math.isinf(value):
        raise ValueError(f"{what} should be a finite number or None, not {value!r:.80}")
    return None if math.isnan(value) else float(value)  # NaN is how an array says None.


def _find(spec: str) -> Callable[..., Any]:
    source, _, name = (full := BUILT_IN.get(spec, spec)).rpartition(":")
    if not source or not name:
        raise UserError(f"env.reward is {spec!r}. Write {', '.join(BUILT_IN)}, file.py:function or module:function")
    if spec in BUILT_IN.keys() & EXTRAS:
        require(spec)
    return find_callable("env.reward", full)


def _instantiate(kind: type, spec: RewardFunction) -> Any:
    try:
        return kind(**spec.options)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "there is no such option" if first["type"] == "extra_forbidden" else first["msg"]
        raise UserError(f"env.reward: {spec.function}, option {'.'.join(map(str, first['loc']))}: {problem}") from None
    except Exception as error:  # noqa: BLE001 - The user's class may raise anything.
        raise UserError(f"env.reward: making {spec.function} failed: {type(error).__name__}: {error}") from None
