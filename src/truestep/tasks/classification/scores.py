"""A classifier's and a regressor's figures."""

import math
from collections.abc import Sequence

import numpy as np

from truestep.data.readers.table import excerpt

_POSITIVE = 1  # the positive one of two classes
LABEL_SET_NOTE = (
    "A label is predicted where its probability is above 0.5. f1_macro is the mean over all labels, "
    "and accuracy the share of rows whose labels are all right."
)


class ClassCounts:
    """Counts for each class. No confusion matrix is made, as one of 20,000 classes would take gigabytes."""

    def __init__(self, targets: np.ndarray, predictions: np.ndarray, classes: int) -> None:
        self.support, self.predicted, self.right = (
            np.bincount(values, minlength=classes) for values in (targets, predictions, targets[targets == predictions])
        )
        # As in scikit-learn, a mean leaves out a class that is neither a label nor a prediction.
        self.occurring = np.flatnonzero(self.support + self.predicted)

    def scores(self) -> dict[str, np.ndarray]:
        """Each class's F1, precision and recall, which are 0 where there is nothing to divide by."""
        return {
            "f1": 2 * self.right / (self.support + self.predicted).clip(min=1),
            "precision": self.right / self.predicted.clip(min=1),
            "recall": self.right / self.support.clip(min=1),
        }

    def matthews(self) -> float:
        true, predicted, total = self.support.astype(float), self.predicted.astype(float), float(self.support.sum())
        spread = (total**2 - true @ true) * (total**2 - predicted @ predicted)
        return float((self.right.sum() * total - true @ predicted) / math.sqrt(spread)) if spread else 0.0


def classification_scores(targets: np.ndarray, predictions: np.ndarray, classes: int) -> dict[str, float]:
    """With two classes, F1, precision and recall are the second class's. With more, they are means over classes."""
    counts = ClassCounts(targets, predictions, classes)
    averaged = [_POSITIVE] if classes == 2 else counts.occurring
    return {
        "accuracy": float(np.mean(targets == predictions)),
        **{name: float(values[averaged].mean()) for name, values in counts.scores().items()},
        "matthews_correlation": counts.matthews(),
    }


def which_average(names: Sequence[str]) -> dict[str, str]:
    """Says how F1, precision and recall are averaged, by scikit-learn's name for it and in words."""
    if len(names) == 2:
        note = f"f1, precision and recall are those of the positive class, {excerpt(names[_POSITIVE])}."
        return {"average": "binary", "positive_class": names[_POSITIVE], "note": note}
    note = "f1, precision and recall are macro averages: each class that is a label or a prediction counts the same."
    return {"average": "macro", "note": note}


def label_set_scores(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """The scores for several labels in a row. Both arguments are booleans, as [examples, labels]."""
    from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support

    precision, recall, f1, _ = precision_recall_fscore_support(targets, predictions, average="micro", zero_division=0)
    return {
        "f1_micro": float(f1),
        "f1_macro": float(f1_score(targets, predictions, average="macro", zero_division=0)),
        "precision_micro": float(precision),
        "recall_micro": float(recall),
        "accuracy": float(accuracy_score(targets, predictions)),
    }


def regression_scores(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    from scipy import stats

    errors = predictions.astype(np.float64) - targets
    varies = len(targets) > 1 and np.ptp(targets) > 0 and np.ptp(predictions) > 0
    return {
        "mse": float(np.mean(errors**2)),
        "mae": float(np.mean(np.abs(errors))),
        "pearson": float(stats.pearsonr(targets, predictions).statistic) if varies else math.nan,
        "spearmanr": float(stats.spearmanr(targets, predictions).statistic) if varies else math.nan,
    }
