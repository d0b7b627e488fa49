"""One GRPO step, and the state that the next one needs."""

import dataclasses
import json
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from rlray.config import Config
from rlray.data.trajectory import Group
from rlray.errors import RunError
from rlray.learner.loss import token_losses
from rlray.learner.model import PolicyModel
from rlray.learner.packing import Sample
from rlray.models.spec import ModelSpec

logger = logging.getLogger(__name__)
MAX_SKIPS_IN_A_ROW = 3

Advantages = Sequence[float | None]


class Learner:
    def __init__(self, config: Config, spec: ModelSpec, checkpoint: Path | None = None) -> None:
        self._config, self._original = config, spec
        self.model = PolicyModel(spec if checkpoint is None else dataclasses.replace(spec, folder=checkpoint / "model"))
        self._parameters = dict(self.model.module.named_parameters())
        self._optimizer = torch.optim.AdamW(
            self._parameters.values(), lr=config.train.lr, weight_decay=config.train.weight_decay, fused=True
        )
        self.updates = self._skipped_in_a_row = 0
        torch.manual_seed(config.seed)
        if checkpoint is not None:
            self._load_state(checkpoint)

    def step(self, groups: Sequence[Group], advantages: Sequence[Advantages]) -> dict[str, float | None]:
        figures = self.backward(groups, advantages)
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        if not gradients:
            return figures | {"grad_norm": None, "skipped_updates": 0}
        norm = torch.nn.utils.get_total_norm(gradients)
        finite = math.isfinite(norm)
        if finite:
            if (limit := self._config.train.max_grad_norm) is not None:
                torch.nn.utils.clip_grads_with_norm_(self._parameters.values(), limit, norm)
            self._optimizer.step()
            self.updates += 1
        self._optimizer.zero_grad()
        self._skipped_in_a_row = 0 if finite else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(f"The gradient was NaN or infinite {MAX_SKIPS_IN_A_ROW} times in a row. Lower train.lr.")
        if not finite:
            logger.warning("The gradient was NaN or infinite, so this update was skipped.")
        return figures | {"grad_norm": norm.item(), "skipped_updates": int(not finite)}

    def backward(self, groups: Sequence[Group], advantages: Sequence[Advantages]) -> dict[str, float | None]:
        """Leaves the gradient of the mean loss over the step's sampled tokens in the parameters."""
        samples, denominator = [], 0
        for group, values in zip(groups, advantages, strict=True):
            scored = [
                (play, value) for play, value in zip(group.trajectories, values, strict=True) if value is not None
            ]
            denominator += sum(play.sampled_tokens for play, _ in scored)
            if any(values):  # A flat group counts in the denominator, and adds nothing else.
                samples += [Sample(segment, value) for play, value in scored for segment in play.segments]

        sums: defaultdict[str, float] = defaultdict(float)
        trained = computed = 0
        for tree in self.model.pack(samples, self._config.learner.micro_batch_tokens):
            logprobs = self.model.logprobs(tree, self._config.sampling.temperature)
            losses, figures = token_losses(logprobs, tree.trained, self._config.loss)
            (losses.sum() / denominator).backward()
            for name, values_per_token in (figures | {"loss": losses.detach()}).items():
                sums[name] += values_per_token.sum().item()
            trained, computed = trained + len(losses), computed + len(tree.token_ids)
        return {
            "loss": sums["loss"] / denominator,
            "logprob_gap": sums["logprob_gap"] / trained if trained else None,
            "clip_share": sums["clip_share"] / trained if trained else None,
            "sampled_tokens": denominator,
            "trained_tokens": trained,
            "computed_tokens": computed,
        }

    def save_model(self, folder: Path) -> None:
        """Writes a Hugging Face folder."""
        module = self.model.module
        # Transformers loads generation settings that it refuses to save, so they are written apart.
        settings, module.generation_config = module.generation_config, GenerationConfig()
        try:
            module.save_pretrained(folder)
        finally:
            module.generation_config = settings
        settings.to_json_file(folder / "generation_config.json")
        self._original.tokenizer.save_pretrained(folder)

    def save(self, folder: Path) -> None:
        self.save_model(folder / "model")
        tensors = {
            f"{name}:{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state.get(parameter, {}).items()
        }
        save_file(tensors, folder / "optimizer.safetensors")
        random_states = {"cpu": torch.get_rng_state()}
        if self.model.spec.device == "cuda":
            random_states["cuda"] = torch.cuda.get_rng_state()
        save_file(random_states, folder / "random.safetensors")
        counts = {"updates": self.updates, "skipped_in_a_row": self._skipped_in_a_row}
        (folder / "learner.json").write_text(json.dumps(counts))

    def _load_state(self, folder: Path) -> None:
        # Only the moments are restored. The rate and the decay are the config's, which a branch may change.
        indices = {name: index for index, name in enumerate(self._parameters)}
        state: defaultdict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in load_file(folder / "optimizer.safetensors").items():
            name, _, moment = key.rpartition(":")
            state[indices[name]][moment] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": dict(state)})
        random_states = load_file(folder / "random.safetensors")
        torch.set_rng_state(random_states["cpu"])
        if self.model.spec.device == "cuda" and "cuda" in random_states:
            torch.cuda.set_rng_state(random_states["cuda"])
        counts = json.loads((folder / "learner.json").read_text())
        self.updates, self._skipped_in_a_row = counts["updates"], counts["skipped_in_a_row"]
