"""The sections that say what is learned: chat, sampling, train, loss and lora.

docs/algorithms.md has the formulas.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from rlray.config.section import Count, OnResume, PathKind, Section, as_list

NAMED_TEMPLATES = ("model", "plain")
"""Any other value of `chat.template` is a path."""
_RESERVED_CHAT_ARGUMENTS = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "messages",
    "strftime_now",
    "tokenize",
}

# vLLM raises a lower temperature to this one, and the learner would then score another distribution.
MIN_TEMPERATURE = 0.01

Decay = Annotated[float, Field(ge=0, lt=1)]

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28, "replace_flat": True},
    "dr_grpo": {"advantage": "centered", "aggregation": "constant"},
    "gspo": {"ratio": "sequence", "aggregation": "sequence", "clip": 3e-4, "clip_high": 4e-4},
    "cispo": {"objective": "cispo", "clip_high": 4.0},
    "expert_iteration": {"objective": "likelihood", "advantage": "best"},
    "imitation": {"objective": "likelihood", "advantage": "constant"},
    "tis": {"objective": "decoupled", "weight_cap": 2.0},
    "mis": {"objective": "decoupled", "mask_ratio": (0.5, 2.0)},
    "dppo": {"objective": "cispo", "clip_high": 4.0, "mask_probability": 0.2},
}
"""For each `loss.type`, the keys in which it differs from the fields' defaults, which are those of `grpo`."""
PRESETS["distill"] = PRESETS["tis"] | {"advantage": "none", "teacher_kl": 1.0}
PRESETS["auto"] = PRESETS["tis"]
PRESETS["sft"] = PRESETS["expert_iteration"]
# These keys shape PPO's clip against the sampler. A `loss` section with one of them and no `type` means `grpo`.
_KEYS_OF_GRPO = {"objective", "ratio", "clip", "clip_high", "mask_ratio"}
BUILT_IN = {
    "objective": ("clipped", "decoupled", "cispo", "likelihood"),
    "advantage": ("standardized", "centered", "leave_one_out", "best", "constant", "none"),
}
"""The built-in names for the keys of `loss` that also take a user's function."""


class ChatConfig(Section):
    """How a conversation becomes tokens."""

    template: Annotated[str, PathKind.TEMPLATE] = Field("model", min_length=1)
    """`model` for the model's own chat template, `plain` for text as it is (base models), or a Jinja file."""
    arguments: Annotated[dict[str, JsonValue], OnResume.FIXED_EVEN_IF_NEW] = {}
    """Variables for the template, such as `enable_thinking`."""

    @field_validator("arguments")
    @classmethod
    def _usable(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        check_chat_arguments(value)
        return value


def check_chat_arguments(arguments: dict[str, Any]) -> None:
    """Raises a ValueError for a template variable that rlray sets, or that a template would read as its opposite."""
    for name, value in arguments.items():
        if name in _RESERVED_CHAT_ARGUMENTS:
            raise ValueError(f"{name} is set by rlray")
        if isinstance(value, str) and value.lower() == "false":
            raise ValueError(f"{name} is the text {value!r}, which a template takes for true. Write false, unquoted")


class SamplingConfig(Section):
    """How replies are sampled. The model's `generation_config.json` gives only its stop ids."""

    temperature: float = Field(1.0, ge=0)
    """At least 0.01. Evaluation also takes 0, which is greedy."""
    max_tokens: Annotated[Count, OnResume.RECORDED] = 512
    """Tokens per reply."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling. For evaluation only."""
    top_k: int = Field(0, ge=0)
    """Sample from the k likeliest tokens; 0 is all. For evaluation only."""
    stop: Annotated[tuple[str | int, ...] | None, OnResume.FIXED_EVEN_IF_NEW] = None
    """Strings and token ids that also [end a reply](data.md#stop-strings-and-ids). Its tokens are all trained."""

    @field_validator("stop", mode="before")
    @classmethod
    def _strings_and_ids(cls, value: object) -> object:
        stops = as_list(value)
        for stop in stops:
            is_id = type(stop) is int and stop >= 0
            if not is_id and not (isinstance(stop, str) and stop):
                raise ValueError('should list text in double quotes and token ids, as in ["\\n\\nQuestion:", 13]')
        return tuple(stops) or None

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in self.stop or () if isinstance(stop, str)]

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset(stop for stop in self.stop or () if isinstance(stop, int))

    @field_validator("temperature")
    @classmethod
    def _not_tiny(cls, value: float) -> float:
        if 0 < value < MIN_TEMPERATURE:
            raise ValueError(f"should be 0 or at least {MIN_TEMPERATURE}")
        return value


class TrainConfig(Section):
    """Batches, replay and the optimizer."""

    steps: Annotated[Count, OnResume.MAY_CHANGE] = 100
    """Steps in the whole run. Raise it to extend a finished run."""
    epochs: Annotated[float | None, OnResume.MAY_CHANGE] = Field(None, gt=0)
    """Passes over the training rows. If it is set, it decides `steps`, which is what the run records."""
    groups_per_step: Annotated[Count, OnResume.RECORDED] = 4
    """Groups in a step's batch."""
    group_size: Annotated[int, OnResume.RECORDED] = Field(8, ge=1)
    """Episodes for each task, which make one group. At least 2 wherever rewards are compared."""
    max_staleness: Annotated[int, OnResume.RECORDED] = Field(2, ge=0)
    """The most versions that a trained token may lag. A run uses only what keeps the learner busy. 0 is on-policy."""
    max_uses: Count = 1
    """How many steps may train on one group. Capped at `max_staleness` + 1."""
    replay: Literal["oldest", "sampled"] = "oldest"
    """Which groups are trained again first, when `max_uses` is above 1."""
    updates_per_step: Count = 1
    """Splits the batch's groups into this many parts, with an optimizer update for each."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """`sgd` has no momentum, and so keeps no state."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's decay rates."""
    lr: Annotated[float, OnResume.RECORDED] = Field(1e-5, ge=0)
    """The learning rate, at its peak."""
    warmup_steps: Annotated[int, OnResume.RECORDED] = Field(0, ge=0)
    """Steps over which the rate rises to `lr`."""
    schedule: Annotated[Literal["constant", "linear", "cosine"], OnResume.RECORDED] = "constant"
    """How the rate falls towards 0 between the warm-up and the end of `steps`."""
    weight_decay: float = Field(0.0, ge=0)
    """Each update shrinks the weights by this share, times the rate."""
    max_grad_norm: Annotated[float | None, OnResume.RECORDED] = Field(None, gt=0)
    """Clips the gradient to this norm."""

    @property
    def fresh_groups(self) -> float:
        """How many groups of a step are new, on average. The others are replayed."""
        return self.groups_per_step / min(self.max_uses, self.max_staleness + 1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.optimizer == "sgd" and self.betas != TrainConfig.model_fields["betas"].default:
            raise ValueError("betas has no effect with the optimizer sgd")
        if self.updates_per_step > self.groups_per_step:
            raise ValueError(f"updates_per_step can be at most groups_per_step, which is {self.groups_per_step}")
        return self


class LossConfig(Section):
    """What is minimised. The defaults shown are those of `auto`; [Algorithms](algorithms.md) has the other presets."""

    type: Literal[
        "auto",
        "tis",
        "mis",
        "dppo",
        "grpo",
        "dapo",
        "dr_grpo",
        "gspo",
        "cispo",
        "expert_iteration",
        "sft",
        "distill",
        "imitation",
    ] = "auto"
    """A [preset](algorithms.md#presets), which only fills in the keys that are left out."""
    advantage: Annotated[str, PathKind.CODE] = "standardized"
    """`standardized`, `centered`, `leave_one_out`, `best`, `constant`, `none`, or `file.py:function`."""
    best_k: Count = 1
    """How many episodes of each group the advantage `best` picks."""
    discount: float | None = Field(None, ge=0, le=1)
    """Gives each turn its own advantage, from its reward-to-go at this discount."""
    objective: Annotated[str, PathKind.CODE] = "clipped"
    """`clipped`, `decoupled`, `cispo`, `likelihood`, `file.py:function` or `module:function`."""
    ratio: Literal["token", "sequence"] = "token"
    """Each token's own ratio to the sampler, or the geometric mean over its episode."""
    clip: float = Field(0.2, gt=0)
    """How far a ratio may move from 1 before it stops giving a gradient."""
    clip_high: float | None = Field(None, gt=0)
    """Takes the place of `clip` above 1. `cispo` caps its weights at 1 plus this."""
    weight_cap: Annotated[float | None, OnResume.FIXED_EVEN_IF_NEW] = Field(None, ge=1)
    """The largest importance weight of the `decoupled` objective."""
    aggregation: Literal["token", "sequence", "group", "constant"] = "token"
    """What has equal weight in the mean: each token, episode or group. `constant` divides by a fixed length."""
    mask_truncated: bool = False
    """Leaves out episodes with a reply that was cut off at its length limit."""
    mask_ratio: tuple[float, float] | None = None
    """`[low, high]`: a token whose own ratio lies outside adds nothing to the loss."""
    mask_probability: Annotated[float | None, OnResume.FIXED_EVEN_IF_NEW] = Field(None, gt=0, lt=1)
    """The objective stops pushing a token whose probability has already moved this far from the sampler's."""
    replace_flat: bool = False
    """Filters out flat groups, whose rewards are all equal, and runs fresh tasks in their place."""
    max_flat: Annotated[Count, OnResume.MAY_CHANGE] = 20
    """Stops the run when one step has replaced more than this many batches' worth of flat groups."""
    entropy: float = Field(0.0, ge=0)
    """The weight of the entropy bonus."""
    kl: float = Field(0.0, ge=0)
    """The weight of the KL to the frozen `model`. At 0 no reference is loaded."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Whether that KL is added to the loss or taken from the reward."""
    sampler_kl: float = Field(0.0, ge=0)
    """The weight of the KL to the policy that sampled the token."""
    kl_weighted: bool = True
    """Multiplies each KL term of the loss by the token's ratio."""
    teacher_kl: Annotated[float | None, OnResume.FIXED_EVEN_IF_NEW] = Field(None, ge=0)
    """The weight of each token's reverse KL to the [`teacher`](algorithms.md#distillation)."""

    @property
    def compares_rewards(self) -> bool:
        return self.advantage not in ("constant", "none")

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        is_decoupled = data.get("objective") == "decoupled" or data.get("weight_cap") is not None
        name = data.get("type", "grpo" if data.keys() & _KEYS_OF_GRPO and not is_decoupled else "auto")
        return {"type": name} | PRESETS.get(str(name), {}) | data

    @field_validator(*BUILT_IN)
    @classmethod
    def _built_in_or_function(cls, value: str, info: ValidationInfo) -> str:
        names = BUILT_IN[str(info.field_name)]
        source, _, function = value.rpartition(":")
        if value not in names and not (source and function):
            raise ValueError(f"should be {', '.join(names)}, file.py:function or module:function")
        return value

    @model_validator(mode="after")
    def _suits_the_advantage(self) -> Self:
        if self.best_k > 1 and self.advantage != "best":
            raise ValueError("best_k has no effect unless the advantage is `best`")
        if self.advantage == "best" and self.kl and self.kl_in == "reward":
            raise ValueError("a KL in the reward would make one of equally bad episodes the `best`. Set kl_in=loss")
        if not self.compares_rewards:
            if self.replace_flat or self.discount is not None or (self.kl and self.kl_in == "reward"):
                raise ValueError(
                    f"replace_flat, discount and kl_in=reward need rewards, and the advantage is `{self.advantage}`"
                )
            if self.advantage == "none" and not self.teacher_kl:
                raise ValueError("with the advantage `none` only a teacher teaches, so teacher_kl has to be above 0")
        return self

    @model_validator(mode="after")
    def _suits_the_objective(self) -> Self:
        if self.objective == "decoupled" and self.ratio == "sequence":
            raise ValueError("the decoupled objective has no form for ratio: sequence. Set type=gspo or type=grpo")
        if self.objective != "decoupled" and self.weight_cap not in (None, PRESETS[self.type].get("weight_cap")):
            raise ValueError("weight_cap has no effect unless the objective is `decoupled`")
        return self

    @field_validator("mask_ratio")
    @classmethod
    def _around_one(cls, value: tuple[float, float] | None) -> tuple[float, float] | None:
        if value and not 0 <= value[0] < 1 < value[1]:
            raise ValueError("should be [low, high], with 0 <= low < 1 < high")
        return value


class CurriculumConfig(Section):
    """Which task comes next. See [Curricula](algorithms.md#curricula)."""

    type: Annotated[str, PathKind.CODE] = Field("uniform", pattern=r"^(uniform|difficulty|.+:\w+)$")
    """`uniform` is shuffled epochs. `difficulty` prefers rows whose groups are not flat. Or `file.py:Class`."""
    options: Annotated[dict[str, JsonValue], OnResume.RECORDED] = {}
    """Keyword arguments for the sampler."""
    weights: Annotated[dict[Count, dict[str, Annotated[float, Field(ge=0)]]], OnResume.RECORDED] = {}
    """A schedule for a mix: for some steps, the weights that take the place of `env.weights` after that step."""

    @model_validator(mode="after")
    def _options_need_a_sampler(self) -> Self:
        if self.options and self.type == "uniform":
            raise ValueError("options has no effect unless curriculum.type is set")
        return self


class LoraConfig(Section):
    """Trains an adapter on a frozen model. See [LoRA](algorithms.md#lora)."""

    rank: int = Field(0, ge=0)
    """The adapter's rank. 0 trains all of the model's weights, without an adapter."""
    alpha: Count = 32
    """A layer computes with `W + alpha / rank * B @ A`."""
    targets: list[str] | None = Field(None, min_length=1)
    """The layers to adapt, by the end of their names, such as `q_proj` or `experts`. By default all but the head."""
    experts: bool | Literal["auto"] = "auto"
    """Whether a mixture's fused experts can be adapted. `auto` is true, unless the run's adapter began without them."""
    quantize: Literal["nf4"] | None = None
    """`nf4` rounds the frozen linear layers to 4 bits, which saves the learner memory. Needs bitsandbytes."""

    @model_validator(mode="after")
    def _needs_a_rank(self) -> Self:
        if self.rank:
            return self
        for name, value in self:
            if value != LoraConfig.model_fields[name].default:
                raise ValueError(f"{name} has no effect unless lora.rank is set")
        return self
