"""A reply's thinking. In a History it stands between think tags before the answer, whatever the model's own format."""

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"


def split_think_block(content: str) -> tuple[str, str] | None:
    """Returns the thinking and the answer of a reply that opens with a think block, and None for any other reply.

    A block that is never closed leaves no answer.
    """
    content = content.lstrip()
    if not content.startswith(THINK_OPEN):
        return None
    thinking, _, answer = content.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    return thinking, answer


def after_thinking(text: str) -> str:
    """Returns what rewards and environments read: the text after the last think block.

    A block that is never closed hides the rest of the text. The opening tag may be missing, because the chat template
    may have written it.
    """
    _, closing_tag, rest = text.rpartition(THINK_CLOSE)
    if closing_tag:
        rest = rest.lstrip()
    return rest.partition(THINK_OPEN)[0]
