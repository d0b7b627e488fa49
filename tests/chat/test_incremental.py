import random
from datetime import datetime

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from rlray.chat import incremental
from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message, ToolCall, assistant, system, tool_result, user
from tests.chat.families import NAMES, tokenizer_for
from tests.tiny import CHATML, make_tokenizer

NOW = datetime(2026, 1, 1)
TOOLS = [{"type": "function", "function": {"name": "look"}}]
OFTEN_USED = ("qwen3", "gptoss", "gemma4", "llama3_1", "deepseekv3")
TEMPLATES = [name if name in OFTEN_USED else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]


class CountingRenderer(Renderer):
    """Counts the messages that it renders and the characters that it encodes."""

    messages = 0
    characters = 0

    def prompt(self, history, now=None):
        self.messages += len(history)
        return super().prompt(history, now)

    def encode(self, text, after=None):
        self.characters += len(text)
        return super().encode(text, after)


def chat(turns, same_words=False):
    """Yields a conversation before each of its replies."""
    history = History([system("Be brief.")])
    for turn in range(turns):
        number = 0 if same_words else turn
        history.append(user(f"question {number}"))
        yield History(history)
        history.append(assistant(f"<think>idea {number}</think>answer {number}"))


def agent(turns, seed):
    """Yields a conversation with runs of tool calls, replies with and without thinking, and rewrites of its past."""
    generator = random.Random(seed)
    messages = [system("Be brief."), user("Go.")]
    for turn in range(turns):
        yield History(messages, TOOLS)
        thought = f"<think>idea {turn}</think>" if generator.random() < 0.5 else ""
        if generator.random() < 0.75:
            calls = tuple(ToolCall("look", {}, f"{turn:08}{index}") for index in range(generator.choice([1, 1, 2])))
            messages += [Message("assistant", thought, calls), *(tool_result(call, f"saw {turn}") for call in calls)]
            if generator.random() < 0.05:
                messages.append(user("Hurry."))
        else:
            messages += [assistant(f"{thought}answer {turn}"), user(f"question {turn}")]
        if generator.random() < 0.03:
            messages[1] = user(f"Go, {turn}.")


def assert_rendered_as_in_full(renderer, histories):
    """Returns the messages that were rendered turn by turn, as a share of those in all the histories."""
    rendered = None
    in_turns = 0
    in_full = 0
    for history in histories:
        renderer.messages = 0
        rendered = incremental.render(renderer, history, NOW, rendered)
        in_turns += renderer.messages
        in_full += len(history)
        assert rendered.prompt == renderer.prompt(history, NOW)
    assert renderer.allows_shortcuts
    return in_turns / in_full


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_prompt_of_a_long_conversation_is_what_the_template_renders_in_full(name):
    renderer = CountingRenderer(tokenizer_for(name))
    assert_rendered_as_in_full(renderer, chat(40))
    if not name.startswith("llama3_"):  # These refuse two calls in one reply.
        assert_rendered_as_in_full(renderer, agent(70, seed=0))


@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize("same_words", [False, True])
def test_most_of_a_long_conversation_is_not_rendered_again(arguments, same_words):
    renderer = CountingRenderer(tokenizer_for("qwen3"), arguments)
    assert assert_rendered_as_in_full(renderer, chat(100, same_words)) < 0.25


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"),
        CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.revindex }}"),
        CHATML.replace("in messages", "in messages[-21:]"),
        CHATML.replace("in messages", "in messages[-keep:]"),
        CHATML.replace("{{ m.content }}", "{{ m.content if loop.revindex < 9 else 'old' }}"),
        CHATML.replace("{{ m.content }}", "{{ m.content }}{{ '!' if loop.index is divisibleby 7 }}"),
        "{{ messages | length }} messages" + CHATML,
        "{{ messages[-1].content }}" + CHATML,
        CHATML + "{{ 'Hurry.' if messages | length > 15 }}",
    ],
)
def test_a_template_that_counts_messages_gives_the_same_prompts(template):
    assert_rendered_as_in_full(CountingRenderer(make_tokenizer(template), {"keep": 11}), chat(70))


def test_a_template_that_defeats_the_shortcut_is_found_out_and_loses_it(caplog):
    template = CHATML + "{{ 'Hurry.' if messages | length > 'aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa' | length }}"
    renderer = Renderer(make_tokenizer(template))
    rendered = None
    for history in chat(40):
        rendered = incremental.render(renderer, history, NOW, rendered)
    assert rendered.prompt.text.endswith("Hurry.")
    assert not renderer.allows_shortcuts
    assert "each turn renders all messages" in caplog.text


def random_text(generator, words):
    pieces = ["the", "then", "hen", "a", "aaaaaaa", "1234567", " ", " ", "  ", "\n", "\n\n", "é", "語", "<|im_end|>"]
    return "".join(generator.choices(pieces, k=words))


@pytest.mark.parametrize(
    ("model", "trainer", "splitter"),
    [
        (models.BPE, trainers.BpeTrainer, pre_tokenizers.ByteLevel(add_prefix_space=False)),
        (models.BPE, trainers.BpeTrainer, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
        (models.Unigram, trainers.UnigramTrainer, pre_tokenizers.Metaspace()),
    ],
)
def test_a_text_that_changes_at_its_end_gets_the_tokenizers_own_ids(model, trainer, splitter):
    generator = random.Random(0)
    backend = Tokenizer(model())
    backend.pre_tokenizer = splitter
    corpus = [random_text(generator, 50) for _ in range(100)]
    backend.train_from_iterator(corpus, trainer(vocab_size=200, special_tokens=["<|im_end|>"], show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHATML)
    renderer = CountingRenderer(tokenizer)

    text = random_text(generator, 500)
    encoded = None
    in_full = 0
    for turn in range(150):
        long_run = generator.choice("a1 ") * 301 if turn % 30 == 0 else ""
        text = text[: -generator.randint(1, 30)] + long_run + random_text(generator, 20)
        encoded = incremental.encode(renderer, text, encoded)
        assert encoded.ids.tolist() == tokenizer.encode(text, add_special_tokens=False)
        in_full += len(text)
    assert renderer.characters < 0.25 * in_full
