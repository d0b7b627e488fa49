"""An ordinary OpenAI script: it asks for a sum, gives one hint after a wrong answer, and prints how well that went."""

import json
import random
import re
import sys

from openai import OpenAI

# Seeds from this one on are those of rlray's evaluations. A quarter of the sums is only ever asked there.
FIRST_EVAL_SEED = 2**30
PAIRS = [(a, b) for a in range(1, 21) for b in range(1, 10)]
HELD_OUT = [pair for pair in PAIRS if random.Random(f"{sorted(pair)}").random() < 0.25]
TRAINING = [pair for pair in PAIRS if pair not in HELD_OUT]


def play(seed: int) -> dict[str, float]:
    a, b = HELD_OUT[seed % len(HELD_OUT)] if seed >= FIRST_EVAL_SEED else random.Random(seed).choice(TRAINING)
    question = f"{a} + {b} = ?"
    messages = [
        {"role": "system", "content": "Reply with a number only. Do not use any words."},
        {"role": "user", "content": question},
    ]
    client = OpenAI()
    partial_credit = 0.0
    for full_credit in (1.0, 0.6):
        reply = client.chat.completions.create(model="any", messages=messages).choices[0].message
        number = re.fullmatch(r"\s*([0-9]{1,6})\.?\s*", reply.content)
        hint = "Number only."
        if number:
            error = int(number[1]) - (a + b)
            if error == 0:
                return {"reward": full_credit, "solved": 1}
            # A wrong number earns a little, which gives a model that answers in prose a first thing to learn.
            partial_credit += max(0.05, 0.16 - 0.01 * abs(error))
            hint = "Too high." if error > 0 else "Too low."
        messages += [reply, {"role": "user", "content": f"{hint} {question}"}]
    return {"reward": partial_credit, "solved": 0}


print(json.dumps(play(json.load(sys.stdin)["seed"])))
