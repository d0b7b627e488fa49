"""Reading parts of a model's tensors from its files, against `from_pretrained` as the reference."""

import pytest
import torch
import transformers as hf

from rlray import UserError
from rlray.learner.model_files import ModelFiles
from rlray.models.spec import ModelSpec
from rlray.store.run_folder import locate
from tests.families import load_reference
from tests.quantized import edit_tensors
from tests.runs import read_weights
from tests.tiny import SIZES

# More than ten experts, since their names must be sorted as numbers.
EXPERTS = hf.Qwen3MoeConfig(**SIZES, num_experts=11, num_experts_per_tok=1, moe_intermediate_size=8)


def save(folder, config, edit=None, model_class=hf.AutoModelForCausalLM):
    """Saves a random model. `edit` gets its stored tensors by name, and returns those to store instead."""
    model_class.from_config(config).save_pretrained(folder)
    if edit:
        edit_tensors(folder, edit)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def without(ending):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.endswith(ending)}


def open_files(folder):
    return ModelFiles(locate(folder), ModelSpec(folder).skeleton(torch.float32))


def assert_reads_as_transformers_loads(folder):
    """It also reverses the reading, which has to give the files' own tensors."""
    plain = load_reference(folder).state_dict()
    names = ModelSpec(folder).shapes()
    with open_files(folder) as files:
        for name in names:
            expected = plain[name]
            assert torch.equal(files.read(name), expected), name
            rows = range(1, len(expected) - 1)
            assert torch.equal(files.read(name, rows), expected[1:-1]), name
        unused = {name: files.stored.read(name) for name in files.unused}
        stored_again = files.as_stored({name: plain[name] for name in names}) | unused
    torch.testing.assert_close(stored_again, read_weights(folder), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("config", "edit"),
    [
        pytest.param(hf.GPT2Config(n_layer=1, n_head=2, n_embd=8), renamed("transformer.", ""), id="no prefix"),
        pytest.param(
            hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
            renamed("model.embed_tokens", "lm_head"),
            id="tied and stored as the head",
        ),
        pytest.param(EXPERTS, None, id="fused experts"),
        pytest.param(hf.MixtralConfig(**SIZES, num_local_experts=3), None, id="renamed and fused experts"),
        pytest.param(hf.GptOssConfig(**SIZES, num_local_experts=4), None, id="experts stored as one tensor"),
    ],
)
def test_any_rows_of_a_tensor_equal_those_that_transformers_loads(tmp_path, config, edit):
    save(tmp_path, config, edit)
    assert_reads_as_transformers_loads(tmp_path)


def test_a_text_model_is_read_from_files_that_also_hold_a_vision_tower(tmp_path):
    text = SIZES | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
    save(tmp_path, hf.Qwen3_5Config(text_config=text, vision_config=vision), model_class=hf.AutoModelForImageTextToText)
    assert_reads_as_transformers_loads(tmp_path)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("model.norm.weight", "lacks 1 tensors, such as model.norm.weight"),
        ("experts.4.down_proj.weight", r"experts.down_proj has the shape \(10, "),
        ("experts.4.up_proj.weight", "experts.gate_up_proj are incomplete"),
    ],
)
def test_a_missing_tensor_is_the_users_error(tmp_path, ending, message):
    save(tmp_path, EXPERTS, without(ending))
    with pytest.raises(UserError, match=message):
        open_files(tmp_path)


@pytest.mark.parametrize(("keep", "message"), [(20, "not a safetensors file"), (-4, "a part of .* is missing")])
def test_a_truncated_file_is_the_users_error(tmp_path, keep, message):
    save(tmp_path, hf.LlamaConfig(**SIZES))
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(UserError, match=message), open_files(tmp_path) as files:
        files.read("model.norm.weight")
