"""What the tasks that train on their own completions share: rows of prompts, and the settings of sampling."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

import pydantic
from typing_extensions import override

from truestep.config.fields import Count, Natural, NonNegative, Positive, setting
from truestep.config.job import TemplateSettings
from truestep.data.columns import Schema, UnclearTask, choose_prompt
from truestep.data.example import Example
from truestep.data.readers.table import Table, Tally, fold, listing
from truestep.data.store.token_store import TokenStore
from truestep.data.text.records import Record
from truestep.errors import UsageError
from truestep.tasks.base import Match, Task
from truestep.tasks.mismatches import Mismatch
from truestep.tasks.rollouts.functions import Function, load_function, name_of
from truestep.tasks.rollouts.prompts import PromptEncoder, read_row
from truestep.tasks.rollouts.tools import schema_of
from truestep.tasks.survey import Scan, Survey


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutSettings(TemplateSettings):
    """Rollouts."""

    # The fields have no defaults of their own, or every other task would record them.
    defaults: ClassVar[dict[str, Any]] = {
        "max_completion_length": 512,
        "temperature": 1.0,
        "top_p": 1.0,
        "top_k": 0,
        "ds3_gather_for_generation": True,
        "function_timeout": 120.0,
        "max_rollouts_megabytes": 100.0,
    }

    prompt_column: str | None = setting(None, "The prompt's column.")
    max_completion_length: Count | None = setting(None, "Tokens in a completion at most. Default: 512.")
    temperature: Positive | None = setting(None, "Divides the logits, in sampling and in the loss. Default: 1.")
    top_p: Annotated[float, pydantic.Field(gt=0, le=1)] | None = setting(
        None, "Sample from the likeliest tokens that have this much probability together. Default: 1."
    )
    top_k: Natural | None = setting(None, "Sample from so many of the likeliest tokens. Default: 0, which is all.")
    tools: tuple[Function, ...] | None = setting(None, "Python functions that the model may call, as FILE.py:NAME.")
    max_tool_calling_iterations: Count | None = setting(
        None, "Turns with tool calls that are answered. Default: as many as the completion has room for."
    )
    function_timeout: Positive | None = setting(
        None, "Seconds that a tool, or a reward function on one prompt's completions, may take. Default: 120."
    )
    ds3_gather_for_generation: bool | None = setting(
        None, "Under ZeRO-3 and FSDP, hold the whole weights while generating. false is far slower. Default: true."
    )
    max_rollouts_megabytes: NonNegative | None = setting(
        None, "Past this size, rollouts.jsonl loses its older half. 0 writes none. Default: 100."
    )

    @override
    def _check(self) -> None:
        if self.max_tool_calling_iterations and not self.tools:
            raise UsageError("--max_tool_calling_iterations needs --tools. Give those, or drop it.")
        if self.tools and self.use_chat_template is False:
            raise UsageError("--tools are called through the chat template. Drop --use_chat_template false.")

    def resolved(self) -> Any:
        return dataclasses.replace(self, **{k: v for k, v in self.defaults.items() if getattr(self, k) is None})

    def recipe(self) -> dict[str, Any]:
        """The settings that decide what is learned. A function counts by its name, so that it may be mended."""
        others = {"function_timeout", "ds3_gather_for_generation", "max_rollouts_megabytes", "num_generations_eval"}
        others |= {"prompt_column", "use_chat_template", "ref_model", "teacher_model_name_or_path"}

        def recorded(value: Any) -> Any:
            if isinstance(value, tuple):
                return list(map(recorded, value))
            return name_of(value) if isinstance(value, str) else value

        return {name: recorded(value) for name, value in vars(self.resolved()).items() if name not in others}


class PromptTask(Task):
    encoder_class = PromptEncoder
    shares_prefixes = keeps_rows_whole = needs_decoder = True
    learning_rate = 1e-6  # TRL's default

    @override
    def read_model(self, config: Any, revision: str | None) -> None:
        self.model_settings = [schema_of(load_function(name, "--tools")) for name in self.settings.tools or ()]

    @override
    def refuse_unless_named(self, table: Table, mismatch: Mismatch | None) -> list[str]:
        """--task is how these tasks are always chosen, so it is no consent to questions without their images."""
        if mismatch and mismatch.is_media:
            mismatch = Mismatch(
                mismatch.cause, f"{self.name} reads no images. For the text alone, remove that column", True
            )
        return super().refuse_unless_named(table, mismatch)

    @override
    def match(self, table: Table) -> Match:
        return Match()  # any rows with a prompt would do, so only flags choose such a task

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        stated = [*filter(None, [self.settings.prompt_column]), *self.data.text_columns]
        if len(stated) > 1:
            raise UsageError(f"{self.name} reads one column for the prompt. Name it with --prompt_column alone.")
        if (schema := choose_prompt(table, *stated)) is None:
            raise UnclearTask(f"{table.name}: which of {listing(table.columns)} is the prompt? Give --prompt_column.")
        # A column named prompt is whole: a column beside it may hold what the model must not see.
        if fold(schema.inputs[0]) == "prompt":
            schema.extras.pop("context", None)
        return schema

    @override
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        return (Record(row, read_row(row, schema, tally), number) for number, row in enumerate(table))

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Any) -> Iterator[Example]:
        room = self.settings.resolved().max_completion_length
        return encoder.prompts_of(survey.records(), scan.table.columns, self.model_settings or None, room)

    @override
    def labelled_tokens(self, store: TokenStore) -> None:
        return None

    @override
    def shown_target(self, example: Example, facts: Mapping[str, Any]) -> Any:
        return "what the model writes next"

    @override
    def column_flags(self, schema: Schema) -> dict[str, Any]:
        return {"prompt_column": schema.inputs[0], **self.settings.defaults}
