"""An embedding model's rows for `truestep predict`: each text's vector."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from typing_extensions import override

from truestep.data.readers.table import Table, listing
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
        pooling = Pooling.of(config) or Pooling()
        pooling.note_in(config)
        self.columns, self.max_seq_length = ["embedding"], pooling.max_seq_length

    @override
    def read(self, logits: Tensor) -> Iterator[tuple[list[Any], float]]:
        return (([vector], 0.0) for vector in logits.tolist())
