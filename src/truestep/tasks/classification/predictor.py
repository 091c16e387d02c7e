"""A classifier's or a regressor's rows for `truestep predict`, as its config says to read its logits."""

import dataclasses
import math
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from truestep.data.columns import Schema, all_named, choose_text_columns, with_query
from truestep.data.readers.table import Table, fold, listing, plural
from truestep.errors import UsageError
from truestep.inference.predictor import Predictor
from truestep.inference.settings import PredictSettings
from truestep.models.forward.pooled import PooledPath
from truestep.models.kinds import CLASSIFIER
from truestep.tasks.classification.label_sets import LabelColumns, SetReader
from truestep.tasks.classification.labels import INPUTS, PROBLEM_TYPE, LabelCensus, label_text
from truestep.tasks.classification.scores import (
    LABEL_SET_NOTE,
    classification_scores,
    label_set_scores,
    regression_scores,
    which_average,
)

_MANY_LABELS = 1000
_BYTES_A_SCORE = 16  # in the output, besides the label's name


class LabelPredictor(Predictor):
    model_kind, path_class = CLASSIFIER, PooledPath
    value_type = object  # a number, or a row's labels as text

    def __init__(self, config: Any, table: Table, settings: PredictSettings, notify: Callable[[str], None]) -> None:
        self._names = [str(name) for _, name in sorted(config.id2label.items())]
        self._notify = notify
        self._is_multi_label = config.problem_type == PROBLEM_TYPE
        marked = all_named(table, map(fold, self._names)) if self._is_multi_label and not settings.label_column else []
        marked = marked if len(marked) == len(self._names) < len(table.columns) else []
        trained = getattr(config, INPUTS, {})
        self.max_seq_length, texts = trained.get("max_length"), trained.get("columns", [])
        is_open = not settings.text_columns and "input_ids" not in table.columns
        found = tuple(column for column in all_named(table, map(fold, texts)) if not column.isdecimal())
        if is_open and texts and len(found) == len(texts):
            settings = dataclasses.replace(settings, text_columns=found)
        elif is_open and marked:
            rest = dataclasses.replace(table, columns=[column for column in table.columns if column not in marked])
            settings = dataclasses.replace(settings, text_columns=choose_text_columns(rest, ()))
        super().__init__(config, table, settings, notify)
        if is_open and len(texts) != 1:
            self.schema = Schema("texts", with_query(table, self.schema.inputs, self.label_column))
        own = self.schema.inputs
        if texts and self.schema.kind == "texts" and (len(own) < len(texts) or (is_open and len(own) > len(texts))):
            raise UsageError(
                f"The model was trained on {listing(texts)}, and {table.name} would give it {listing(own)}. "
                f"Give --text_columns with {plural(len(texts), 'column')}."
            )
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
        self._targets: Any = array("d")
        try:
            if marked:
                self._targets = self._read_sets(table, LabelColumns.of(self.schema, marked))
            elif self.label_column and self._is_multi_label:
                self._targets = self._read_sets(table, dataclasses.replace(self.schema, target=self.label_column))
            elif self.label_column:
                self._targets = self._read_targets(table, self.label_column)
        except UsageError as error:
            if settings.label_column is not None:  # labels that nobody asked for do not stop the job
                raise
            notify(f"No metrics: {error}")

    @override
    def read(self, logits: Tensor) -> Iterator[tuple[list[Any], Any]]:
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
                above = (logits[index] > 0).nonzero()[:, 0].tolist()
                yield [[self._names[label] for label in above], scores], " ".join(map(str, above))
            else:
                yield [self._names[best], values[best], scores], best

    @override
    def metrics(self, values: np.ndarray) -> dict[str, float]:
        if self._is_multi_label:
            return self._set_metrics(values)
        if not (labelled := ~np.isnan(self._targets)).any():
            return {}
        targets, values = np.asarray(self._targets)[labelled], values[labelled].astype(float)
        if self._is_regression:
            return regression_scores(targets, values) | {"samples": len(targets)}
        self._notify(which_average(self._names)["note"])
        scores = classification_scores(targets.astype(int), values.astype(int), len(self._names))
        return scores | {"samples": len(targets)}

    def _set_metrics(self, values: np.ndarray) -> dict[str, float]:
        pairs = [(own, value) for own, value in zip(self._targets, values, strict=False) if own is not None]
        if not pairs or len(self._names) < 2:
            return {}
        marks = np.zeros((2, len(pairs), len(self._names)), bool)
        for row, (own, value) in enumerate(pairs):
            marks[0, row, own] = marks[1, row, list(map(int, value.split()))] = True
        self._notify(LABEL_SET_NOTE)
        return label_set_scores(*marks) | {"samples": len(pairs)}

    def _read_sets(self, table: Table, schema: Schema) -> list[Any]:
        """The indices of each row's true labels, or None for an unlabelled row."""
        reader = SetReader.of(table, schema, None, self._names)
        census, tally = LabelCensus(table.name), table.new_tally()
        sets = []
        for row in table:
            sets.append(texts := reader.read(row, tally))
            for text in texts or ():
                census.add(text, row)
        labels = census.decide(False, reader.declared, self._names, training=False)
        census.check(labels)
        self._say(table, [*census.notes, *tally.notes()], sets.count(None))
        return [None if texts is None else list(map(labels.index, texts)) for texts in sets]

    def _say(self, table: Table, notes: list[str], unlabelled: int) -> None:
        for note in notes + [f"metrics leave out {plural(unlabelled, 'row')} without a label."] * bool(unlabelled):
            self._notify(f"{table.name}: {note}")

    def _read_targets(self, table: Table, column: str) -> Any:
        """Each row's class or number, with NaN for none."""
        if self._is_regression and len(self._names) > 1:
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
        self._say(table, census.notes, sum(map(math.isnan, targets)))
        return targets
