import pytest

from rlray.data.chunks import split_by_size


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([], []), ([4, 6, 1], [[4, 6], [1]]), ([9, 9], [[9], [9]]), ([1, 50, 1, 0], [[1], [50], [1, 0]])],
)
def test_only_a_chunk_of_one_item_exceeds_the_limit(sizes, expected):
    assert list(split_by_size(iter(sizes), lambda size: size, 10)) == expected
