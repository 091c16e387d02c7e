"""An embedding model's rows for `truestep predict`: each text's vector."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from typing_extensions import override

from truestep.data.readers.table import Row, Table, Tally, listing
from truestep.data.text.records import Record
from truestep.errors import UsageError
from truestep.inference.predictor import Predictor
from truestep.inference.settings import PredictSettings
from truestep.models.kinds import CLASSIFIER, TAGGER
from truestep.tasks.embedding.pooling import HEADLESS, Pooling, VectorPath


class EmbeddingPredictor(Predictor):
    model_kind, path_class = HEADLESS, VectorPath

    @classmethod
    @override
    def recognises(cls, config: Any) -> bool:
        return not (CLASSIFIER.describes(config) or TAGGER.describes(config)) and Pooling.of(config) is not None

    def __init__(self, config: Any, table: Table, settings: PredictSettings, notify: Callable[[str], None]) -> None:
        if settings.label_column is not None:
            raise UsageError("An embedding model gives vectors, and nothing to score. Drop --label_column.")
        super().__init__(config, table, settings, notify)
        if len(self.schema.inputs) > 1:
            raise UsageError(f"A vector is of one text. Give --text_columns with one of {listing(self.schema.inputs)}.")
        self._pooling = Pooling.of(config) or Pooling()
        self._pooling.note_in(config)
        self.columns, self.max_seq_length = ["embedding"], self._pooling.max_seq_length

    @override
    def longest_row(self, config: Any, tokenizer: Any) -> int:
        return self.max_seq_length or min(super().longest_row(config, tokenizer), tokenizer.model_max_length)

    @override
    def record(self, row: Row, tally: Tally) -> Record:
        own = super().record(row, tally)
        return Record(row, tuple(map(self._pooling.as_read, own.content))) if self.schema.kind == "texts" else own

    @override
    def read(self, logits: Tensor) -> Iterator[tuple[list[Any], float]]:
        return (([vector], 0.0) for vector in logits.tolist())
