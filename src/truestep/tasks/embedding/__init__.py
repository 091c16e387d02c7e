"""An embedding model: texts that belong together get vectors that point the same way."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from typing_extensions import override

from truestep.config.fields import Positive, setting
from truestep.config.job import TaskSettings
from truestep.data import columns
from truestep.data.columns import Schema
from truestep.data.example import Example
from truestep.data.readers.table import Table, Tally
from truestep.data.text.encode import Encoder
from truestep.data.text.records import Record
from truestep.tasks.base import Certainty, Match, Task
from truestep.tasks.embedding.rows import ANCHORS, POSITIVES, choose_columns, holds_texts, read_row
from truestep.tasks.pairs.sequences import encoded, joined, sequences_of
from truestep.tasks.survey import Scan, Survey


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbeddingSettings(TaskSettings):
    """Embedding models."""

    similarity_scale: Positive = setting(20.0, "What a cosine is multiplied by in the loss.")
    score_column: str | None = setting(None, "The column that says how alike a pair's texts are.")


class Embedding(Task):
    name = "embedding"
    needs = "--task embedding for texts that belong together"
    settings_class = EmbeddingSettings
    trial = "truestep.tasks.embedding.trial:EmbeddingTrial"
    predictor = "truestep.tasks.embedding.predictor:EmbeddingPredictor"

    @override
    def match(self, table: Table) -> Match:
        anchor, positive = columns.named(table, ANCHORS), columns.named(table, POSITIVES)
        if anchor and positive and not self.data.text_columns and holds_texts(table, positive):
            return Match(Certainty.LIKELY, f"the columns {anchor!r} and {positive!r}")
        return Match()

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        return choose_columns(
            table, self.data.text_columns, self.settings.score_column, finds_marks=not self.has_former_defaults
        )

    @override
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        return (read_row(row, schema, tally) for row in table)

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Encoder) -> Iterator[Example]:
        encoder.corrections = None  # the first release had no such task
        for record, sequences in encoded(survey.records(), encoder.texts):
            yield dataclasses.replace(joined(sequences), target=record.target)

    @override
    def column_flags(self, schema: Schema) -> dict[str, Any]:
        return super().column_flags(schema) | {"score_column": schema.target}

    @override
    def shown_text(self, example: Example, facts: Mapping[str, Any], tokenizer: Any) -> list[tuple[str, bool]]:
        texts = sequences_of(example)
        roles = ["anchor", "positive"] if example.target is None else ["first", "second"]
        roles += [f"negative {number}" for number in range(1, len(texts) - 1)]
        parts = (f"({role})\n{tokenizer.decode(text.input_ids)}" for role, text in zip(roles, texts, strict=True))
        return [("\n\n".join(parts), False)]

    @override
    def shown_target(self, example: Example, facts: Mapping[str, Any]) -> Any:
        return "the positive is the nearest of all in the step" if example.target is None else example.target
