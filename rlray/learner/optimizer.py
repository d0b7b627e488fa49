"""The optimizer and its learning rate, with Adam's moments on the device or in host memory."""

import itertools
import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rlray.config import TrainConfig
from rlray.learner.sharding import local

MOMENTS = ("exp_avg", "exp_avg_sq")
# Offloaded moments pass through the device in pieces of this many weights. It is a multiple of any vector's width, so
# that a CPU's kernel rounds each weight as it does in the entire tensor.
PIECE_WEIGHTS = 2**25
# Pieces take turns on this many streams, so that one comes in while another goes out.
STREAMS = 2


def make_optimizer(parameters: Iterable[Tensor], train: TrainConfig, offload: bool = False) -> torch.optim.Optimizer:
    if train.optimizer == "sgd":  # It has no state to offload.
        return torch.optim.SGD(parameters, lr=train.lr, weight_decay=train.weight_decay)
    adamw_class = OffloadedAdamW if offload else AdamW
    return adamw_class(parameters, train)


def learning_rate(train: TrainConfig, step: int) -> float:
    """The rate depends on the step alone, so a checkpoint needs no state for it. It is never 0."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    progress = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    factors = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return train.lr * factors[train.schedule]


class AdamW(torch.optim.AdamW):
    """PyTorch's fused AdamW, with the moments beside the weights."""

    def __init__(self, parameters: Iterable[Tensor], train: TrainConfig) -> None:
        super().__init__(parameters, lr=train.lr, betas=train.betas, weight_decay=train.weight_decay, fused=True)

    def own_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """Returns a parameter's "step", and this rank's rows of its moments. If it has none yet, they start at zero."""
        if not self.state[parameter]:
            self.state[parameter] = self._new_state(parameter)
        return {name: local(tensor) for name, tensor in self.state[parameter].items()}

    def _new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        moments = {name: torch.zeros_like(parameter) for name in MOMENTS}
        return {"step": torch.zeros((), device=parameter.device)} | moments


class OffloadedAdamW(AdamW):
    """AdamW with the moments in host memory.

    An update brings them to the device one piece after another and runs the same kernel there, so it gives the same
    bits. The host's cores would need the weights and the gradient too, and are far slower than the bus.
    """

    def __init__(self, parameters: Iterable[Tensor], train: TrainConfig) -> None:
        super().__init__(parameters, train)
        self._parameters: list[Tensor] = self.param_groups[0]["params"]
        self._device = self._parameters[0].device
        self._backend = torch.get_device_module(self._device)
        self._streams = [self._backend.Stream() for _ in range(STREAMS)]

        sizes = [local(parameter).numel() for parameter in self._parameters]
        self._piece_weights = min(PIECE_WEIGHTS, max(1, *sizes))
        # All of it is taken now, so that a node with too little memory fails at the start.
        memory = torch.zeros(len(MOMENTS), sum(sizes))
        if self._device.type == "cuda":
            _pin(memory, owner=self)
        self._memory_of = dict(zip(self._parameters, memory.split(sizes, dim=1), strict=True))
        for parameter in self._parameters:
            if not parameter.is_contiguous():  # A piece has to be the same weights in all tensors.
                parameter.data = parameter.data.contiguous()

    def _new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        moments = self._memory_of[parameter].zero_().view(len(MOMENTS), *local(parameter).shape)
        return {"step": torch.zeros(())} | dict(zip(MOMENTS, moments, strict=True))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Updates the parameters that have a gradient. When it returns, the moments are back in host memory."""
        buffers = torch.empty(STREAMS, len(MOMENTS), self._piece_weights, device=self._device)
        for stream in self._streams:
            stream.wait_stream(self._backend.current_stream())  # That one is still scaling the gradient.
        turns = itertools.cycle(zip(self._streams, buffers, strict=True))

        for parameter in self._parameters:
            if parameter.grad is None:
                continue
            state = self.own_state(parameter)
            weights = local(parameter).view(-1)
            gradient = local(parameter.grad)
            for start in range(0, len(weights), self._piece_weights):
                piece = slice(start, start + self._piece_weights)
                moments = [state[name].view(-1)[piece] for name in MOMENTS]
                stream, buffer = next(turns)
                with self._backend.stream(stream):
                    self._update(weights[piece], gradient.reshape(-1)[piece], moments, state["step"].item(), buffer)
            state["step"] += 1
        self._backend.synchronize()

    def _update(
        self, weights: Tensor, gradient: Tensor, moments: list[Tensor], steps_before: float, buffer: Tensor
    ) -> None:
        """Queues one piece's update. `moments` are in host memory, and `buffer` has a row for each on the device."""
        on_device = buffer[:, : len(weights)].unbind()
        for copy, moment in zip(on_device, moments, strict=True):
            copy.copy_(moment, non_blocking=True)
        settings = self.param_groups[0]
        adamw(
            [weights],
            [gradient],
            exp_avgs=[on_device[0]],
            exp_avg_sqs=[on_device[1]],
            max_exp_avg_sqs=[],
            state_steps=[torch.full((), steps_before, device=self._device)],
            fused=True,
            amsgrad=False,
            beta1=settings["betas"][0],
            beta2=settings["betas"][1],
            lr=settings["lr"],
            weight_decay=settings["weight_decay"],
            eps=settings["eps"],
            maximize=False,
        )
        for copy, moment in zip(on_device, moments, strict=True):
            moment.copy_(copy, non_blocking=True)


def _pin(memory: Tensor, owner: object) -> None:
    """Page-locks host memory while `owner` lives, so that a GPU copies it at the bus's speed and asynchronously.

    `pin_memory=True` would round the size up to a power of two.
    """
    if not memory.nbytes:
        return
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
