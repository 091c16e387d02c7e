"""A classifier's or a regressor's rows for `truestep predict`, as its config says to read its logits."""

import math
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.data.readers.table import Table, plural
from truestep.errors import UsageError
from truestep.inference.predictor import Predictor
from truestep.inference.settings import PredictSettings
from truestep.models.kinds import CLASSIFIER
from truestep.models.pooled import PooledPath
from truestep.tasks.classification.labels import LabelCensus, label_text
from truestep.tasks.classification.scores import classification_scores, regression_scores, which_average

_MANY_LABELS = 1000
_BYTES_A_SCORE = 16  # besides its label


class LabelPredictor(Predictor):
    model_kind, path_class = CLASSIFIER, PooledPath

    def __init__(self, config: Any, table: Table, settings: PredictSettings, notify: Callable[[str], None]) -> None:
        super().__init__(config, table, settings, notify)
        self._names = [str(name) for _, name in sorted(config.id2label.items())]
        self._notify = notify
        self._is_multi_label = config.problem_type == "multi_label_classification"
        self._is_regression = config.problem_type == "regression" or (
            len(self._names) == 1 and not self._is_multi_label
        )
        scores = ["scores"] if self._is_multi_label else ["score", "scores"]
        self.columns = ["prediction", *([] if self._is_regression else scores)]
        self._top_k = settings.top_k
        if len(self._names) > _MANY_LABELS and not (self._top_k or self._is_regression):
            size = sum(len(name.encode()) + _BYTES_A_SCORE for name in self._names) / 1000
            notify(
                f"Warning: each row gets all {len(self._names):,} labels' scores, about {size:,.0f} kB. "
                "For only the highest, give --top_k 5."
            )
        try:
            self._targets = self._read_targets(table, self.label_column, notify) if self.label_column else array("d")
        except UsageError as error:
            if settings.label_column is not None:  # labels that nobody asked for do not stop the job
                raise
            notify(f"No metrics: {error}")
            self._targets = array("d")

    def read(self, logits: Tensor) -> Iterator[tuple[list[Any], float]]:
        if self._is_regression:
            yield from (([row[0] if len(row) == 1 else row], row[0]) for row in logits.tolist())
            return
        probabilities = logits.double().sigmoid() if self._is_multi_label else logits.double().softmax(-1)
        # A stable sort puts the prediction first among equals.
        ranked = logits.argsort(dim=-1, descending=True, stable=True)[:, : self._top_k] if self._top_k else None
        rows = torch.round(probabilities, decimals=8).tolist()
        for index, (values, best) in enumerate(zip(rows, logits.argmax(-1).tolist(), strict=True)):
            shown = range(len(values)) if ranked is None else ranked[index].tolist()
            scores = {self._names[label]: values[label] for label in shown}
            if self._is_multi_label:
                yield [[name for name, score in zip(self._names, values, strict=True) if score > 0.5], scores], best
            else:
                yield [self._names[best], values[best], scores], best

    def metrics(self, values: np.ndarray) -> dict[str, float]:
        if not (labelled := ~np.isnan(self._targets)).any():
            return {}
        targets, values = np.asarray(self._targets)[labelled], values[labelled]
        if self._is_regression:
            return regression_scores(targets, values) | {"samples": len(targets)}
        self._notify(which_average(self._names)["note"])
        scores = classification_scores(targets.astype(int), values.astype(int), len(self._names))
        return scores | {"samples": len(targets)}

    def _read_targets(self, table: Table, column: str, notify: Callable[[str], None]) -> Any:
        """Each row's class or number, with NaN for none."""
        if self._is_multi_label or (self._is_regression and len(self._names) > 1):
            raise UsageError("The model gives several values for a row, and metrics need one. Drop --label_column.")
        census, declared = LabelCensus(table.name), table.class_names.get(column)
        for row in table:
            if (text := label_text(row, column, declared)) is not None:
                census.add(text, row)
        labels = census.decide(self._is_regression, declared, self._names, training=False)
        census.check(labels)
        found = (
            text and labels.target(text, census.decimal_comma)
            for text in (label_text(row, column, declared) for row in table)
        )
        targets = array("d", (math.nan if target is None else float(target) for target in found))
        unlabelled = sum(map(math.isnan, targets))
        for note in census.notes + [f"metrics leave out {plural(unlabelled, 'row')} without a label."] * bool(
            unlabelled
        ):
            notify(f"{table.name}: {note}")
        return targets
