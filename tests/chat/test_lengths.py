"""Finding the prompts of a dataset that are too long, or that the template refuses."""

import random

import pytest

from rlray.chat.lengths import PromptLimits, safe_bytes
from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message, assistant, system, user
from tests.chat.families import tokenizer_for
from tests.tiny import CHATML, make_tokenizer

PRINTS_TWICE = CHATML.replace("{{ m.content }}", "{{ m.content }} {{ m.content }}")


def unplayable(renderer, context, prompts):
    limits = PromptLimits(renderer, context)
    problems = [(label, limits.problem(prompt)) for label, prompt in prompts]
    return [(label, problem) for label, problem in problems if problem]


@pytest.mark.parametrize("tokenizer", [tokenizer_for("gemma"), tokenizer_for("llama3_2"), make_tokenizer(PRINTS_TWICE)])
def test_the_byte_count_shortcut_finds_what_tokenizing_every_prompt_finds(tokenizer):
    renderer = Renderer(tokenizer)
    rng = random.Random(0)
    context = 400
    openings = [[], [system("hi" * 100)], [user("a"), assistant("b" * 50)]]
    prompts = []
    for repeats in range(1, 400):
        opening = rng.choice(openings)
        word = rng.choice(["a", "hi", "語"])
        prompts.append(History([*opening, user(word * repeats)]))
    for length in (context - 1, context):
        prompts.append(History([Message("user", "", extra={"token_ids": [5] * length})]))

    too_long = [index for index, prompt in enumerate(prompts) if len(renderer.token_ids(prompt)) >= context]
    reasons = dict(unplayable(renderer, context, enumerate(prompts)))
    assert 0 < len(too_long) < len(prompts)
    assert list(reasons) == too_long
    assert reasons[len(prompts) - 1] == "the prompt has 400 tokens, and the context holds 400"


def test_prompts_that_surely_fit_are_not_tokenized(monkeypatch):
    renderer = Renderer(make_tokenizer())
    token_ids = renderer.token_ids
    tokenized = []

    def recording_token_ids(history):
        tokenized.append(history)
        return token_ids(history)

    monkeypatch.setattr(renderer, "token_ids", recording_token_ids)
    # The system prompt fits in tokens, but not in bytes.
    prompts = [History([system("hi" * 300), user(f"question {index}")]) for index in range(1000)]
    assert list(unplayable(renderer, 512, enumerate(prompts))) == []
    assert len(tokenized) == 2
    template_tokens = len(token_ids(History([user("")])))
    assert 450 < safe_bytes(renderer, 512) < 512 - template_tokens


def test_a_prompt_that_the_template_refuses_is_found_however_short_it_is():
    prompts = [History([user("a")]), History([assistant("a"), user("b")])]
    ((index, reason),) = unplayable(Renderer(tokenizer_for("gemma3")), 512, enumerate(prompts))
    assert index == 1
    assert "must alternate" in reason
