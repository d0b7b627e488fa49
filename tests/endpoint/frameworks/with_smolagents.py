"""A tool-calling agent of smolagents, which forces a call in every turn and writes its history anew."""

import json

from smolagents import OpenAIServerModel, ToolCallingAgent, tool


@tool
def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


answer = ToolCallingAgent([add], OpenAIServerModel("gpt-4o"), verbosity_level=0).run("What is 20 + 22?")
print(json.dumps({"reward": float(answer == "It is 42.")}))
