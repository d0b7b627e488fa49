"""Loads a reward function inside its worker process, calls it, and validates what it returns."""

import inspect
import math
import re
import statistics
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sized
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pydantic import ValidationError

from rlray.config import RewardFunction
from rlray.errors import UserError
from rlray.extras import EXTRAS, require
from rlray.rewards.signature import signature_of
from rlray.user_code import find_callable

BUILT_IN = {
    "code": "rlray.rewards.builtin.code:Code",
    "gsm8k": "rlray.rewards.builtin.gsm8k:Gsm8k",
    "ifeval": "rlray.rewards.builtin.ifeval:IfEval",
    "judge": "rlray.rewards.builtin.judge:Judge",
    "math": "rlray.rewards.builtin.math:Math",
}
# The argument names that no column may have. A column may be called `episodes`, and then replaces that argument.
RESERVED = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"})
# Frames in these files are left out of the traceback that the user sees.
_OWN_FILES = (__file__, str(Path(__file__).with_name("worker.py")))


def missing_column(name: str, arguments: Mapping[str, Any]) -> UserError:
    """Returns the error for a function that needs a column which is not among `arguments`."""
    columns = [column for column in arguments if column not in RESERVED]
    available = f"only {columns}" if columns else "no columns"
    return UserError(f"it needs the column {name!r}, and the task has {available}")


class Function:
    """An imported reward function, with its options and its signature."""

    def __init__(self, spec: RewardFunction) -> None:
        self.target = _import(spec.function)
        self.options = dict(spec.options)
        """Keyword arguments for every call. A class takes its options once, in its constructor."""
        if inspect.isclass(self.target):
            self.target = _instantiate(self.target, spec)
            self.options = {}
        if not callable(self.target):
            raise UserError(f"env.reward: {spec.function} is a class without __call__")

        self.signature = signature_of(self.target)
        for name in self.options:
            if name in RESERVED or not self.signature.accepts(name):
                raise UserError(f"env.reward: {spec.function} has no option {name!r}")

    @property
    def traits(self) -> dict[str, bool]:
        """What the pool must know of the function to send it a call."""
        is_async = inspect.iscoroutinefunction(self.target) or inspect.iscoroutinefunction(type(self.target).__call__)
        return {"is_async": is_async, "wants_episodes": "episodes" in self.signature.names}


class Call:
    """One call of a reward function, on one group."""

    def __init__(self, function: Function, arguments: dict[str, Any], trainer_state: dict[str, Any]) -> None:
        self._function = function
        self._completion_count = len(arguments["completions"])
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._extras: defaultdict[str, list[Any]] = defaultdict(list)
        self._arguments = arguments | {
            "trainer_state": SimpleNamespace(**trainer_state),
            "log_metric": self._log_metric,
            "log_extra": self._log_extra,
        }

    def start(self) -> Any:
        """Calls the function with the arguments that it accepts. The result may have to be awaited."""
        function = self._function
        arguments = self._arguments | function.options
        for name in function.signature.required:
            if name not in arguments:
                raise missing_column(name, self._arguments)
        accepted = {name: value for name, value in arguments.items() if function.signature.accepts(name)}
        return function.target(**accepted)

    def success_reply(self, returned: Any) -> dict[str, Any]:
        """Converts the function's result to the fields of `Scores`. Raises ValueError if it is malformed."""
        count = self._completion_count
        if not _is_sequence(returned) or len(returned) != count:
            raise ValueError(
                f"it should return one float or None for each of {count} completions, not {returned!r:.80}"
            )
        for column, values in self._extras.items():
            if len(values) != count:
                raise ValueError(f"log_extra({column!r}) got {len(values)} values for {count} completions")

        rewards = []
        all_parts = []
        for value in returned:
            reward, parts = _reward_and_parts(value)
            rewards.append(reward)
            all_parts.append(parts)
        metrics = {name: statistics.fmean(values) for name, values in self._metrics.items()}
        return {"rewards": rewards, "parts": all_parts, "metrics": metrics, "extras": self._extras}

    def failure_reply(self, error: BaseException) -> dict[str, Any]:
        """Describes an exception. `unfit` says that the task does not suit the function, so a retry would not help."""
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename not in _OWN_FILES]
        if frames and self._is_failed_column_lookup(error, frames[-1]):
            error = missing_column(error.args[0], self._arguments)
        if isinstance(error, UserError):
            return {"error": str(error), "unfit": True}

        lines = []
        if frames:
            lines.append("\nTraceback (most recent call last):\n")
            lines.extend(traceback.format_list(frames))
        lines.extend(traceback.format_exception_only(error))
        return {"error": "".join(lines).rstrip(), "unfit": False}

    def _is_failed_column_lookup(self, error: BaseException, frame: traceback.FrameSummary) -> bool:
        """Returns whether `error` is the KeyError of a line such as `kwargs["answer"]`."""
        kwargs_name = self._function.signature.kwargs_name
        if not isinstance(error, KeyError) or not error.args or kwargs_name is None:
            return False
        key = re.escape(str(error.args[0]))
        lookup = rf"\b{kwargs_name}\[['\"]{key}['\"]\]"
        return re.search(lookup, frame.line or "") is not None

    def _log_metric(self, name: str, value: float) -> None:
        self._metrics[str(name)].append(float(value))

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._extras[str(column)].extend(values)


def _is_sequence(value: Any) -> bool:
    """Accepts arrays and tensors as well as lists."""
    return isinstance(value, Sized) and not isinstance(value, str | Mapping)


def _reward_and_parts(value: Any) -> tuple[float | None, dict[str, float | None]]:
    """Splits the result for one completion into its reward and its named parts."""
    if not isinstance(value, Mapping):
        return _finite_or_none(value, "a reward"), {}
    if "reward" not in value:
        raise ValueError(f"a dict of named parts needs the key 'reward', and has only {list(value)}")
    parts = {str(name): _finite_or_none(part, f"the part {name!r}") for name, part in value.items()}
    reward = parts.pop("reward")
    return reward, parts


def _finite_or_none(value: Any, description: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, str | list | dict) or math.isinf(value):
        raise ValueError(f"{description} should be a finite number or None, not {value!r:.80}")
    if math.isnan(value):  # An array cannot hold None, so NaN stands for it.
        return None
    return float(value)


def _import(spec: str) -> Callable[..., Any]:
    """Imports a built-in reward by its name, or the user's by `file.py:function` or `module:function`."""
    location = BUILT_IN.get(spec, spec)
    source, _, name = location.rpartition(":")
    if not source or not name:
        raise UserError(f"env.reward is {spec!r}. Write {', '.join(BUILT_IN)}, file.py:function or module:function")
    if spec in BUILT_IN and spec in EXTRAS:
        require(spec)
    return find_callable("env.reward", location)


def _instantiate(reward_class: type, spec: RewardFunction) -> Any:
    try:
        return reward_class(**spec.options)
    except ValidationError as error:
        first = error.errors()[0]
        option = ".".join(str(key) for key in first["loc"])
        problem = "there is no such option" if first["type"] == "extra_forbidden" else first["msg"]
        raise UserError(f"env.reward: {spec.function}, option {option}: {problem}") from None
    except Exception as error:  # noqa: BLE001 - The user's class may raise anything.
        raise UserError(f"env.reward: making {spec.function} failed: {type(error).__name__}: {error}") from None
