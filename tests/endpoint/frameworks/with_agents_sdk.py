"""An agent of the OpenAI Agents SDK, which speaks the Responses API."""

import json

from agents import Agent, Runner, function_tool


@function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


result = Runner.run_sync(Agent(name="adder", instructions="Use the tool.", tools=[add]), "What is 20 + 22?")
print(json.dumps({"reward": float(result.final_output == "It is 42.")}))
