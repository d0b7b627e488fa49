"""Counts this process's progress in long work, so that the supervisor can tell slow work from stuck work.

Note only parts of work that will end: a block of a file, or a pass of the learner. A poll or a retry would keep a
deadline away for ever.
"""

import itertools

_counter = itertools.count(1)  # Unlike `+=`, its `next` is atomic.
_latest = 0


def note_progress() -> None:
    global _latest
    _latest = next(_counter)


def progress_count() -> int:
    """Returns a number that changes whenever progress is noted."""
    return _latest
