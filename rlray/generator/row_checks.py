"""Goes through a dataset's rows, and finds those that the model or the reward would not get as they were meant."""

import re
from collections.abc import Iterable

from rlray.chat.lengths import PromptLimits
from rlray.chat.renderer import Renderer, Schemas
from rlray.config import DatasetConfig, DemonstrationsConfig
from rlray.data.history import History
from rlray.data.roles import ROLES
from rlray.data.task import PreflightTask
from rlray.envs.base import row_prompt
from rlray.envs.demonstrations import DemonstrationReader
from rlray.errors import TaskError
from rlray.rewards.references import References

# The most rows that are listed for one kind of problem.
MAX_LISTED = 10
# The reward is tried on the prefills of this many rows.
MAX_PREFILLS = 8
# How the templates of well-known families begin. A dataset may have been rendered for another model.
_RENDERED = re.compile(
    r"\s*(?:<s>\s*|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<\uff5cbegin[^<>]+>|\[gMASK\]<sop>)?"
    r"(?:<\|im_start\|>[a-z]+\n|<\|start_header_id\|>|<start_of_turn>[a-z]+\n|\[INST\]|<\|(?:user|system)\|>"
    r"|<\uff5cUser\uff5c>|<\|start\|>[a-z]+<\|message\|>)"
)


class _Listing:
    """Lines about rows, of which the first few are kept."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._count = 0

    def add(self, line: str) -> None:
        self._count += 1
        if len(self._lines) < MAX_LISTED:
            self._lines.append(line)

    def lines(self) -> list[str]:
        more = self._count - len(self._lines)
        return [*self._lines, f"... and {more} more"] if more else list(self._lines)


class RowChecks:
    def __init__(
        self,
        env: DatasetConfig,
        renderer: Renderer,
        context: int,
        tools: Schemas,
        check_references: bool,
        reader: DemonstrationReader | None = None,
    ) -> None:
        """`tools` are those of `env.tools`."""
        self.with_prefill: list[PreflightTask] = []
        """The first few rows that end with an assistant message."""
        self._env = env
        self._renderer = renderer
        self._limits = PromptLimits(renderer, context)
        self._tools = tools
        self._reader = reader
        self._references = References(env) if check_references else None
        self._unplayable = _Listing()
        self._unscorable = _Listing()
        self._rendered: str | None = None
        self._warnings: dict[str, str] = {}
        """By kind, the warning about the first row of that kind."""

    def check(self, rows: Iterable[PreflightTask]) -> None:
        for row in rows:
            prompt = row_prompt(row.task, self._env, self._tools)
            prompt.tools += self._tools
            problem = self._limits.problem(prompt, row.task.chat_arguments) or self._demonstration_problem(row)
            if problem:
                self._unplayable.add(f"{row.where}: {problem}")
            else:
                self._check_messages(row, prompt)
                self._check_demonstration(row)
            problem = self._references.problem(row.task.payload) if self._references else None
            if problem:
                self._unscorable.add(f"{row.where}: {problem}")
            if prompt.unfinished_reply and len(self.with_prefill) < MAX_PREFILLS:
                self.with_prefill.append(row)

    def problems(self) -> list[str]:
        """What stops the run. A run that was begun under the first release's rules goes on."""
        if self._env.row_rules == 1 and not self._limits.found_too_long:
            return []
        problems = [self._rendered] if self._rendered else []
        if self._unplayable.lines() and not self._env.skip_unplayable:
            problems += [*self._unplayable.lines(), "To train without such tasks, set env.skip_unplayable=true."]
        return problems

    def warnings(self) -> list[str]:
        warnings = list(self._warnings.values())
        set_aside = self._unscorable.lines()
        if not self.problems():
            set_aside = self._unplayable.lines() + set_aside
            warnings += [self._rendered] if self._rendered else []
        if set_aside:
            warnings.append("\n".join(["These tasks will be set aside:", *set_aside]))
        return warnings

    def _demonstration_problem(self, row: PreflightTask) -> str | None:
        if self._reader is None or not isinstance(self._env, DemonstrationsConfig):
            return None
        try:
            self._reader.read(row.task, self._env, self._tools)
        except TaskError as error:
            return str(error)
        return None

    def _check_messages(self, row: PreflightTask, prompt: History) -> None:
        renderer = self._renderer
        for name in row.task.chat_arguments:
            if not renderer.template_names(name):
                self._warn(name, row, f"chat_template_kwargs.{name} has no effect: the chat template does not use it.")
        for message in prompt:
            if message.role not in ROLES and not renderer.template_names(message.role):
                self._warn(
                    "role", row, f"the chat template knows no role {message.role!r:.40}, and prints it as it is."
                )
            if message.role == "user" and not renderer.is_plain and self._is_rendered(message.content):
                self._rendered = self._rendered or (
                    f"{row.where}: the prompt already holds a chat template, and would get it twice. Give the plain "
                    "messages, or set chat.template=plain to use such prompts as they are."
                )
                return
            token = renderer.special_tokens.spelled_in(message)
            if token:
                self._warn(
                    "token",
                    row,
                    f"the prompt spells the special token {token}, which the model will read as plain text. "
                    "If the token is meant, set env.special_tokens=true.",
                )

    def _check_demonstration(self, row: PreflightTask) -> None:
        if self._env.special_tokens:
            return
        for message in History.from_dicts(row.task.demonstration):
            token = self._renderer.special_tokens.spelled_in(message)
            if token and message.role == "assistant":
                self._warn(
                    "reply",
                    row,
                    f"a reply spells the special token {token}, which the model will learn as plain text. "
                    "Remove it, or set env.special_tokens=true.",
                )

    def _is_rendered(self, text: str) -> bool:
        opening = self._renderer.generation_prompt
        return bool(_RENDERED.match(text) or (opening and text.rstrip().endswith(opening)))

    def _warn(self, kind: str, row: PreflightTask, warning: str) -> None:
        if kind not in self._warnings and len(self._warnings) < MAX_LISTED:
            self._warnings[kind] = f"{row.where}: {warning}"
