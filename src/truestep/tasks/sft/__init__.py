"""Supervised fine-tuning: a language model that learns only the answers, or the assistant's turns."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from typing_extensions import override

from truestep.config.fields import setting
from truestep.config.job import TaskSettings, TemplateSettings
from truestep.data import columns
from truestep.data.columns import Schema, UnclearTask
from truestep.data.example import Example
from truestep.data.readers import names
from truestep.data.readers.table import Table, Tally, listing
from truestep.data.text.encode import Encoder
from truestep.data.text.records import Record, ends_unanswered, read_exchange, read_packed_tokens
from truestep.errors import UsageError
from truestep.tasks.base import Certainty, Match
from truestep.tasks.causal_lm import CausalLm
from truestep.tasks.pairs.rows import holds_pairs
from truestep.tasks.survey import Scan, Survey

_VERDICT = "verdict"  # among a schema's extras: KTO's column, which is false for a bad answer


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompletionSettings(TaskSettings):
    """SFT."""

    prompt_column: str | None = setting(None, "The prompt's column.")
    completion_column: str | None = setting(None, "The completion's column.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SftSettings(CompletionSettings, TemplateSettings):
    """SFT."""


class Sft(CausalLm):
    name = "sft"
    needs = "--prompt_column and --completion_column for SFT"
    settings_class = SftSettings
    trial = "truestep.tasks.sft.trial:SftTrial"
    takes_images = True
    reads_plain_text, takes_texts_too, keeps_rows_whole = False, True, True

    @override
    def match(self, table: Table) -> Match:
        found = self._answers_in(table)
        # Beside a rejected answer, they are a part of a preference.
        return Match(Certainty.FAIR, found.evidence) if found.certainty and holds_pairs(table) else found

    def _answers_in(self, table: Table) -> Match:
        if texts := self.data.text_columns:
            return Match(Certainty.SURE, "conversations") if columns.holds_conversations(table, texts[0]) else Match()
        if tokens := columns.token_schema(table, texts, per_token=True):
            has_labels = tokens.target in table.columns and columns.holds_lists(table, str(tokens.target))
            has_masks = columns.named(table, names.LOSS_MASKS) and not self.has_former_defaults
            return Match(Certainty.SURE, "labelled tokens") if has_labels or has_masks else Match()
        prompt = columns.choose_prompt(table)
        has_answers = prompt and (prompt.kind == "conversations" or columns.named(table, names.COMPLETIONS))
        return Match(Certainty.SURE, "answers") if has_answers else Match()

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        own, texts = self.settings, self.data.text_columns
        if like and self.takes_texts_too and columns.holds_documents(table):
            return Schema("documents", columns.choose_text_columns(table, ()))
        names_columns = own.prompt_column is not None or own.completion_column is not None
        if texts and names_columns:
            raise UsageError(
                "--text_columns does not go with --prompt_column or --completion_column. Drop one of them."
            )
        if len(texts) > 1:
            raise UsageError(f"{self.name} reads one of --text_columns, not a pair. Give one, or another --task.")
        if not names_columns and (tokens := columns.token_schema(table, texts, per_token=True)):
            return tokens
        schema = columns.choose_prompt(table, own.prompt_column, texts, converses=own.completion_column is None)
        completion = columns.named(table, names.COMPLETIONS)
        if schema is not None and schema.kind == "conversations":
            if self.has_former_defaults or not (completion and ends_unanswered(table, schema.inputs[0])):
                return schema
            schema = dataclasses.replace(schema, kind="completions")
        if own.completion_column is not None:
            completion = columns.find_column(table, own.completion_column, "completion_column")
        if schema is None or completion is None:
            raise UnclearTask(
                f"{table.name}: no conversation, or prompt and completion, among the columns {listing(table.columns)}. "
                "Give --prompt_column and --completion_column, or --text_columns for a column of conversations."
            )
        verdicts = [
            column
            for column in columns.all_named(table, ("kto_tag", "label"))
            if {str(value).lower() for value in columns.sample(table, column)} <= {"true", "false"}
        ]
        extras = schema.extras | ({_VERDICT: verdicts[0]} if verdicts else {})
        return dataclasses.replace(schema, target=completion, extras=extras)

    @override
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        if schema.kind == "documents":
            yield from super().records(table, schema, tally)
            return
        marks = [column for column in (schema.target, *map(schema.extras.get, names.LOSS_MASKS)) if column]
        for row in table:
            if schema.kind == "tokens":
                if all(row.values.get(column) is None for column in marks):
                    if set(marks) & set(table.columns) and not self.has_former_defaults:
                        raise row.error("the row has no labels, though others have. Fill them in, or remove it.")
                    tally.add("without labels, so that every token is learned", row)
                yield from read_packed_tokens(row, schema, tally)
            elif str(row.values.get(schema.extras.get(_VERDICT, ""))).lower() == "false":
                tally.add("left out, as it is marked as a bad answer", row)
            elif schema.target and not str(row.values.get(schema.target)).strip() and not self.has_former_defaults:
                tally.add("skipped for having no completion", row)
            else:
                yield Record(row, read_exchange(row, schema, tally))

    @override
    def column_flags(self, schema: Schema) -> dict[str, Any]:
        if schema.kind != "completions":
            return super().column_flags(schema)
        return {"prompt_column": schema.inputs[0], "completion_column": schema.target}

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Encoder) -> Iterator[Example]:
        if scan.schema.kind == "documents":
            return super().examples(scan, survey, encoder)
        records = survey.records()
        return encoder.tokens(records) if scan.schema.kind == "tokens" else encoder.exchanges(records, may_split=True)
