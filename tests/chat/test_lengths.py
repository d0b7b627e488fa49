import random

import pytest

from rlray.chat.lengths import safe_bytes, unplayable
from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message, assistant, system, user
from tests.chat.families import tokenizer_for
from tests.tiny import CHATML, make_tokenizer

TWICE = CHATML.replace("{{ m.content }}", "{{ m.content }} {{ m.content }}")


@pytest.mark.parametrize("tokenizer", [tokenizer_for("gemma"), tokenizer_for("llama3_2"), make_tokenizer(TWICE)])
def test_the_shortcut_finds_what_tokenizing_every_prompt_finds(tokenizer):
    chat, draw, context = Renderer(tokenizer), random.Random(0), 400
    starts = [[], [system("hi" * 100)], [user("a"), assistant("b" * 50)]]
    prompts = [History([*draw.choice(starts), user(draw.choice(["a", "hi", "語"]) * n)]) for n in range(1, 400)]
    prompts += [History([Message("user", "", extra={"token_ids": [5] * n})]) for n in (context - 1, context)]
    long = [index for index, prompt in enumerate(prompts) if len(chat.token_ids(prompt)) >= context]
    found = dict(unplayable(chat, context, enumerate(prompts)))
    assert list(found) == long and 0 < len(long) < len(prompts)
    assert found[len(prompts) - 1] == "the prompt has 400 tokens, and the context holds 400"


def test_prompts_that_surely_fit_are_not_tokenized(monkeypatch):
    chat, counted = Renderer(make_tokenizer()), []
    token_ids = chat.token_ids
    monkeypatch.setattr(chat, "token_ids", lambda history: counted.append(history) or token_ids(history))
    # The system prompt fits in tokens, but not in bytes.
    prompts = [History([system("hi" * 300), user(f"question {index}")]) for index in range(1000)]
    assert list(unplayable(chat, 512, enumerate(prompts))) == []
    assert len(counted) == 2
    assert 450 < safe_bytes(chat, 512) < 512 - len(token_ids(History([user("")])))


def test_a_prompt_that_the_template_refuses_is_found_however_short():
    prompts = [History([user("a")]), History([assistant("a"), user("b")])]
    ((index, reason),) = unplayable(Renderer(tokenizer_for("gemma3")), 512, enumerate(prompts))
    assert index == 1 and "must alternate" in reason
