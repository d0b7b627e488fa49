"""Finds out which keyword arguments a reward function takes, also under decorators."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any


@dataclass(frozen=True)
class Signature:
    names: frozenset[str]
    required: tuple[str, ...]
    kwargs_name: str | None
    """The name of its `**kwargs`, if it takes any argument."""

    def accepts(self, name: str) -> bool:
        return self.kwargs_name is not None or name in self.names


def signature_of(function: Callable[..., Any]) -> Signature:
    """A wrapper with `**kwargs` may read some of those itself, and pass them all to a function that takes only a few.

    So it gets those that it names, as parameters or in its code, and those that the function inside takes.
    """
    own = _own_signature(function)
    wrapper = _code_behind(function)
    if own.kwargs_name is None or not hasattr(wrapper, "__wrapped__"):
        return own
    inner = signature_of(wrapper.__wrapped__)
    read = _strings_in(wrapper)
    only_passes_on = not own.names and "completions" not in read
    required = own.required
    if only_passes_on:
        required = _own_signature(function, follow_wrapped=True).required
    return Signature(own.names | inner.names | read, required, inner.kwargs_name)


def _code_behind(function: Any) -> Any:
    """Returns the function of a partial, and the `__call__` of an instance."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) or hasattr(function, "__wrapped__") else function.__call__


def _own_signature(function: Callable[..., Any], follow_wrapped: bool = False) -> Signature:
    names = []
    required = []
    kwargs_name = None
    for parameter in inspect.signature(function, follow_wrapped=follow_wrapped).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            kwargs_name = parameter.name
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            names.append(parameter.name)
            if parameter.default is parameter.empty:
                required.append(parameter.name)
    return Signature(frozenset(names), tuple(required), kwargs_name)


def _strings_in(wrapper: Any) -> frozenset[str]:
    """The strings in a function's code and closure, such as the "answer" of `kwargs.get("answer")`."""
    function = getattr(wrapper, "__func__", wrapper)
    if not inspect.isfunction(function):
        return frozenset()
    values = [function.__code__, *inspect.getclosurevars(function).nonlocals.values()]
    strings = set()
    while values:
        value = values.pop()
        if isinstance(value, str):
            strings.add(value)
        elif isinstance(value, CodeType):
            values.extend(value.co_consts)
        elif isinstance(value, tuple | frozenset):
            values.extend(value)
    return frozenset(strings)
