from hypothesis import given, settings
from hypothesis import strategies as st

from rlray.data.trajectory import Segment
from rlray.learner.packing import Sample, pack

tokens = st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=9).filter(
    lambda pairs: any(trained for _, trained in pairs)
)


def sample(index, pairs):
    ids, mask = map(list, zip((0, False), *pairs, strict=True))
    return Sample(Segment(ids, mask, [0.0] * len(ids), [0] * len(ids)), index)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(tokens, min_size=1, max_size=8), st.integers(0, 40))
def test_each_trained_token_sees_exactly_its_own_context_and_no_prefix_is_repeated(rows, budget):
    samples = [sample(index, pairs) for index, pairs in enumerate(rows)]
    found = []
    for tree in pack(samples, budget):
        ids = tree.token_ids.tolist()
        ends = tree.ends.tolist()
        contexts = [tuple(ids[j] for j in range(i + 1) if i < ends[j]) for i in range(len(ids))]
        assert len(set(contexts)) == len(contexts)
        assert tree.positions.tolist() == [len(context) - 1 for context in contexts]
        assert len(ids) <= budget or set(ends) == {len(ids)}  # Only a single chain may be longer.
        assert all(end - 1 in tree.trained["nodes"] for end in ends)  # No branch runs on past its last use.
        columns = (tree.trained[key].tolist() for key in ("advantages", "nodes", "token_ids"))
        found += [(int(index), contexts[node], token) for index, node, token in zip(*columns, strict=True)]
    assert sorted(found) == sorted(
        (index, tuple(s.segment.token_ids[:i]), s.segment.token_ids[i])
        for index, s in enumerate(samples)
        for i, trained in enumerate(s.segment.loss_mask)
        if trained
    )
