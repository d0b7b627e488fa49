import math

from rlray.weights.update import Probe

PROBE = Probe(list(range(16)), [-10.0] * 15, 1e-3)


def test_one_ill_conditioned_token_passes_and_a_small_shift_of_all_does_not():
    assert PROBE.gap([-10.03] + [-10.00001] * 14) < PROBE.tolerance < PROBE.gap([-10.002] * 15)


def test_a_single_nan_fails():
    assert PROBE.gap([-10.0] * 14 + [math.nan]) > PROBE.tolerance
