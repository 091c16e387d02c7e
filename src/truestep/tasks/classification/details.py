"""What lies behind the scores, as JSON: each class's own, what is taken for what, and the worst mistakes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from truestep.data.example import Example
from truestep.tasks.classification.scores import LABEL_SET_NOTE, ClassCounts, which_average

MISTAKES = 50
_DIGITS = 4  # further digits differ between layouts, and must not decide the order

Rows = Mapping[str, np.ndarray]  # an evaluation's results for each example, in no fixed order


def digest(example: Example) -> int:
    """A hash that identifies an example, whichever rank evaluated it."""
    return xxhash.xxh3_64_intdigest(example.input_ids.tobytes()) >> 1  # to fit an int64


def class_details(rows: Rows, names: Sequence[str], examples: Iterable[Example], tokenizer: Any) -> dict[str, Any]:
    """Lists the classes that occur. A `confusion` cell is the true and predicted class's places, and a count."""
    targets, predictions = rows["targets"], rows["predictions"]
    counts = ClassCounts(targets, predictions, len(names))
    scores, listed = counts.scores(), np.arange(2) if len(names) == 2 else counts.occurring
    classes = [
        {"name": names[index], **{name: float(values[index]) for name, values in scores.items()}}
        | {"support": int(counts.support[index])}
        for index in listed.tolist()
    ]
    cells, sizes = np.unique(np.searchsorted(listed, np.stack([targets, predictions], 1)), axis=0, return_counts=True)
    confidences = rows["confidences"].astype(float).round(_DIGITS)
    mistakes = [
        {"text": _text(example, tokenizer), "label": names[targets[row]], "prediction": names[predictions[row]]}
        | {"confidence": float(confidences[row]), "count": count}
        for row, example, count in _worst(rows, confidences, examples)
    ]
    confusion = np.column_stack([cells, sizes]).tolist()
    return which_average(names) | {"classes": classes, "confusion": confusion, "mistakes": mistakes}


def label_set_details(rows: Rows, names: Sequence[str], examples: Iterable[Example], tokenizer: Any) -> dict[str, Any]:
    """The details for several labels in a row. They have no confusion, as no label takes another's place."""
    from sklearn.metrics import precision_recall_fscore_support

    targets, predictions = rows["targets"], rows["predictions"]
    scores = precision_recall_fscore_support(targets, predictions, zero_division=0)
    classes = [
        {"name": name, "f1": float(f1), "precision": float(precision), "recall": float(recall), "support": int(support)}
        for name, precision, recall, f1, support in zip(names, *scores, strict=True)
    ]
    # Each set of labels gets a number, as a class has.
    _, sets = np.unique(np.packbits(np.concatenate([targets, predictions]), axis=1), axis=0, return_inverse=True)
    numbered = {**rows, "targets": sets[: len(targets)], "predictions": sets[len(targets) :]}
    confidences = rows["confidences"].astype(float).round(_DIGITS)

    def listed(marks: np.ndarray) -> str:
        return ", ".join(names[index] for index in np.flatnonzero(marks).tolist()) or "(none)"

    mistakes = [
        {"text": _text(example, tokenizer), "labels": listed(targets[row]), "prediction": listed(predictions[row])}
        | {"confidence": float(confidences[row]), "count": count}
        for row, example, count in _worst(numbered, confidences, examples)
    ]
    return {"note": LABEL_SET_NOTE, "classes": classes, "mistakes": mistakes}


def regression_details(rows: Rows, examples: Iterable[Example], tokenizer: Any) -> dict[str, Any]:
    # The shortest decimals that give these float32 values, so that a label 0.1 stays 0.1.
    targets = rows["targets"].astype(str).astype(float)
    decimals = _DIGITS - math.floor(math.log10(np.ptp(targets) or 1))
    predictions = rows["predictions"].astype(float).round(decimals)
    errors = (predictions - targets).round(decimals)
    mistakes = [
        {"text": _text(example, tokenizer), "label": float(targets[row]), "prediction": float(predictions[row])}
        | {"error": float(errors[row]), "count": count}
        for row, example, count in _worst(rows, np.abs(errors), examples)
    ]
    return {"mistakes": mistakes}


def _worst(rows: Rows, badness: np.ndarray, examples: Iterable[Example]) -> list[tuple[int, Example, int]]:
    """Wrong rows, the worst first: each with its example, and how many rows have that text and label."""
    targets, digests = rows["targets"], rows["digests"]
    order = np.lexsort((targets, digests, -badness))
    first: dict[tuple[int, float], int] = {}
    for row in order[(targets != rows["predictions"])[order]]:
        first.setdefault((digests[row], targets[row]), row)
        if len(first) == MISTAKES:
            break
    wanted = {key for key, _ in first}
    found = {key: example for example in examples if (key := digest(example)) in wanted}
    return [(row, found[key], int(np.sum((digests == key) & (targets == own)))) for (key, own), row in first.items()]


def _text(example: Example, tokenizer: Any) -> str:
    """The example's text without the special tokens around it. Unknown tokens and a pair's separator stay."""
    frame, ids = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}, example.input_ids.tolist()
    own = [place for place, token in enumerate(ids) if token not in frame]
    return tokenizer.decode(ids[own[0] : own[-1] + 1]) if own else ""
