"""A user's advantages and objectives, good and bad."""


def above_half(group):
    return [[float((episode.reward or 0) > 0.5)] * len(episode.turns) for episode in group.trajectories]


def reinforce(tokens):
    return -tokens["advantages"] * tokens["logprobs"]


def one_number(argument):
    return 1.0


def not_finite(group):
    return [float("nan")] * len(group.trajectories)


def raises(argument):
    return 1 / 0
