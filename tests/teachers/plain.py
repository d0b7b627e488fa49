"""Recorded episodes, scored by plain Transformers."""

import pytest
import torch

from tests.tiny import load_plain


def sampled_logprobs(model, row, temperature=1.0):
    """The log-probs of an episode's sampled tokens, segment after segment."""
    parts = []
    for segment in row["segments"]:
        token_ids = torch.tensor(segment["token_ids"])
        logprobs = (model(token_ids[None, :-1]).logits[0] / temperature).log_softmax(-1)
        parts.append(logprobs.gather(1, token_ids[1:, None])[torch.tensor(segment["loss_mask"][1:]), 0])
    return torch.cat(parts)


@torch.no_grad()
def assert_taught_by(folder, rows):
    teacher = load_plain(folder)
    assert rows
    for row in rows:
        assert row["teacher_logprobs"] == pytest.approx(sampled_logprobs(teacher, row).tolist(), abs=1e-4)
