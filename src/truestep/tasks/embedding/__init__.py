"""An embedding model: texts that belong together get vectors that point the same way."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from typing_extensions import override

from truestep.config.fields import Positive, setting
from truestep.config.job import TaskSettings
from truestep.data import columns
from truestep.data.columns import Schema, UnclearTask
from truestep.data.example import Example
from truestep.data.readers import names
from truestep.data.readers.table import Table, Tally, listing
from truestep.data.text.encode import Encoder
from truestep.data.text.records import Record
from truestep.models.kinds import CLASSIFIER
from truestep.tasks.base import Certainty, Match, Task
from truestep.tasks.embedding.rows import ANCHORS, POSITIVES, choose_columns, holds_texts, read_rows
from truestep.tasks.pairs.sequences import encoded, joined, sequences_of
from truestep.tasks.survey import Scan, Survey

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # in the order of sentence-transformers' encode_document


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
    keeps_rows_whole = True

    @override
    def read_model(self, config: Any, revision: str | None) -> None:
        from truestep.tasks.embedding.pooling import Pooling

        self.model_settings = None if self.has_former_defaults else Pooling.of(config, revision, is_strict=False)

    @override
    def longest_row(self, limit: int, tokenizer: Any) -> int:
        """As much of a text as sentence-transformers gives the model."""
        return min(limit, (self.model_settings and self.model_settings.max_seq_length) or tokenizer.model_max_length)

    @override
    def match(self, table: Table) -> Match:
        anchor, positive = columns.named(table, ANCHORS), columns.named(table, POSITIVES)
        if anchor and positive and not self.data.text_columns and holds_texts(table, positive):
            return Match(Certainty.LIKELY, f"the columns {anchor!r} and {positive!r}")
        if self.model_settings and not (self.data.text_columns or CLASSIFIER.describes(self.config)):
            self._refuse_doubt(table)
        return Match()

    def _refuse_doubt(self, table: Table) -> None:
        """With an embedding model, rows that another task would take may well be meant for this one."""
        label = columns.choose_label_column(table, None, ())
        is_scored = label and label == columns.named(table, ["score"])
        pairs = [*names.TEXT_PAIRS, *itertools.product(names.QUERIES, names.TEXTS)] if is_scored else []
        pairs += [] if label else itertools.product(names.PROMPTS, names.COMPLETIONS)
        if found := next((own for pair in pairs if len(own := columns.all_named(table, pair)) == 2), None):
            other = "classification to score both texts in one pass" if is_scored else "sft to write the answers"
            raise UnclearTask(
                f"{table.name}: the model is an embedding model, and {listing(found)} may be texts for it to compare. "
                f"Give --task embedding for that, or --task {other}."
            )

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        return choose_columns(
            table, self.data.text_columns, self.settings.score_column, as_formerly=self.has_former_defaults
        )

    @override
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        roles = (("query",), _DOCUMENT_PROMPTS) if schema.target is None else ((), ())
        read = self.model_settings.as_read if self.model_settings else lambda text, _: text
        for row in table:
            for texts, score in read_rows(row, schema, tally, only_first=self.has_former_defaults):
                yield Record(row, [(read(text, roles[place > 0]),) for place, text in enumerate(texts)], score)

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Encoder) -> Iterator[Example]:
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
