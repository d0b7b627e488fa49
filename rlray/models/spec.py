"""How a model is to be run, decided in one place for the learner and both engines."""

import contextlib
import copy
import inspect
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from rlray.config import Config, LoraConfig
from rlray.errors import UserError
from rlray.models.device import compute_dtype, own_device
from rlray.models.hub import model_folder
from rlray.models.lora import adapter_shapes
from rlray.models.template import end_of_turn, set_template

DEFAULT_CONTEXT = 32_768


@dataclass(frozen=True)
class ModelSpec:
    folder: Path
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    fp32_head: bool = True
    max_context: int | None = None
    trust_remote_code: bool = False
    chat_template: str = "model"
    lora: LoraConfig = field(default_factory=LoraConfig)

    @classmethod
    def from_config(cls, config: Config, weights: bool = True) -> Self:
        """Without `weights`, a hub model's are not downloaded, and cannot be loaded."""
        return cls(
            model_folder(config.model, config.trust_remote_code, weights),
            own_device(),
            compute_dtype(config.precision.dtype),
            config.precision.fp32_head,
            config.generators.max_context,
            config.trust_remote_code,
            config.chat.template,
            config.lora,
        )

    @cached_property
    def architecture(self) -> Any:
        """The Hugging Face config."""
        with self._reading("config.json"):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """With the run's chat template."""
        with self._reading("the tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, config=self.architecture, trust_remote_code=self.trust_remote_code
            )
        set_template(tokenizer, self.chat_template)
        return tokenizer

    @cached_property
    def context(self) -> int:
        """The most tokens in a prompt and its reply."""
        # Models without position embeddings have no such attribute.
        limit = getattr(self.architecture.get_text_config(), "max_position_embeddings", None)
        if limit and self.max_context and self.max_context > limit:
            raise UserError(f"generators.max_context is {self.max_context}, but the model's limit is {limit}")
        return self.max_context or min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT)

    @cached_property
    def vocab_size(self) -> int:
        return int(self.architecture.get_text_config().vocab_size)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The template's end of turn, and the EOS of the tokenizer and the generation config (or else the model's)."""
        path = self.folder / "generation_config.json"
        with self._reading(path.name):
            named = json.loads((path if path.is_file() else self.folder / "config.json").read_text()).get(
                "eos_token_id"
            )
        ids = [
            self.tokenizer.eos_token_id,
            end_of_turn(self.tokenizer),
            *(named if isinstance(named, list) else [named]),
        ]
        return frozenset(id for id in ids if id is not None and id < self.vocab_size)

    @property
    def head_dtype(self) -> torch.dtype:
        return torch.float32 if self.fp32_head else self.dtype

    def load(self, dtype: torch.dtype) -> PreTrainedModel:
        """The model on its device, with dropout off."""
        with self._reading("the weights"):
            model, report = AutoModelForCausalLM.from_pretrained(
                self.folder, dtype=dtype, trust_remote_code=self.trust_remote_code, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):  # Transformers would fill these with random numbers.
            raise UserError(f"model: {self.folder} lacks {len(missing)} tensors, such as {missing[0]}")
        return _ready(model.to(self.device))

    def base(self, dtype: torch.dtype) -> PreTrainedModel:
        """What an adapter is merged into, in host memory."""
        model = replace(self, device="cpu").load(dtype).requires_grad_(False)
        if self.lora.quantize:
            from rlray.models.nf4 import round_to_nf4  # bitsandbytes is optional.

            round_to_nf4(model)
        return model

    def skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        """The model on the meta device, where it takes no memory."""
        with self._reading("the model"), torch.device("meta"):
            options = {"dtype": dtype, "trust_remote_code": self.trust_remote_code}
            return _ready(AutoModelForCausalLM.from_config(copy.deepcopy(self.architecture), **options))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that make a whole weight version: with LoRA, the adapter's."""
        model = self.skeleton(self.dtype)
        if self.lora.rank:
            return adapter_shapes(model, self.lora)
        return {name: tuple(tensor.shape) for name, tensor in named_weights(model).items()}

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (UserError, MemoryError, RuntimeError):  # Torch reports a lack of memory as the last.
            raise
        except Exception as error:  # noqa: BLE001 - The tokenizers library raises plain Exceptions.
            if not self.trust_remote_code and "trust_remote_code" in str(error):
                raise UserError(
                    f"model: {self.folder} needs its own Python code. To let that run, set trust_remote_code=true."
                ) from None
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"model: cannot load {what} in {self.folder}: {cause}") from None


def _ready(model: PreTrainedModel) -> PreTrainedModel:
    if "logits_to_keep" not in inspect.signature(model.forward).parameters:
        # Code that comes with a model may not know this option. Callers also accept the logits of every token.
        model.register_forward_pre_hook(_without_logits_to_keep, with_kwargs=True)
    return model.eval()


def _without_logits_to_keep(model: torch.nn.Module, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {name: value for name, value in options.items() if name != "logits_to_keep"}


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and saved buffers under their Hugging Face names. A tied tensor appears once."""
    first = {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {name: t for name, t in model.state_dict(keep_vars=True).items() if first[id(t)] == name}


def layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The repeated blocks: the children of the list that holds the most parameters."""
    lists = [part for part in model.modules() if isinstance(part, torch.nn.ModuleList)]
    return list(max(lists, key=lambda part: sum(p.numel() for p in part.parameters()), default=torch.nn.ModuleList()))
