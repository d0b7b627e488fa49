import pytest

from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message, assistant, system, user
from tests.tiny import make_tokenizer

TALK = [system("Be brief.\n"), user(""), assistant("<think>\nhm</think> 4 "), user("\nuser\nWhy?")]


def begun(text):
    return Message("assistant", text, unfinished=True)


@pytest.mark.parametrize("last", [begun(""), begun("Because \n"), begun("<think>So")])
def test_a_prompt_reads_back_with_its_unfinished_reply(last):
    renderer = Renderer(make_tokenizer())
    history = History([*TALK, last])
    assert History.from_text(renderer.show(history)) == history
    assert History.from_dicts(history.to_dicts()) == history


@pytest.mark.parametrize("end", ["", "<|endoftext|>"])
def test_a_finished_conversation_reads_back(end):
    text = make_tokenizer().apply_chat_template(History(TALK).to_dicts(), tokenize=False)
    assert History.from_text(text + end) == History(TALK)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Hello", "after 0 messages, got 'Hello'"),
        ("<|im_start|>user\na<|im_end|>stray<|im_start|>user\nb", "after 1 messages, got 'stray"),
        ("<|im_start|>user\na<|im_start|>assistant\n", r"message 1 \(user\) has no"),
    ],
)
def test_text_that_is_not_chatml_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        History.from_text(text)


def test_a_reply_replaces_only_an_unfinished_message():
    history = History([user("a"), assistant("b")])
    prompt = history.as_prompt()
    assert (history.unfinished_reply, prompt.unfinished_reply) == (None, "b")
    history.append(assistant("c"))
    prompt.append(assistant("bc"))
    assert [[message.content for message in each] for each in (history, prompt)] == [["a", "b", "c"], ["a", "bc"]]
