"""The four roles that chat templates know, and the other names that datasets and APIs give them."""

ROLES = frozenset({"system", "user", "assistant", "tool"})
_ALIASES = {
    "developer": "system",
    "human": "user",
    "prompter": "user",
    "ai": "assistant",
    "bot": "assistant",
    "chatbot": "assistant",
    "chatgpt": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
    "observation": "tool",
    "tool_response": "tool",
}


def standard_role(role: str) -> str:
    """The standard name of a role, whatever its case. An unknown role stays as it is, since a template may know it."""
    name = role.strip().lower()
    return name if name in ROLES else _ALIASES.get(name, role)
