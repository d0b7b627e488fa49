"""The LoRA adapter that `model` names, from which a run starts.

A run that trains all weights merges it into the base as that is read. A run with LoRA goes on training it, so that
each adapter which the run sends or saves applies to the plain base, and holds this one.

rsLoRA, ranks and alphas for single layers, experts and `modules_to_save` are read. Under LoRA those saved modules stay
frozen, and are copied into each adapter that the run writes.
"""

import copy
import dataclasses
import logging
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from rlray.config import LoraConfig
from rlray.errors import UserError
from rlray.extras import require
from rlray.models import lora
from rlray.models.hub import ADAPTER_WEIGHTS
from rlray.models.wrappers import is_wrapper, text_name

logger = logging.getLogger(__name__)

_PREFIX = "base_model.model."
_A_SUFFIX = ".lora_A.weight"
_B_SUFFIX = ".lora_B.weight"
# PEFT's other initializations, such as PiSSA, also change the base.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE_IT = "Merge it into its base with PEFT's merge_and_unload, and name that folder."


@dataclass(frozen=True)
class Factors:
    """The change of one weight, `scale * b @ a`. A linear layer counts as one expert."""

    a: Tensor
    """[experts, rank, inputs]"""
    b: Tensor
    """[experts, outputs, rank]"""
    scale: float
    is_transposed: bool
    """Whether the weight is stored as [inputs, outputs]."""

    @property
    def rank(self) -> int:
        return self.a.shape[1]

    def added_to(self, weight: Tensor, rows: range | None) -> Tensor:
        """Returns the changed weight in fp32. `weight` holds those rows of it, or else all."""
        left, right = (self.a.mT, self.b.mT) if self.is_transposed else (self.b, self.a)
        own = slice(None) if rows is None else slice(rows.start, rows.stop)
        if weight.dim() == 3:
            return torch.baddbmm(weight.float(), left[own].float(), right[own].float(), alpha=self.scale)
        return torch.addmm(weight.float(), left[0, own].float(), right[0].float(), alpha=self.scale)


@dataclass(frozen=True, eq=False)
class StartingAdapter:
    """What an adapter changes, by the names of the model's weights. The default changes nothing."""

    folder: Path | None = None
    factors: Mapping[str, Factors] = field(default_factory=dict)
    replaced: Mapping[str, Tensor] = field(default_factory=dict)
    """The weights that the adapter holds in full, such as those of PEFT's `modules_to_save`."""
    is_continued: bool = False
    """Whether the factors go into the run's own adapter, and not into the base."""

    @classmethod
    def read(cls, folder: Path, skeleton: PreTrainedModel) -> Self:
        """Reads a PEFT folder for a model. Raises a UserError unless all that the adapter does can be applied."""
        tensors, layers = _as_peft_loads_it(folder, skeleton)
        weights = dict(skeleton.named_parameters(remove_duplicate=False))
        own_names = {text_name(name): name for name in weights}

        def weight_name(key: str) -> str:
            name = key.replace(".base_layer", "").replace(".modules_to_save", "")
            if text_name(name) not in own_names:
                raise UserError(f"model: the adapter {folder} has {key}, which cannot be applied. {_MERGE_IT}")
            return own_names[text_name(name)]

        factors = {}
        adapted_paths = [key.removesuffix(_B_SUFFIX) for key in tensors if key.endswith(_B_SUFFIX)]
        for path in adapted_paths:
            if path + _A_SUFFIX not in tensors:
                raise UserError(f"model: the adapter {folder} has only one factor of {path}")
            a = tensors.pop(path + _A_SUFFIX)
            b = tensors.pop(path + _B_SUFFIX)
            if not b.any():  # No gradient has reached it, as in a vision tower that saw no image.
                continue
            if path not in layers or b.dim() != 2:
                raise UserError(
                    f"model: the adapter {folder} changes {path}, which is no linear layer of its base's text model. "
                    f"Check its base. {_MERGE_IT}"
                )
            name = weight_name(f"{path}.{vars(layers[path]).get('parameter_name', 'weight')}")
            experts = len(weights[name]) if weights[name].dim() == 3 else 1
            a, b = lora.by_expert(a, b, experts)
            is_transposed = lora.is_transposed(skeleton.get_submodule(name.rpartition(".")[0]))
            factors[name] = Factors(a, b, layers[path].scaling["default"], is_transposed)
        replaced = {weight_name(key): tensor for key, tensor in tensors.items()}  # The factors have been taken out.
        adapter = cls(folder, factors, replaced)
        adapter._check_ties(weights)
        return adapter

    def _check_ties(self, weights: Mapping[str, Tensor]) -> None:
        """Refuses an adapter that makes two tied weights differ."""
        names_of = defaultdict(list)
        for name, weight in weights.items():
            names_of[id(weight)].append(name)
        for first, *others in names_of.values():
            for name in others:
                pair = [self.replaced[each] for each in (first, name) if each in self.replaced]
                stays_tied = not pair or (len(pair) == 2 and torch.equal(*pair))
                if not stays_tied or first in self.factors or name in self.factors:
                    raise UserError(
                        f"model: the adapter {self.folder} makes {first} and {name} differ, which its base ties. "
                        + _MERGE_IT
                    )

    def continued(self, skeleton: PreTrainedModel, config: LoraConfig) -> tuple[Self, LoraConfig]:
        """Returns this adapter as the start of a run's own, and LoRA settings whose rank is enough to hold it."""
        targets = lora.target_weights(skeleton, config)
        left_out = sorted(self.factors.keys() - targets.keys())
        if left_out:
            raise UserError(
                f"lora: the adapter {self.folder} changes {left_out[0]}, which this run's would not adapt. Leave "
                f"lora.targets and lora.experts unset, or train without LoRA. Or else: {_MERGE_IT}"
            )
        for path in self.replaced_modules:
            names = {name for name, _ in skeleton.get_submodule(path).named_parameters(path)}
            if names & targets.keys() or names - self.replaced.keys():
                raise UserError(
                    f"lora: the adapter {self.folder} replaces weights of {path}, which this run's cannot hold too. "
                    f"Train without LoRA. Or else: {_MERGE_IT}"
                )

        rank = max((factors.rank for factors in self.factors.values()), default=0)
        if rank > config.rank:
            logger.warning("The adapter in model has rank %d, so lora.rank is raised to that, at the same scale.", rank)
            config = config.model_copy(update={"rank": rank, "alpha": config.alpha * rank / config.rank})
        return dataclasses.replace(self, is_continued=True), config

    @property
    def replaced_modules(self) -> list[str]:
        return sorted({name.rpartition(".")[0] for name in self.replaced})

    def replaced_for_peft(self) -> dict[str, Tensor]:
        """Returns the replaced weights under their names in a PEFT folder."""
        return {_PREFIX + name: tensor.clone() for name, tensor in self.replaced.items()}

    def applied(self, name: str, weight: Tensor, rows: range | None = None) -> Tensor:
        """Returns one of the base's weights, or those rows of it, as the run uses it. A merged one is in fp32."""
        if name in self.replaced:
            weight = self.replaced[name] if rows is None else self.replaced[name][rows.start : rows.stop]
        if name in self.factors and not self.is_continued:
            return self.factors[name].added_to(weight, rows)
        return weight

    @torch.no_grad()
    def apply_to(self, model: PreTrainedModel) -> None:
        """Changes a base model in host memory. In bf16 a merge rounds at random, which keeps a small adapter."""
        rounding_rng = torch.Generator().manual_seed(0)
        for name, parameter in model.named_parameters():
            weight = self.applied(name, parameter.data)
            if name in self.factors and weight.dtype == torch.float32 and parameter.dtype == torch.bfloat16:
                weight = lora.stochastic_round_to_bf16(weight, rounding_rng)
            parameter.data = weight.to(parameter.dtype, copy=name in self.replaced)  # Training changes it in place.

    @torch.no_grad()
    def copy_into(self, new_factors: Mapping[str, Tensor], scale: float) -> None:
        """Fills the first ranks of a new adapter, whose `alpha / rank` is `scale`. The others change nothing yet."""
        for name, factors in self.factors.items():
            a_name, b_name = lora.factors_of(name)
            new_a, new_b = lora.by_expert(new_factors[a_name], new_factors[b_name], experts=len(factors.a))
            new_a[:, : factors.rank] = factors.a
            new_b[:, :, : factors.rank] = factors.b.float() * (factors.scale / scale)


def _as_peft_loads_it(folder: Path, skeleton: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the adapter's tensors and its layers, by their names in a model that PEFT has adapted.

    PEFT settles each layer's scale, checks the shapes, and converts the names and the experts of Transformers 4.
    """
    require("lora")
    import peft
    from peft.tuners.lora import LoraLayer

    config = peft.PeftConfig.from_pretrained(str(folder))
    not_plain = UserError(f"model: the adapter {folder} is no plain LoRA adapter. {_MERGE_IT}")
    if type(config) is not peft.LoraConfig:  # Other methods, such as AdaLoRA, derive their config from it.
        raise not_plain
    if config.init_lora_weights not in _PLAIN_INITIALIZATIONS or config.use_dora or config.layer_replication:
        raise not_plain
    config.init_lora_weights = False
    config.lora_dropout = 0.0
    stored = load_file(folder / ADAPTER_WEIGHTS)

    tensors: dict[str, Tensor] = {}
    with warnings.catch_warnings(action="ignore"):  # Torch warns of each copy to the meta device.
        with torch.device("meta"):
            model = peft.PeftModel(_model_that_was_adapted(skeleton, stored), config)
        model.register_load_state_dict_pre_hook(lambda module, state, *others: tensors.update(state))
        try:
            peft.set_peft_model_state_dict(model, stored)
        except RuntimeError as error:
            cause = " ".join(str(error).split("\n")[-1].split())
            raise UserError(f"model: the adapter {folder} does not fit its base: {cause:.300}") from None

    layers = {name: layer for name, layer in model.get_base_model().named_modules() if isinstance(layer, LoraLayer)}
    if any(layer.lora_variant for layer in layers.values()):
        raise not_plain
    return {name.removeprefix(_PREFIX).replace(".default", ""): tensor for name, tensor in tensors.items()}, layers


def _model_that_was_adapted(skeleton: PreTrainedModel, stored: Mapping[str, Tensor]) -> PreTrainedModel:
    """Returns a skeleton for PEFT to change. An adapter may have been made for a wrapper's text-only class."""
    if is_wrapper(skeleton.config) and all(text_name(name) == name for name in stored):
        return AutoModelForCausalLM.from_config(copy.deepcopy(skeleton.config.get_text_config()))
    return copy.deepcopy(skeleton)
