"""A tagger's rows for `truestep predict`: entities with their places in a text, or a tag for each given word."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from tokenizers import Regex, pre_tokenizers
from torch import Tensor
from typing_extensions import override

from truestep.data.columns import Schema, as_list, choose_text_columns
from truestep.data.example import IGNORED, Example
from truestep.data.readers.table import Row, Table, Tally, excerpt
from truestep.data.text.records import Record, read_input
from truestep.errors import UsageError
from truestep.inference.predictor import Predictor
from truestep.inference.settings import PredictSettings
from truestep.models.kinds import TAGGER
from truestep.models.positions import resolve_max_length
from truestep.tasks.token_classification import rows
from truestep.tasks.token_classification.path import WordPath
from truestep.tasks.token_classification.tags import TagSet
from truestep.tasks.token_classification.windows import WordEncoder

# As most tagged corpora do: a punctuation mark is a word, and so is a Chinese character.
_WORDS = pre_tokenizers.Sequence(
    [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(r"\p{Han}"), "isolated")]
)


class TagPredictor(Predictor):
    model_kind, path_class, encoder_class = TAGGER, WordPath, WordEncoder
    reads_word_lines, value_type = True, object

    def __init__(self, config: Any, table: Table, settings: PredictSettings, notify: Callable[[str], None]) -> None:
        self._tags, self._notify = TagSet([str(name) for _, name in sorted(config.id2label.items())]), notify
        self._tags.require_library("Finding entities")
        column = rows.word_column(table, settings.text_columns) or choose_text_columns(table, ())[0]
        first = next(iter(table), None)
        has_words = settings.label_column or (first and as_list(first.values.get(column)) is not None)
        self.schema = Schema("words" if has_words else "texts", (column,))
        self.columns = ["prediction", "entities"] if has_words else ["entities"]
        self._true: list[list[int]] = []
        if has_words and (tags := rows.tag_column(table, settings.label_column, column)):
            try:
                self._true = [self._true_tags(row, tags, table.class_names.get(tags)) for row in table]
            except UsageError as error:
                if settings.label_column is not None:  # tags that nobody asked for do not stop the job
                    raise
                notify(f"No metrics: {error}")

    def _true_tags(self, row: Row, column: str, declared: list[str] | None) -> list[Any]:
        tags = rows.read_tags(row, column, len(rows.read_words(row, self.schema.inputs[0])), declared)
        if None in (indices := list(map(self._tags.index, tags))):
            raise row.error(f"the model has no tag {excerpt(tags[indices.index(None)])}. Correct it.")
        return indices

    @override
    def longest_row(self, config: Any, tokenizer: Any) -> int:
        return resolve_max_length(None, config, tokenizer)  # a longer sentence is split into windows

    @override
    def record(self, row: Row, tally: Tally) -> Record:
        """The content is the words, and the target the text and each word's place in it."""
        if self.schema.kind == "words":
            words = rows.read_words(row, self.schema.inputs[0])
            starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
            places = [(start, start + len(word)) for word, start in zip(words, starts, strict=False)]
            return Record(row, words, (" ".join(words), places))
        (text,) = read_input(row, self.schema, tally)  # type: ignore[misc]
        places = [place for _, place in _WORDS.pre_tokenize_str(text)]
        return Record(row, tuple(text[start:end] for start, end in places), (text, places))

    @override
    def examples_by_row(self, records: Iterable[Record], encoder: Any) -> Iterator[list[Example]]:
        # A row without words is run all the same, and `read_rows` drops its tag.
        sentences = ((record.row, record.content or (".",)) for record in records)
        return encoder.sentences(Record(row, words, [0] * len(words)) for row, words in sentences)

    @override
    def logit_rows(self, example: Example) -> int:
        return int(np.count_nonzero(example.labels != IGNORED))

    @override
    def read_rows(self, records: Sequence[Record], logits: list[Tensor]) -> Iterator[tuple[list[Any], Any]]:
        for record, own in zip(records, logits, strict=True):
            text, places = record.target
            scores, tags = (each[: len(places)].tolist() for each in own.double().softmax(-1).max(-1))
            entities = []
            for kind, first, stop in self._tags.entities(tags):
                start, end, score = places[first][0], places[stop - 1][1], sum(scores[first:stop]) / (stop - first)
                entity = {"entity_group": kind, "score": round(score, 6), "word": text[start:end]}
                entities.append(entity | {"start": start, "end": end})
            names = [[self._tags.names[tag] for tag in tags]] if self.schema.kind == "words" else []
            yield [*names, entities], tags if self._true else 0

    @override
    def metrics(self, values: np.ndarray) -> dict[str, float]:
        if not any(self._true):
            return {}
        self._notify(self._tags.note)
        return self._tags.scores(self._true, values.tolist()) | {"samples": len(values)}
