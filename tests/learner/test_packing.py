import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlray.data.trajectory import Segment
from rlray.learner.packing import Sample, fully_trained, pack

tokens = st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=9).filter(
    lambda pairs: any(trained for _, trained in pairs)
)


def sample(index, pairs):
    ids, mask = map(list, zip((0, False), *pairs, strict=True))
    return Sample(Segment(ids, mask, [0.0] * len(ids), [0] * len(ids)), index)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(tokens, min_size=1, max_size=8), st.integers(0, 40), st.sampled_from([0, 0.4]))
def test_each_trained_token_sees_exactly_its_own_context_and_no_prefix_is_repeated(rows, budget, headroom):
    samples = [sample(index, pairs) for index, pairs in enumerate(rows)]
    found = []
    for tree in pack(samples, budget, headroom):
        ids = tree.token_ids.tolist()
        ends = tree.ends.tolist()
        contexts = [tuple(ids[j] for j in range(i + 1) if i < ends[j]) for i in range(len(ids))]
        assert len(set(contexts)) == len(contexts)
        assert tree.positions.tolist() == [len(context) - 1 for context in contexts]
        assert len(ids) <= max(budget, (1 + headroom) * max(len(sample.inputs) for sample in samples))
        assert all(end - 1 in tree.trained["nodes"] for end in ends)  # No branch runs on past its last use.
        columns = (tree.trained[key].tolist() for key in ("advantages", "nodes", "token_ids"))
        found += [(int(index), contexts[node], token) for index, node, token in zip(*columns, strict=True)]
    assert sorted(found) == sorted(
        (index, tuple(s.segment.token_ids[:i]), s.segment.token_ids[i])
        for index, s in enumerate(samples)
        for i, trained in enumerate(s.segment.loss_mask)
        if trained
    )


def tree_sizes(prompts, reply_tokens, replies=16):
    """Those of the default settings, for one group on each prompt."""
    samples = []
    for prompt in prompts:
        samples += [fully_trained(prompt + [first] * reply_tokens, len(prompt)) for first in range(replies)]
    return [len(tree.token_ids) for tree in pack(samples, 2048, headroom=0.4)]


@pytest.mark.parametrize("prompt_tokens", [1000, 1900, 2030, 2040, 4000, 30_000])
def test_a_prompt_is_computed_once_whether_it_is_shorter_or_longer_than_the_budget(prompt_tokens):
    assert tree_sizes([[99] * prompt_tokens], 16) == [prompt_tokens + 16 * 15]


def test_only_a_mostly_shared_sample_takes_a_tree_beyond_the_budget():
    assert tree_sizes([[98] * 4000, [99] * 1000], 16) == [4240, 1240]
    assert tree_sizes([[99] * 10], 1501, replies=3) == [1510] * 3
    assert tree_sizes([[99] * 4000], 1001, replies=6) == [7000] * 2
