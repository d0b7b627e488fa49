"""The progress bar on a terminal, and the plain lines anywhere else."""

import io
import logging
import re

import pytest

from rlray.monitor.progress import Progress

STEP = {"completion_tokens": 12.4, "staleness_mean": 0.5, "logprob_gap": 0.2}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(stream):
    """What the stream gets for two steps, an evaluation and a warning."""
    with Progress(10, stream) as progress:
        progress.show({"kind": "train", "step": 1, "reward": 0.25, "entropy": None} | STEP)
        progress.show({"kind": "train", "step": 2, "reward": 0.5, "entropy": 1.234} | STEP)
        progress.show({"kind": "eval", "step": 2, "reward": 0.75, "tasks": 4, "failed": 1})
        logging.getLogger("rlray.part").warning("[bold]%s[/oops]", "\x1b]0;title\x07")
    return stream.getvalue()


def test_without_a_terminal_there_are_plain_lines():
    assert shown(io.StringIO()).splitlines()[:3] == [
        "step 1/10  reward 0.250  length 12  entropy -  staleness 0.5  time left -",
        "step 2/10  reward 0.500  length 12  entropy 1.23  staleness 0.5  time left 0:00:00",
        "eval of step 2: reward 0.750 on 4 tasks, 1 failed",
    ]


def test_a_closed_pipe_does_not_end_the_run():
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    assert shown(Closed()) == ""


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown(Terminal()))
    assert re.search(r"step +2/10 .*reward 0.500  length 12  entropy 1.23  staleness 0.5  time left", text)


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_markup_and_escape_codes_stay_text(stream):
    assert r"Warning: [bold]\x1b]0;title\x07[/oops]" in shown(stream())
