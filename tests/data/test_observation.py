import pytest

from rlray.data.observation import field_at

OBSERVATION = {"info": {"hints": ["low", "high"]}, "info.game": {"score": 0}}


@pytest.mark.parametrize(
    ("path", "expected"),
    [("info.hints.0", "low"), ("info.hints.-1", "high"), ("info.hints.2", None), ("info.game.score", 0), ("x", None)],
)
def test_a_path_leads_through_lists_and_through_names_with_dots(path, expected):
    assert field_at(OBSERVATION, path) == expected
