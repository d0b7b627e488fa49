"""The optimizer and its rate."""

import math
from collections.abc import Iterable

import torch

from rlray.config import TrainConfig


def make_optimizer(parameters: Iterable[torch.Tensor], train: TrainConfig) -> torch.optim.Optimizer:
    if train.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr=train.lr, weight_decay=train.weight_decay)
    return torch.optim.AdamW(parameters, lr=train.lr, betas=train.betas, weight_decay=train.weight_decay, fused=True)


def learning_rate(train: TrainConfig, step: int) -> float:
    """It depends on the step alone, so a checkpoint needs no state for it. Neither end of the run has a rate of 0."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    done = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    return train.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]
