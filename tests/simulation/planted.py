"""Bugs to plant, which show that the simulation can fail. Each is a context manager."""

from unittest.mock import patch

from rlray.buffer.buffer import Buffer
from rlray.buffer.ledger import Ledger
from rlray.cluster.member import Member
from rlray.store.metrics_file import MetricsFile


def _release_without_offering_again(ledger, group_id, step):
    ledger._steps[step].leased.remove(group_id)


def _number_of_any_restart(buffer, version):
    return None if version is None else version.number


BUGS = {
    "a lost lease is not offered again": lambda: patch.multiple(Ledger, release=_release_without_offering_again),
    "weights from before a rollback count as current": lambda: patch.multiple(Buffer, _number=_number_of_any_restart),
    "a rollback leaves later rows of metrics": lambda: patch.multiple(
        MetricsFile, roll_back=lambda file, *_: file.rows()
    ),
    "a frozen actor is not noticed": lambda: patch.multiple(Member, check_deadlines=lambda member, now: None),
}
