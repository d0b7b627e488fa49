"""The `chat` section, from the config to the saved model."""

import json
import shutil

import pytest
from pydantic import ValidationError

from rlray import UserError
from rlray.chat.renderer import Renderer
from rlray.models.spec import ModelSpec
from tests.runs import episodes, metrics, train
from tests.tiny import CHATML, END, END_OF_TEXT, make_tokenizer

ONE_STEP = {"steps": 1}


@pytest.fixture
def base(tiny, tmp_path):
    """A model without a template, whose only stop id is the end of a text."""
    folder = shutil.copytree(tiny, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    tokenizer = make_tokenizer(None)
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END_OF_TEXT}))
    return folder


def prompts_of(config):
    """The first prompt of each episode of a run, as text."""
    tokenizer = make_tokenizer()
    prompts = []
    for episode in episodes(config):
        segment = episode["segments"][0]
        prompt_length = segment["loss_mask"].index(True)
        prompts.append(tokenizer.decode(segment["token_ids"][:prompt_length]))
    return prompts


async def test_a_run_uses_a_template_file_with_its_arguments_and_saves_it(configure, dataset, base, tmp_path):
    template = "{{ greeting }}\n" + CHATML
    (tmp_path / "chat.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    chat = {"template": tmp_path / "chat.jinja", "arguments": {"greeting": "Hello"}}
    config = configure(model=base, env=dataset([{"prompt": "a"}] * 2), chat=chat, train=ONE_STEP)
    assert await train(config)
    assert set(prompts_of(config)) == {"Hello\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"}
    saved = ModelSpec(config.output / "model")
    assert saved.tokenizer.chat_template == template
    assert ModelSpec(base).stop_ids == {END_OF_TEXT}
    assert saved.stop_ids == {END_OF_TEXT, END}


async def test_a_base_model_trains_only_once_its_template_is_set_to_plain(configure, dataset, base):
    settings = {"model": base, "env": dataset([{"prompt": "2 + 2 ="}] * 2), "train": ONE_STEP}
    config = configure(**settings, chat={"template": "plain"})
    with pytest.raises(UserError, match=r"Set chat\.template to plain"):
        Renderer(ModelSpec.from_config(configure(**settings)).tokenizer)
    assert await train(config)
    assert set(prompts_of(config)) == {"2 + 2 ="}
    assert metrics(config)[0]["logprob_gap"] < 1e-3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "should be model, plain or a file; cannot read"),
        (b" \n", "is empty"),
        (CHATML.encode("utf-16"), "not UTF-8"),
        (b"{{ messages }}\n{% endfor %}", "line 2 is not valid Jinja"),
        (b"Question: {prompt}", "leaves out the user's message"),
    ],
)
def test_a_bad_template_file_is_explained(tiny, tmp_path, content, message):
    if content is not None:
        (tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(UserError, match=message):
        Renderer(ModelSpec(tiny, chat_template=str(tmp_path / "chat.jinja")).tokenizer)


def test_a_template_argument_that_rlray_sets_is_refused(configure):
    with pytest.raises(ValidationError, match="add_generation_prompt is set by rlray"):
        configure(chat={"arguments": {"add_generation_prompt": False}})
