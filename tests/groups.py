"""Made-up groups, shaped as real ones are."""

import random
import statistics

import torch

from rlray.algorithms.advantages import make_estimator
from rlray.data.history import History, assistant, user
from rlray.data.trajectory import Group, Segment, Trajectory, Turn
from tests.tiny import VOCAB, plain_logprobs


def make_group(id, rewards, model=None, turns=3, prompt=30, version=0):
    """Episodes share a prompt, and some their first reply. Every third starts a new segment at its last turn.

    With a model, the log-probs are near its own at temperature 0.7, so that some ratios are clipped and some not.
    """
    generator = random.Random(id)

    def tokens(low, high):
        return generator.choices(range(3, VOCAB), k=generator.randint(low, high))

    context = [1, 7, 8, 9, *tokens(prompt, prompt)]
    common = tokens(1, 8)
    trajectories = []
    for index, reward in enumerate(rewards):
        segments = [Segment()]
        spans = []
        segments[0].add_context(context)
        turn_count = 1 + index % turns
        for turn in range(turn_count):
            if turn and turn == turn_count - 1 and index % 3 == 2:
                segments.append(Segment())
                segments[-1].add_context(context)
            segment = segments[-1]
            if turn:
                segment.add_context(tokens(2, 9))
            reply = common if not turn and index < 2 else tokens(1, 12)
            start = len(segment.token_ids)
            exact = [-1.0] * len(reply)
            if model:
                exact = plain_logprobs(model, segment.token_ids.tolist() + reply, 0.7)[start:]
            logprobs = [value + generator.randint(-3, 3) / 8 for value in exact]
            segment.add_sampled(reply, logprobs, [version] * len(reply))
            spans.append(Turn(len(segments) - 1, start, len(segment.token_ids), "stop", [0.5]))
        trajectories.append(Trajectory(index, History([user("ü?"), assistant("!")]), segments, spans, "done", reward))
    return Group(f"task-{id}", id, trajectories, "generator-0", 1.0, 2.0, {"timeout": 1}, {"calls": 1.0})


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


def padded_gradient(model, groups):
    """GRPO's loss and gradient at temperature 0.7, from a plain implementation that shares no code with rlray."""
    rows = []
    for group in groups:
        mean = statistics.mean(group.rewards)
        std = statistics.stdev(group.rewards)
        for episode in (episode for episode in group.trajectories if episode.reward is not None):
            rows += [(segment, (episode.reward - mean) / (std + 1e-6)) for segment in episode.segments]

    def pad(values):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(value) for value in values], batch_first=True)

    ids = pad([s.token_ids for s, _ in rows]).long()
    present = pad([[1] * len(s.token_ids) for s, _ in rows])
    mask = pad([s.loss_mask for s, _ in rows])[:, 1:]
    old = pad([s.logprobs for s, _ in rows])[:, 1:]
    advantages = torch.tensor([float(advantage) for _, advantage in rows])[:, None]
    logits = model(input_ids=ids, attention_mask=present).logits[:, :-1] / 0.7
    ratio = (logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] - old).exp()
    loss = -(torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) * mask).sum() / mask.sum()
    loss.backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return loss.item(), torch.cat(gradients)


def streamed_gradient(learner, config, parts):
    """The metrics and the gradient of a step whose groups arrive in these parts."""
    for part in parts[:-1]:
        learner.accumulate(part, advantages_of(learner.with_kl_in_rewards(part), config), 1)
    metrics = learner.backward(parts[-1], advantages_of(learner.with_kl_in_rewards(parts[-1]), config))
    return metrics, flat_gradient(learner)
