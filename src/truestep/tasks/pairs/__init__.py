"""What the tasks that learn from preferences share: rows of a prompt, a chosen answer and a rejected one."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from typing_extensions import override

from truestep.config.fields import setting
from truestep.config.job import TemplateSettings
from truestep.data.columns import Schema
from truestep.data.example import Example
from truestep.data.readers.table import Table, Tally
from truestep.data.text.records import Record
from truestep.errors import UsageError
from truestep.tasks.base import Task
from truestep.tasks.pairs.rows import pair_schema, read_pair
from truestep.tasks.pairs.sequences import sequences_of
from truestep.tasks.survey import Scan, Survey, count_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairSettings(TemplateSettings):
    """Preferences."""

    prompt_column: str | None = setting(None, "The prompt's column.")
    chosen_column: str | None = setting(None, "The better answer's column.")
    rejected_column: str | None = setting(None, "The worse answer's column.")


class PairTask(Task):
    settings_class = PairSettings
    shares_prefixes = keeps_rows_whole = True

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        own, texts = self.settings, self.data.text_columns
        if len(texts) > 1 or (texts and own.prompt_column):
            raise UsageError(
                f"{self.name} reads one column for the prompt. Name the answers with --chosen_column and "
                "--rejected_column, and the prompt with --prompt_column."
            )
        return pair_schema(table, texts, own.prompt_column, own.chosen_column, own.rejected_column)

    @override
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        return (Record(row, read_pair(row, schema, tally)) for row in table)

    @override
    def survey(self, scan: Scan) -> Survey:
        are_ties: set[bool] = set()
        found = count_rows(scan, self.records, lambda _, record: are_ties.add(record.content[0] == record.content[1]))
        if are_ties == {True}:
            raise UsageError(
                f"{scan.table.name}: the two answers are the same in every row, so there is nothing to prefer. "
                "Check --chosen_column and --rejected_column."
            )
        return found

    @override
    def column_flags(self, schema: Schema) -> dict[str, Any]:
        flags = ("prompt_column", "chosen_column", "rejected_column")
        return dict(zip(flags[-len(schema.inputs) :], schema.inputs, strict=True))

    @override
    def shown_text(self, example: Example, facts: Mapping[str, Any], tokenizer: Any) -> list[tuple[str, bool]]:
        stretches: list[tuple[str, bool]] = []
        for heading, sequence in zip(("(chosen)\n", "\n\n(rejected)\n"), sequences_of(example), strict=True):
            stretches += [(heading, False), *super().shown_text(sequence, facts, tokenizer)]
        return stretches
