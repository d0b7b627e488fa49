"""Measures the peak resident memory of a real learner on the CPU, above what its libraries take."""

import itertools
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.plan.cases import Case
from benchmarks.workload import advantages_of, random_group
from rlray.learner.learner import Learner
from rlray.learner.ranks import Ranks
from rlray.models.spec import ModelSpec
from rlray.monitor.memory import peak_memory
from tests.families import FAMILIES, make_family
from tests.tiny import make_tokenizer

# Large enough to stand out from the libraries: 25 to 75 million weights.
LAYERS = 6
TILE = 512
SIZES = {
    "num_hidden_layers": LAYERS,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 16384,
    "max_position_embeddings": 8192,
}
OWN_SIZES = {
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    "qwen3_5": {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "gpt_oss": {"num_local_experts": 8, "intermediate_size": 512, "sliding_window": 128},
    "gemma3": {"sliding_window": 128},
}


def write_model(folder: Path, family: str) -> Path:
    class_name, tiny_settings = FAMILIES[family]
    settings = json.loads(json.dumps(tiny_settings))
    text = settings.get("text_config", settings)
    text |= SIZES | OWN_SIZES.get(family, {})
    if "layer_types" in text:
        text["layer_types"] *= LAYERS // len(text["layer_types"])
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model_class(model_class.config_class(**settings)).bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


class _ProductsInFp32(TorchDispatchMode):
    """Computes bf16 matrix products in small fp32 tiles. Without bf16 instructions, torch's own take hours."""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.ops.aten.mm.default and arguments[0].dtype == torch.bfloat16:
            left, right = arguments
            product = left.new_empty(len(left), right.shape[1])
            for row, column in itertools.product(range(0, len(left), TILE), range(0, right.shape[1], TILE)):
                pairs = zip(
                    left[row : row + TILE].split(TILE, 1), right[:, column : column + TILE].split(TILE), strict=True
                )
                product[row : row + TILE, column : column + TILE] = sum(a.float() @ b.float() for a, b in pairs)
            return product
        return function(*arguments, **(options or {}))


def measure(case: Case, folder: Path) -> int:
    """Returns the bytes of the fullest rank."""
    tiny = make_family(folder.with_name("tiny"), case.model)
    # By default glibc keeps freed blocks, and resident memory would count those too.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**16)
    with ProcessPoolExecutor(case.ranks, multiprocessing.get_context("spawn")) as pool:
        peaks = [pool.submit(_measure_rank, case, folder, tiny, rank) for rank in range(case.ranks)]
        return max(peak.result() for peak in peaks)


def _measure_rank(case: Case, folder: Path, tiny: Path, rank: int) -> int:
    torch.set_num_threads(1)
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        _ProductsInFp32().__enter__()  # For the rest of this process.
    ranks = Ranks()
    if case.ranks > 1:
        ranks = Ranks.join(rank, case.ranks, "127.0.0.1", str(folder.with_name("rendezvous")), timeout=3600)
    _started_learner(case, tiny, ranks)  # This loads all code that the measured steps run.
    libraries = psutil.Process().memory_info().rss

    learner = _started_learner(case, folder, ranks)
    groups = [case.group(number, learner.model.spec.vocab_size) for number in range(2 * case.ranks)]
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, which the loading of the files has set.
    metrics = learner.step(groups, advantages_of(groups), 2)
    assert metrics["busiest_rank_tokens"] == 2 * case.tokens
    return peak_memory()["host"] - libraries


def _started_learner(case: Case, folder: Path, ranks: Ranks) -> Learner:
    """A learner that has taken one small step, so that its optimizer has its state."""
    config = case.config(str(folder))
    spec = ModelSpec.from_config(config)
    learner = Learner(config, spec, ranks=ranks)
    groups = [random_group(0, spec.vocab_size, size=2, prompt=40, reply=4)]
    learner.step(groups, advantages_of(groups), 1)
    return learner
