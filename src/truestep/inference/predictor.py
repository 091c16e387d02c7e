"""What a task gives `truestep predict`."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from truestep.data.columns import Schema, choose_label_column, choose_text_columns, token_schema
from truestep.data.example import Example
from truestep.data.readers.table import Row, Table, Tally
from truestep.data.text.encode import Encoder
from truestep.data.text.records import Record, read_input
from truestep.inference.settings import PredictSettings
from truestep.models.forward.paths import ForwardPath
from truestep.models.kinds import ModelKind
from truestep.models.positions import longest_readable


class Predictor:
    """Turns rows into examples, and logits into cells. By default a row is a text, a pair, or token ids."""

    model_kind: ClassVar[ModelKind]
    path_class: ClassVar[type[ForwardPath]]
    encoder_class: ClassVar[type[Encoder]] = Encoder
    reads_word_lines: ClassVar[bool] = False  # files with a word on each line, as in CoNLL
    value_type: ClassVar[type] = float  # the type of a row's value for `metrics`; `object` for lists of any length
    columns: list[str]  # the columns that the output adds to each row
    max_seq_length: int | None = None  # the model's own, where its files state one

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return cls.model_kind.describes(config)

    @classmethod
    def recognises_rows(cls, config: Any, table: Table) -> bool:
        """Whether the rows call for this predictor, where the model alone does not."""
        return False

    def __init__(self, config: Any, table: Table, settings: PredictSettings, notify: Callable[[str], None]) -> None:
        texts = settings.text_columns
        self.label_column = choose_label_column(table, settings.label_column, texts)
        schema = token_schema(table, texts) or Schema("texts", choose_text_columns(table, texts, self.label_column))
        self.schema = dataclasses.replace(schema, target=None)  # a row without a label is predicted too

    def longest_row(self, config: Any, tokenizer: Any) -> int:
        """The most tokens that the model reads of a row, unless --max_seq_length says otherwise."""
        return self.max_seq_length or longest_readable(config, tokenizer)

    def record(self, row: Row, tally: Tally) -> Record:
        """Checks a row, and returns what the model reads of it."""
        return Record(row, read_input(row, self.schema, tally))

    def examples(self, records: Iterable[Record], encoder: Encoder) -> Iterator[Example]:
        return (encoder.tokens if self.schema.kind == "tokens" else encoder.texts)(records)

    def read(self, logits: Tensor) -> Iterator[tuple[list[Any], Any]]:
        """For each example of a batch, the cells of `columns`, and a number for `metrics`."""
        raise NotImplementedError

    # Where a row is several examples, or an example has several rows of logits, these three replace the two above.

    def examples_by_row(self, records: Iterable[Record], encoder: Encoder) -> Iterator[list[Example]]:
        return ([example] for example in self.examples(records, encoder))

    def logit_rows(self, example: Example) -> int:
        return 1

    def read_rows(self, records: Sequence[Record], logits: list[Tensor]) -> Iterator[tuple[list[Any], Any]]:
        """Like `read`, but for whole rows. Each record's logits are those of its examples in turn."""
        return self.read(torch.cat(logits))

    def metrics(self, values: np.ndarray) -> dict[str, float]:
        """The scores of the whole file, from the value that `read` gave for each row."""
        return {}
