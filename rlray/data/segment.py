"""Segments: token sequences with a loss mask. Those that start alike can keep their common tokens once."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

# The weight version of a token that the model did not sample.
UNSAMPLED = -1
# The arrays of a Segment, and their types: 13 bytes a token.
TOKEN_COLUMNS = {"token_ids": np.int32, "logprobs": np.float32, "versions": np.int32, "loss_mask": np.bool_}
# What the other arrays hold for a token that the model did not sample.
_OF_CONTEXT = {"logprobs": 0.0, "versions": UNSAMPLED, "loss_mask": False}


class _Column:
    """One array of a Segment, for all its tokens. If the segment has a parent, each read makes a read-only array."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, segment: "Segment", owner: type) -> NDArray[Any]:
        own = segment.own[self._name]
        if segment.parent is None:
            return own
        if self._name == "token_ids":
            shared = segment.parent.first_ids(segment.shared)
        else:
            shared = np.full(segment.shared, _OF_CONTEXT[self._name], own.dtype)
        column = np.concatenate([shared, own])
        column.flags.writeable = False
        return column

    def __set__(self, segment: "Segment", values: ArrayLike) -> None:
        segment.own = segment.columns() | {self._name: np.asarray(values, TOKEN_COLUMNS[self._name])}
        segment.parent = None
        segment.shared = 0


class Segment:
    """One token sequence, as arrays of equal length. Position i of each describes token i.

    A segment may take its first `shared` tokens from a `parent`, as context. It then holds arrays only for the rest.
    """

    token_ids = _Column()
    loss_mask = _Column()
    """True where the model sampled the token. Only those tokens are trained."""
    logprobs = _Column()
    """The sampler's log-prob of each sampled token, and 0 elsewhere."""
    versions = _Column()
    """The weight version that sampled each token, and UNSAMPLED elsewhere."""

    def __init__(
        self, token_ids: ArrayLike = (), loss_mask: ArrayLike = (), logprobs: ArrayLike = (), versions: ArrayLike = ()
    ) -> None:
        self.parent: Segment | None = None
        self.shared = 0
        given = {"token_ids": token_ids, "loss_mask": loss_mask, "logprobs": logprobs, "versions": versions}
        self.own: dict[str, NDArray[Any]] = {name: np.asarray(given[name], TOKEN_COLUMNS[name]) for name in given}
        """The arrays from position `shared` on. They have every sampled token."""
        self.teacher_logprobs: NDArray[np.float32] | None = None
        """In a run with a teacher, its log-probs of the sampled tokens alone."""

    @classmethod
    def after(cls, parent: "Segment", shared: int, **own: ArrayLike) -> Self:
        """A segment that has the first `shared` tokens of `parent` as context, and then its `own` arrays."""
        segment = cls(**own)
        if shared:
            segment.parent = parent
            segment.shared = shared
        return segment

    def sharing_with(self, parent: "Segment") -> "Segment":
        """An equal segment, which takes as much of its context from `parent` as it can."""
        columns = self.columns()
        shared = common_prefix(parent.token_ids, self.first_ids(self.context_length))
        segment = Segment.after(parent, shared, **{name: column[shared:].copy() for name, column in columns.items()})
        segment.teacher_logprobs = self.teacher_logprobs
        return segment

    @property
    def length(self) -> int:
        return self.shared + len(self.own["token_ids"])

    @property
    def sampled_tokens(self) -> int:
        return int(self.own["loss_mask"].sum())

    @property
    def context_length(self) -> int:
        """The number of tokens before the first sampled one."""
        is_sampled = np.any([self.own[name] != value for name, value in _OF_CONTEXT.items()], axis=0)
        if not is_sampled.any():
            return self.length
        return self.shared + int(is_sampled.argmax())

    def columns(self) -> dict[str, NDArray[Any]]:
        """The four arrays by name, for all tokens."""
        return {name: getattr(self, name) for name in TOKEN_COLUMNS}

    def first_ids(self, count: int) -> NDArray[np.int32]:
        """The ids of the first `count` tokens."""
        pieces = []
        segment: Segment | None = self
        while segment is not None:
            if count >= segment.shared:
                pieces.append(segment.own["token_ids"][: count - segment.shared])
                count = segment.shared
            segment = segment.parent
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces[::-1])

    def add_context(self, token_ids: ArrayLike) -> None:
        """Appends tokens that the model reads but did not sample."""
        count = np.size(token_ids)
        self._extend(Segment(token_ids, **{name: np.full(count, value) for name, value in _OF_CONTEXT.items()}))

    def add_sampled(self, token_ids: ArrayLike, logprobs: ArrayLike, versions: ArrayLike) -> None:
        """Appends a reply of the model."""
        self._extend(Segment(token_ids, np.ones(np.size(token_ids)), logprobs, versions))

    def _extend(self, more: "Segment") -> None:
        self.own = {name: np.concatenate([column, more.own[name]]) for name, column in self.own.items()}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Segment):
            return NotImplemented
        return all(map(np.array_equal, self.columns().values(), other.columns().values()))

    def __repr__(self) -> str:
        return f"Segment({self.token_ids}, {self.loss_mask}, {self.logprobs}, {self.versions})"


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """The number of tokens at the start of two sequences that are equal."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length
