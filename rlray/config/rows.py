"""The keys of `env` that take tasks from a dataset's rows."""

import re
from typing import ClassVar, Self

from pydantic import Field, field_validator, model_validator

from rlray.config.section import Section

PLACEHOLDER = re.compile(r"\{\{ *([^{}\s][^{}]*?) *\}\}")


def is_hub(source: str) -> bool:
    """Any other source of rows is a local file, folder or glob."""
    return source.startswith("hf://")


class RowSettings(Section):
    """Tasks from rows. A dataset needs them. Any other kind of `env` plays seeds when it has no `path`."""

    needs_prompt: ClassVar[bool] = False

    path: str | None = Field(None, min_length=1)
    """A JSONL, JSON, CSV, TSV or Parquet file, a folder, a glob, or `hf://datasets/OWNER/NAME[/SUBSET]/SPLIT`."""
    prompt_column: str = "prompt"
    """The column with the prompt: text, a list of messages, or a list of token ids. Only a dataset must have one."""
    prompt_template: str | None = None
    """Builds the prompt from columns, each written as `{{name}}`. `{{prompt}}` stands for `prompt_column`."""
    eval_path: str | None = None
    """Evaluation tasks, in any form that `path` takes."""
    holdout: float = Field(0, ge=0, lt=1)
    """The share of `path` that is kept out of training, for evaluation."""

    @field_validator("prompt_template")
    @classmethod
    def _names_a_column(cls, template: str | None) -> str | None:
        if template is not None and not PLACEHOLDER.search(template):
            raise ValueError("it names no column. Write one in double braces, as in {{question}}")
        if template is not None and re.search(r"\\boxed\{\{(?!\{)", template):  # It could give the answer away.
            raise ValueError(r"double braces stand for a column's value. Write \boxed{} with single ones")
        return template

    @model_validator(mode="after")
    def _rows_to_read(self) -> Self:
        if self.eval_path and self.holdout:
            raise ValueError("give eval_path or holdout, not both (eval_path=null removes a recipe's own)")
        for name, field in RowSettings.model_fields.items():
            if self.path is None and vars(self)[name] != field.default:
                raise ValueError(f"{name} needs a path")
        return self

    @property
    def has_held_out(self) -> bool:
        return self.path is None or bool(self.eval_path or self.holdout)
