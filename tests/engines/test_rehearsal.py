"""What `rlray check` finds out about vLLM without any weights."""

import json

import pytest
from transformers import LlamaConfig, OpenAIGPTConfig

from rlray.config import GeneratorsConfig
from rlray.engines.vllm_check import check_vllm
from rlray.errors import UserError
from tests import tiny as t
from tests.families import FAMILIES, make_family
from tests.marks import needs_vllm

pytestmark = [needs_vllm, pytest.mark.gpu, pytest.mark.slow]


async def check(folder, **vllm_arguments):
    (folder / "model.safetensors").unlink()
    return await check_vllm(t.spec_of(folder), GeneratorsConfig(vllm=vllm_arguments), gpus=0.1)


def relabel(folder, class_name):
    """Makes vLLM use another family's code, which stands in for code that does not fit the model."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"architectures": [class_name]}))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
async def test_every_tensor_of_each_family_is_accepted(tmp_path, caplog, family):
    assert "vLLM, which loads" in await check(make_family(tmp_path, family))
    assert [record.message for record in caplog.records if record.name.startswith("rlray.engines")] == []


async def test_an_architecture_that_vllm_does_not_know_is_refused(tmp_path):
    architecture = OpenAIGPTConfig(vocab_size=t.VOCAB, n_layer=2, n_head=2, n_embd=128)
    with pytest.raises(UserError, match=r"OpenAIGPTLMHeadModel.*generators.engine=transformers"):
        await check(t.make_model(tmp_path, architecture))


async def test_a_name_that_vllm_rejects_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"vLLM refuses this model .*[qk]_norm"):
        await check(relabel(make_family(tmp_path, "qwen3"), "LlamaForCausalLM"))


async def test_a_parameter_that_no_tensor_fills_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"would leave out 2 .*qkv_proj.bias"):
        await check(relabel(make_family(tmp_path, "llama"), "Qwen2ForCausalLM"))


async def test_a_tensor_that_vllm_ignores_is_a_warning(tmp_path, caplog):
    folder = t.make_model(tmp_path, LlamaConfig(**t.SIZES, attention_bias=True))
    await check(relabel(folder, "Qwen2ForCausalLM"))
    assert "ignores 2 of its tensors, such as model.layers.0.self_attn.o_proj.bias" in caplog.text


async def test_heads_that_the_gpus_cannot_divide_are_refused(tmp_path):
    with pytest.raises(UserError, match="divisible"):
        await check(make_family(tmp_path, "llama"), tensor_parallel_size=3)
