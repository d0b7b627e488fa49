"""A reward function gets the arguments that it and its decorators need."""

import functools

import pytest

from rlray import UserError
from rlray.config import RewardFunction
from rlray.rewards.function import Call, Function

ARGUMENTS = {"prompts": ["q"], "completions": ["7"], "completion_ids": [[1]], "answer": ["7"], "level": [1]}


def exact(completions, answer):
    return [float(completion == truth) for completion, truth in zip(completions, answer, strict=True)]


def passes_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def zero_on_error(function):
    @functools.wraps(function)
    def wrapper(completions, **kwargs):
        try:
            return function(completions, **kwargs)
        except TypeError:
            return [0.0] * len(completions)

    return wrapper


def compares(function):
    @functools.wraps(function)
    def wrapper(completions, **kwargs):
        return exact(function(completions), kwargs.get("answer", [None]))

    return wrapper


def compares_with(column):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return exact(function(kwargs["completions"]), kwargs.get(column, [None]))

        return wrapper

    return decorate


def names_its_own(function):
    @functools.wraps(function)
    def wrapper(completions, answer=(None,)):
        return exact(function(completions), answer)

    return wrapper


def for_each(function):
    @functools.wraps(function)
    def wrapper(completions, **columns):
        return [
            function(text, **{name: values[i] for name, values in columns.items()})
            for i, text in enumerate(completions)
        ]

    return wrapper


def stripped(completions):
    return [completion.strip() for completion in completions]


class Method:
    @passes_on
    def __call__(self, completions, answer):
        return exact(completions, answer)


FUNCTIONS = {
    "passes on": passes_on(exact),
    "hides errors": zero_on_error(exact),
    "reads a column": compares(stripped),
    "reads a given column": compares_with("answer")(stripped),
    "names a column": names_its_own(stripped),
    "for each": for_each(lambda completion, answer: float(completion == answer)),
    "stacked": passes_on(zero_on_error(compares(stripped))),
    "partial": functools.partial(compares(stripped)),
    "method": Method,
}


def call(monkeypatch, target, arguments):
    monkeypatch.setattr("rlray.rewards.function.find_callable", lambda key, location: target)
    return Call(Function(RewardFunction(function="own.py:reward")), arguments, {}).start()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_right_answer_earns_1_under_any_decorator(monkeypatch, name):
    assert call(monkeypatch, FUNCTIONS[name], ARGUMENTS) == [1.0]


def test_a_missing_column_is_named_under_a_decorator(monkeypatch):
    with pytest.raises(UserError, match="needs the column 'answer'"):
        call(monkeypatch, passes_on(exact), {"completions": ["7"]})
