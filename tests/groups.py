"""Made-up groups, shaped as real ones are."""

import random

import torch

from rlray.algorithms.advantages import make_estimator
from rlray.data.history import History, assistant, user
from rlray.data.trajectory import Group, Segment, Trajectory, Turn
from tests.tiny import VOCAB, plain_logprobs


def make_group(id, rewards, model=None, turns=3, prompt=30, version=0):
    """Plays share a prompt, and some their first reply. Every third starts a new segment at its last turn.

    With a model, the log-probs are near its own at temperature 0.7, so that some ratios are clipped and some not.
    """
    draw = random.Random(id)

    def tokens(low, high):
        return draw.choices(range(3, VOCAB), k=draw.randint(low, high))

    context, common = [1, 7, 8, 9, *tokens(prompt, prompt)], tokens(1, 8)
    plays = []
    for index, reward in enumerate(rewards):
        segments, spans = [Segment()], []
        segments[0].add_context(context)
        for turn in range(count := 1 + index % turns):
            if turn and turn == count - 1 and index % 3 == 2:
                segments.append(Segment())
                segments[-1].add_context(context)
            segment = segments[-1]
            segment.add_context(tokens(2, 9) if turn else [])
            reply, start = common if not turn and index < 2 else tokens(1, 12), len(segment.token_ids)
            own = (
                plain_logprobs(model, segment.token_ids.tolist() + reply, 0.7)[start:] if model else [-1.0] * len(reply)
            )
            segment.add_sampled(reply, [value + draw.randint(-3, 3) / 8 for value in own], [version] * len(reply))
            spans.append(Turn(len(segments) - 1, start, len(segment.token_ids), "stop", [0.5]))
        plays.append(Trajectory(index, History([user("ü?"), assistant("!")]), segments, spans, "done", reward))
    return Group(f"task-{id}", id, plays, "generator-0", 1.0, 2.0, {"timeout": 1}, {"calls": 1.0})


def chain(token_ids, logprobs, finish="stop"):
    segment = Segment()
    segment.add_context([1, 7])
    segment.add_sampled(token_ids, logprobs, [0] * len(token_ids))
    return Trajectory(0, History(), [segment], [Turn(0, 2, 2 + len(token_ids), finish)], "done", 0.0)


def advantages_of(groups, config):
    return list(map(make_estimator(config.loss), groups))


def flat_gradient(learner):
    """Takes the gradient out of the learner, as one vector."""
    return torch.cat([gradient.flatten().cpu() for gradient in learner.take_gradients().values()])
