"""vLLM's text classes of Qwen3.5, for an installation without torchvision, as beside the CPU build of torch.

Their module also has the multimodal classes, and so imports one function of Transformers' image processor. The
processor's version for PIL has that function too.
"""

import sys

from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl

sys.modules["transformers.models.qwen2_vl.image_processing_qwen2_vl"] = image_processing_pil_qwen2_vl

from vllm.model_executor.models.qwen3_5 import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM  # noqa: E402

__all__ = ["Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"]
