"""Mistral's tokenizers of each version, with `mistral_common` as the reference. The replies are scripted."""

import json
import shutil

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import MistralConfig

from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message, ToolCall, assistant, system, tool_result, user
from rlray.models.hub import model_folder
from rlray.models.spec import ModelSpec
from rlray.models.template import leading_ids, load_tokenizer
from tests import runs
from tests import tiny as t
from tests.chat.tekken import REAL, VERSIONS, write_tekken
from tests.chat.test_tool_calls import ARGUMENTS, JSON, TOOLS, converse, names_and_arguments

ID = "aB3dE6gH9"
LIST = f'[TOOL_CALLS][{{"name":"run","arguments":{JSON},"id":"{ID}"}},{{"name":"wait","arguments":{{}},"id":"{ID}"}}]'
TWO_CALLS = {
    "v3": LIST,
    "v7": LIST,
    "v11": f"[TOOL_CALLS]run[CALL_ID]{ID}[ARGS]{JSON}[TOOL_CALLS]wait[CALL_ID]{ID}[ARGS]{{}}",
    "v13": f"[TOOL_CALLS]run[ARGS]{JSON}[TOOL_CALLS]wait[ARGS]{{}}",
}
each_version = pytest.mark.parametrize("version", VERSIONS)


def tokenizer_of(folder, version):
    return load_tokenizer(write_tekken(folder, version), None, False)


def mistrals_own_ids(folder, history):
    messages = history.to_dicts()
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    request = ChatCompletionRequest.from_openai(messages, history.tools or None)
    return MistralTokenizer.from_file(folder / "tekken.json").encode_chat_completion(request).tokens


def mistral_model(folder):
    """A folder as Mistral ships some models: tekken.json is all of its tokenizer."""
    t.make_model(folder, MistralConfig(**t.SIZES))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    return write_tekken(folder, "v13")


@each_version
def test_a_prompt_has_the_ids_that_mistrals_own_tokenizer_gives(tmp_path, version):
    renderer = Renderer(tokenizer_of(tmp_path, version))
    tool = {"name": "run", "description": "Runs it.", "parameters": {"type": "object", "properties": {}}}
    call = ToolCall("run", {"code": "a"}, ID)
    calling = Message("assistant", tool_calls=(call,))
    messages = [system("Be brief."), user("Go."), assistant("No."), user("Do."), calling, tool_result(call, "ok")]
    history = History(messages, [{"type": "function", "function": tool}])
    assert renderer.token_ids(history) == mistrals_own_ids(tmp_path, history)


@pytest.mark.parametrize("template_file", ["chat_template.jinja", "chat_template.json", None])
def test_a_folder_with_both_kinds_of_tokenizer_file_keeps_its_own_template(tmp_path, template_file):
    folder = mistral_model(tmp_path)
    generated = ModelSpec(folder).tokenizer
    generated.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    if template_file:
        text = t.CHATML if template_file.endswith("jinja") else json.dumps({"chat_template": t.CHATML})
        (folder / template_file).write_text(text)
    tokenizer = ModelSpec(model_folder(str(folder))).tokenizer
    assert tokenizer.chat_template == (t.CHATML if template_file else generated.chat_template)
    assert tokenizer.encode("[INST]a") == generated.encode("[INST]a")
    assert leading_ids(tokenizer) == [tokenizer.bos_token_id]


async def test_a_model_with_only_tekken_json_trains_and_its_result_loads(configure, tmp_path):
    config = configure(model=mistral_model(tmp_path / "model"), train={"steps": 1})
    assert await runs.train(config)
    history = History([user("Why?")])
    trained = ModelSpec(config.output / "model")
    assert Renderer(trained.tokenizer).token_ids(history) == mistrals_own_ids(tmp_path / "model", history)
    assert trained.stop_ids == {2}


@pytest.mark.slow
def test_the_real_vocabulary_splits_text_as_mistrals_own_tokenizer_does(tmp_path):
    history = History([user("'The' caféAuLait costs 1234.5 €,\n\n  isn't it?")])
    shutil.copy(REAL, tmp_path / "tekken.json")
    expected = mistrals_own_ids(tmp_path, history)
    tokenizer = load_tokenizer(tmp_path, None, False)
    assert Renderer(tokenizer).token_ids(history) == expected

    # Some of Mistral's older tokenizer.json files have another pattern, which Transformers knows how to mend.
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mistral", "transformers_version": "4.50.0"}')
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    saved["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"\S"
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    assert Renderer(load_tokenizer(tmp_path, None, False)).token_ids(history) == expected


@each_version
async def test_calls_are_read_and_a_result_repeats_the_id_that_the_model_wrote(tmp_path, version):
    episode = await converse(tokenizer_of(tmp_path, version), [TWO_CALLS[version], "Done."], ["</s>"] * 2)
    reply = episode.replies[0]
    assert names_and_arguments(reply) == [("run", ARGUMENTS), ("wait", {})]
    assert reply.content == ""
    assert (reply.tool_calls[0].id == ID) == (version != "v13")
    assert reply.tool_calls[1].id != reply.tool_calls[0].id
    assert (ID in episode.last_prompt.partition("[TOOL_RESULTS]")[2]) == (version != "v13")
    assert "To call one, write" not in episode.last_prompt
    assert len(episode.segments) == 1


@each_version
@pytest.mark.parametrize("text", ["[TOOL_CALLS]", "[TOOL_CALLS][]", "[TOOL_CALLS][1]", "[TOOL_CALLS]run[ARGS]{"])
async def test_a_malformed_call_is_told_to_the_model(tmp_path, version, text):
    episode = await converse(tokenizer_of(tmp_path, version), [text, "Done."], ["</s>"] * 2)
    assert episode.replies[0].malformed_call
    assert "result 0" in episode.last_prompt


@each_version
async def test_a_reply_may_speak_before_its_calls_even_where_the_template_refuses_that(tmp_path, version):
    episode = await converse(tokenizer_of(tmp_path, version), ["Wait." + TWO_CALLS[version], "Done."], ["</s>"] * 2)
    assert episode.replies[0].content == "Wait."
    assert len(episode.replies[0].tool_calls) == 2
    assert ("Wait." in episode.last_prompt) == (version != "v3")


async def test_a_call_in_thinking_is_no_call_and_one_after_it_stays_in_the_segment(tmp_path):
    text = f"[THINK]Maybe [TOOL_CALLS]no[ARGS]{{}}[/THINK][TOOL_CALLS]run[ARGS]{JSON}"
    plain = f"[THINK]Maybe[/THINK][TOOL_CALLS]run[ARGS]{JSON}"
    tokenizer = tokenizer_of(tmp_path, "v13")
    assert names_and_arguments((await converse(tokenizer, [text], ["</s>"])).replies[0]) == [("run", ARGUMENTS)]
    episode = await converse(tokenizer, [plain, "Done."], ["</s>"] * 2)
    assert episode.replies[0].content == "<think>Maybe</think>"
    assert len(episode.segments) == 1


@each_version
def test_an_empty_tool_result_is_rendered(tmp_path, version):
    call = ToolCall("wait", {}, ID)
    calling = Message("assistant", tool_calls=(call,))
    renderer = Renderer(tokenizer_of(tmp_path, version))
    empty, full = (renderer.show(History([user("a"), calling, tool_result(call, text)], TOOLS)) for text in ("", "Z"))
    assert empty == full.replace("Z", "")
