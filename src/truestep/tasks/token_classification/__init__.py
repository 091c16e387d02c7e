"""Token classification: a tag for each word, such as a named entity's or a part of speech."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from typing_extensions import override

from truestep.config.fields import setting
from truestep.config.job import TaskSettings
from truestep.data import columns
from truestep.data.columns import Schema, UnclearTask
from truestep.data.example import IGNORED, Example
from truestep.data.readers import names
from truestep.data.readers.conll import SPAN_TAG, are_spans
from truestep.data.readers.table import Row, Table, Tally, excerpt, listing
from truestep.data.text.records import Record
from truestep.errors import UsageError
from truestep.models.kinds import TAGGER
from truestep.tasks.base import Certainty, Match, Task
from truestep.tasks.mismatches import Mismatch
from truestep.tasks.survey import Scan, Survey, count_rows
from truestep.tasks.token_classification import rows
from truestep.tasks.token_classification.tags import TagSet, tag_names
from truestep.tasks.token_classification.windows import WordEncoder

_MOST_TAGS = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaggingSettings(TaskSettings):
    """Token classification."""

    label_column: str | None = setting(None, "The label's column.")


class TokenClassification(Task):
    name = "token-classification"
    needs = "--task token-classification with --text_columns and --label_column to tag words"
    settings_class = TaggingSettings
    reads_word_lines = surveys_together = True
    encoder_class = WordEncoder
    trial = "truestep.tasks.token_classification.trial:TaggingTrial"
    predictor = "truestep.tasks.token_classification.predictor:TagPredictor"

    @override
    def match(self, table: Table) -> Match:
        if table.format == "conll":
            return Match(Certainty.CERTAIN, "tagged words")
        texts = self.data.text_columns
        words = None if table.documents or len(texts) > 1 else rows.word_column(table, texts)
        tags = words and rows.tag_column(table, self.settings.label_column, words)
        is_tagged = words and tags and rows.pair_up(table, words, tags)
        return Match(Certainty.CERTAIN, "tagged words") if is_tagged else Match()

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        words = rows.word_column(table, self.data.text_columns) or columns.named(table, (*names.WORDS, *names.TEXTS))
        tags = words and rows.tag_column(table, self.settings.label_column, words)
        if like and like.target in table.columns and words == like.inputs[0] and table.format != "conll":
            tags = like.target
        if not words or not tags:
            raise UnclearTask(
                f"{table.name}: which of {listing(table.columns)} are the words, and which their tags? "
                "Give --text_columns and --label_column."
            )
        return Schema("words", (words,), tags)

    @override
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        assert schema.target is not None
        for row in table:
            words = rows.read_words(row, schema.inputs[0])
            tags = rows.read_tags(row, schema.target, len(words), table.class_names.get(schema.target))
            if words:
                yield Record(row, words, tags)
            else:
                tally.add("skipped for having no words", row)

    @override
    def survey(self, scan: Scan) -> Survey:
        """The training data decides the tags, from all its rows whatever the limit."""
        counts, used, places = Counter[str](), Counter[str](), dict[str, Row]()

        def see(number: int, record: Record) -> None:
            counts.update(record.target)
            used.update(record.target if number <= (scan.limit or number) else ())
            places.update({tag: record.row for tag in record.target if tag not in places})
            if len(counts) > _MOST_TAGS:
                raise record.row.error(f"there are over {_MOST_TAGS:,} different tags. Check --label_column.")

        survey = count_rows(scan, self.records, see, past_limit=scan.training_facts is None)
        for other in scan.others:
            for record in self.records(other.table, other.schema, other.table.new_tally()):
                counts.update(record.target)
        tags = TagSet(scan.training_facts["names"] if scan.training_facts else self._decide(scan, counts))
        if unknown := [tag for tag in places if tags.index(tag) is None]:
            raise places[unknown[0]].error(
                f"the tag {excerpt(unknown[0])} is not among those learned, {listing(tags.names)}. "
                "Correct it, or add it to the training data."
            )
        if respelt := [tag for tag in places if tag not in tags.names]:
            survey.notes.append(f"read in another letter case: {listing(respelt, 5)}.")
        odd = [tag for tag in places if not SPAN_TAG.fullmatch(tag)]
        if odd and are_spans(places.keys() - set(odd)):
            place = places[odd[0]].where
            cause = f"the tag {excerpt(odd[0])}, first at {place}, is not of the others' form, such as B-PER"
            if scan.training and not self.has_former_defaults:
                remedy = "Correct it, or remove its line if that is a title or a header"
                survey.notes += self.refuse_unless_named(scan.table, Mismatch(cause, remedy))
            else:
                survey.notes.append(f"Warning: {cause}.")
        if all(map(str.isdecimal, tags.names)) and not scan.training_facts:
            survey.notes.append(
                "Warning: the tags are numbers, which mark no entities. For their F1, use names: B-PER."
            )
        survey.facts, survey.shown = {"names": tags.names}, {"label_counts": tags.totals(used)}
        return survey

    def _decide(self, scan: Scan, counts: Counter[str]) -> list[str]:
        """A tagger keeps its own order if it has all the data's tags, and so its trained head."""
        if scan.config is not None and TAGGER.describes(scan.config):
            known = TagSet([str(name) for _, name in sorted(scan.config.id2label.items())])
            if not scan.training or all(known.index(tag) is not None for tag in counts):
                return known.names
        return scan.table.class_names.get(str(scan.schema.target)) or tag_names(counts)

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Any) -> Iterator[Example]:
        tags = TagSet(survey.facts["names"])
        if len(tags.names) < 2:
            raise UsageError(
                f"{scan.table.name}: every word has the tag {listing(tags.names)}, and a tagger needs two. "
                "Add sentences with the others, or check --label_column."
            )
        numbered = (Record(each.row, each.content, list(map(tags.index, each.target))) for each in survey.records())
        return itertools.chain.from_iterable(encoder.sentences(numbered))

    @override
    def weight(self, example: Example) -> int:
        return int(np.count_nonzero(example.labels != IGNORED))

    @override
    def column_flags(self, schema: Schema) -> dict[str, Any]:
        return super().column_flags(schema) | {"label_column": schema.target}

    @override
    def shown_text(self, example: Example, facts: Mapping[str, Any], tokenizer: Any) -> list[tuple[str, bool]]:
        """Shows each token, with the tag that it carries."""
        shown, labels = list[tuple[str, bool]](), example.labels.tolist()  # type: ignore[union-attr]
        for piece, label in zip(tokenizer.convert_ids_to_tokens(example.input_ids.tolist()), labels, strict=True):
            shown += [(f" {piece}" if shown else piece, False)]
            shown += [] if label == IGNORED else [(facts["names"][label], True)]
        return shown
