"""What a task gives `truestep predict`."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from truestep.data.columns import Schema, choose_label_column, choose_text_columns, token_schema
from truestep.data.example import Example
from truestep.data.readers.table import Row, Table, Tally
from truestep.data.text.encode import Encoder
from truestep.data.text.records import Record, read_input
from truestep.inference.settings import PredictSettings
from truestep.models.kinds import ModelKind
from truestep.models.paths import ForwardPath


class Predictor(abc.ABC):
    """By default a row is a text, a pair of texts, or token ids."""

    model_kind: ClassVar[ModelKind]
    path_class: ClassVar[type[ForwardPath]]
    columns: list[str]  # that it adds to each row

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return cls.model_kind.describes(config)

    def __init__(self, config: Any, table: Table, settings: PredictSettings, notify: Callable[[str], None]) -> None:
        texts = settings.text_columns
        self.label_column = choose_label_column(table, settings.label_column, texts)
        schema = token_schema(table, texts) or Schema("texts", choose_text_columns(table, texts, self.label_column))
        self.schema = dataclasses.replace(schema, target=None)  # a row without a label is predicted too

    def record(self, row: Row, tally: Tally) -> Record:
        """The row, checked."""
        return Record(row, read_input(row, self.schema, tally))

    def examples(self, records: Iterable[Record], encoder: Encoder) -> Iterator[Example]:
        return (encoder.tokens if self.schema.kind == "tokens" else encoder.texts)(records)

    @abc.abstractmethod
    def read(self, logits: Tensor) -> Iterator[tuple[list[Any], float]]:
        """For each example of a batch, the cells of `columns`, and a number for `metrics`."""

    def metrics(self, values: np.ndarray) -> dict[str, float]:
        """From every row's number, in order."""
        return {}
