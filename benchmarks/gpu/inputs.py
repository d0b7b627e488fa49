"""What the parts work on, all made on the spot: random models, a tokenizer, configs and batches."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from benchmarks.gpu.parts import Setup
from benchmarks.gpu.reference import DEVICE, Episode
from rlray import Config, History
from rlray.data.trajectory import Group, Segment, Trajectory, Turn
from rlray.learner.learner import Learner
from rlray.models.spec import ModelSpec
from rlray.store.location import Location
from tests.families import FAMILIES, make_family

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Not 1, so that a side which ignored it would show.
TEMPERATURE = 0.7
LORA = {"rank": 8, "alpha": 16}


@dataclass(frozen=True)
class Shape:
    """The sizes of a Qwen2 model with a tied head."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    weight_std: float = 0.02


SHAPES = {
    # With larger weights than usual its attention is far from uniform, so a wrong mask or position shows.
    "tiny": Shape(layers=2, hidden=128, intermediate=128, heads=4, kv_heads=2, vocabulary=288, weight_std=0.08),
    "0.5b": Shape(layers=24, hidden=896, intermediate=4864, heads=14, kv_heads=2, vocabulary=151_936),
    "1.5b": Shape(layers=28, hidden=1536, intermediate=8960, heads=12, kv_heads=2, vocabulary=151_936),
}
SMALL_SHAPES = {
    "tiny": SHAPES["tiny"],
    "0.5b": Shape(layers=1, hidden=64, intermediate=64, heads=2, kv_heads=1, vocabulary=320),
    "1.5b": Shape(layers=2, hidden=64, intermediate=64, heads=2, kv_heads=1, vocabulary=320),
}


@dataclass(frozen=True)
class Workload:
    """The sizes of a batch. A group's episodes share a prompt, and their replies are spread evenly over a range."""

    groups: int
    group_size: int
    prompt: int
    longest_reply: int
    shortest_reply: int
    micro_batch_tokens: int


# A workload whose name starts with "check" is for checks. The others are timed.
WORKLOADS = {
    # Two micro-batches, the first of which is a tree of more than one attention block.
    "check": Workload(3, 4, prompt=21, longest_reply=23, shortest_reply=6, micro_batch_tokens=170),
    # A prompt long enough that recurrent layers share its state.
    "check-state": Workload(2, 4, prompt=70, longest_reply=40, shortest_reply=6, micro_batch_tokens=400),
    # With a real vocabulary, each micro-batch has several chunks of logits.
    "check-wide": Workload(2, 8, prompt=200, longest_reply=250, shortest_reply=50, micro_batch_tokens=2048),
    # Positions that neither bf16 nor TF32 can hold exactly.
    "check-16k": Workload(1, 2, prompt=15_872, longest_reply=512, shortest_reply=400, micro_batch_tokens=32_768),
    "short": Workload(8, 8, prompt=512, longest_reply=384, shortest_reply=128, micro_batch_tokens=8192),
    # Each episode runs alone, so nothing is shared.
    "16k": Workload(1, 4, prompt=1024, longest_reply=15_360, shortest_reply=11_264, micro_batch_tokens=16_384),
    # The group is one tree, as the last turns of an agent with a long context are.
    "16k-shared": Workload(1, 4, prompt=14_336, longest_reply=2048, shortest_reply=1024, micro_batch_tokens=20_480),
}
SMALL_WORKLOADS = {
    "check": WORKLOADS["check"],
    "check-state": WORKLOADS["check-state"],
    "check-wide": Workload(2, 4, prompt=20, longest_reply=25, shortest_reply=5, micro_batch_tokens=128),
    "check-16k": Workload(1, 2, prompt=200, longest_reply=56, shortest_reply=40, micro_batch_tokens=512),
    "short": Workload(2, 2, prompt=16, longest_reply=12, shortest_reply=4, micro_batch_tokens=64),
    "16k": Workload(1, 2, prompt=4, longest_reply=60, shortest_reply=44, micro_batch_tokens=64),
    "16k-shared": Workload(1, 2, prompt=56, longest_reply=8, shortest_reply=4, micro_batch_tokens=80),
}


def shape_of(setup: Setup, model: str) -> Shape:
    return SMALL_SHAPES[model] if setup.small else SHAPES[model]


def workload_of(setup: Setup, name: str) -> Workload:
    return SMALL_WORKLOADS[name] if setup.small else WORKLOADS[name]


def new_folder(setup: Setup) -> Path:
    return Path(tempfile.mkdtemp(dir=setup.scratch))


def model_folder(setup: Setup, model: str = "tiny") -> Path:
    """A Hugging Face folder with random weights in bf16, as models are published. It is made once for a run."""
    folder = setup.scratch / f"model-{model}"
    if folder.exists():
        return folder
    if model in FAMILIES:
        # Rounding can change a router's choice, which would swamp any other error. So a token meets all experts.
        experts = FAMILIES[model][1].get("num_local_experts")
        changes = {"num_experts_per_tok": experts} if experts else {}
        return make_family(new_folder(setup), model, **changes).rename(folder)
    shape = shape_of(setup, model)
    architecture = Qwen2Config(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        initializer_range=shape.weight_std,
        max_position_embeddings=32_768,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
        eos_token_id=SPECIAL_TOKENS.index("<|im_end|>"),
    )
    torch.manual_seed(0)
    # A GPU draws a billion random numbers far sooner. The tiny model is the same on a GPU as in a --small run.
    with torch.device("cpu" if model == "tiny" else DEVICE):
        module = AutoModelForCausalLM.from_config(architecture, dtype=torch.bfloat16)
    draft = new_folder(setup)  # A worker that is killed here must not leave half a model to the next.
    module.cpu().save_pretrained(draft)
    _byte_tokenizer().save_pretrained(draft)
    return draft.rename(folder)


def _byte_tokenizer() -> PreTrainedTokenizerFast:
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE)


def make_config(setup: Setup, folder: Path, dtype: str, **sections: dict[str, Any]) -> Config:
    """A run's config for the model in `folder`. Each of `sections` is merged into the section of its name."""
    settings: dict[str, dict[str, Any]] = {
        "env": {"path": "unread.jsonl", "reward": "benchmarks.gpu.reward:rewarded_share"},
        "precision": {"dtype": dtype},
        "sampling": {"temperature": TEMPERATURE},
        "loss": {"type": "grpo"},  # That of the references.
        # On a CPU, a set number of `cpus` keeps the parts from borrowing idle cores.
        "learner": {"cpus": 1},
        "generators": {"cpus": 1, "engine": "transformers"},
    }
    for name, section in sections.items():
        settings[name] = settings.get(name, {}) | section
    return Config(model=str(folder), output=new_folder(setup) / "run", **settings)


def make_learner(config: Config, checkpoint: Location | None = None) -> Learner:
    return Learner(config, ModelSpec.from_config(config), checkpoint)


def random_episodes(workload: Workload, vocabulary: int, seed: int = 0) -> list[list[Episode]]:
    """The episodes of each group. The sampler's log-probs are those of a uniform distribution."""
    random = np.random.default_rng(seed)
    lengths = np.linspace(workload.longest_reply, workload.shortest_reply, workload.group_size).round().astype(int)
    batch = []
    for _ in range(workload.groups):
        prompt = random.integers(vocabulary, size=workload.prompt).tolist()
        rewards = random.normal(size=workload.group_size)
        advantages = (rewards - rewards.mean()) / rewards.std()
        episodes = []
        for length, advantage in zip(lengths, advantages, strict=True):
            reply = random.integers(vocabulary, size=length).tolist()
            episodes.append(Episode(prompt, reply, [-math.log(vocabulary)] * length, float(advantage)))
        batch.append(episodes)
    return batch


def as_groups(batch: list[list[Episode]]) -> tuple[list[Group], list[list[float]]]:
    """The same episodes as the learner takes them: the groups, and each group's advantages."""
    groups = []
    advantages = []
    for group_id, episodes in enumerate(batch):
        groups.append(Group(f"task-{group_id}", group_id, [_as_trajectory(episode) for episode in episodes]))
        advantages.append([episode.advantage for episode in episodes])
    return groups, advantages


def _as_trajectory(episode: Episode) -> Trajectory:
    segment = Segment()
    segment.add_context(episode.prompt)
    segment.add_sampled(episode.reply, episode.sampler_logprobs, [0] * len(episode.reply))
    turn = Turn(segment=0, start=len(episode.prompt), end=len(segment.token_ids), finish_reason="stop")
    return Trajectory(0, History(), [segment], [turn], "done", reward=episode.advantage)
