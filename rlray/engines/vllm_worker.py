"""Code that runs inside vLLM's worker process."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.platforms import current_platform

from rlray.weights.buckets import Bucket, Entry


class WorkerExtension:
    """vLLM mixes this class into its worker."""

    def load_staged_weights(self: Any, staged: list[tuple[str, list[Any]]]) -> None:
        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for path, entries in staged:
                yield from Bucket([Entry(*entry) for entry in entries], np.memmap(path, np.uint8, "r")).tensors()

        self.reload_weights(weights_iterator=tensors())
        if current_platform.is_cpu() and self.model_config.hf_config.tie_word_embeddings:
            # The CPU build multiplies by a packed copy of the head, and a reload leaves a tied head's copy as it was.
            for module in self.get_model().modules():
                if isinstance(module, ParallelLMHead):
                    module.quant_method.process_weights_after_loading(module)
