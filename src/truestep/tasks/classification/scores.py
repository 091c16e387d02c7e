"""A classifier's and a regressor's figures."""

import math
import warnings

import numpy as np


def classification_scores(targets: np.ndarray, predictions: np.ndarray, classes: int) -> dict[str, float]:
    """With two classes, F1, precision and recall are the second class's. With more, they are means over classes."""
    from sklearn import metrics

    average = "binary" if classes == 2 else "macro"
    with warnings.catch_warnings(action="ignore"):  # about classes that a small set lacks
        precision, recall, f1, _ = metrics.precision_recall_fscore_support(
            targets, predictions, average=average, zero_division=0
        )
        matthews = metrics.matthews_corrcoef(targets, predictions)
    scores = {"f1": f1, "precision": precision, "recall": recall, "matthews_correlation": matthews}
    return {"accuracy": float(np.mean(targets == predictions))} | {name: float(value) for name, value in scores.items()}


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
