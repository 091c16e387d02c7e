"""The training of a classifier that gives each row any number of labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.example import Example
from truestep.errors import UsageError
from truestep.tasks.classification.details import label_set_details
from truestep.tasks.classification.labels import LABEL_SET, MULTI_LABEL, PROBLEM_TYPE
from truestep.tasks.classification.scores import LABEL_SET_NOTE, label_set_scores
from truestep.tasks.classification.trial import ClassificationTrial
from truestep.tasks.trial import own_logits


class MultiLabelTrial(ClassificationTrial):
    """transformers' loss: binary cross-entropy, as a mean over labels and examples."""

    @override
    def describe_model(self, config: Any) -> None:
        if self.smoothing:
            raise UsageError("--label_smoothing_factor needs one class in each row, and these have several. Drop it.")
        super().describe_model(config)
        config.problem_type = PROBLEM_TYPE

    @override
    def identity(self) -> Mapping[str, Any]:
        return {**super().identity(), MULTI_LABEL: True}

    @override
    def own_loss(self, model: Any, example: Example) -> Tensor:
        logits = own_logits(model, example)
        signs = [1 if label in example.extras[LABEL_SET] else -1 for label in range(len(logits))]
        return -nn.functional.logsigmoid(logits * logits.new_tensor(signs)).mean()

    @override
    def collate(self, examples: list[Any]) -> Any:
        targets = np.zeros((len(examples), len(self.data.facts["names"])), bool)
        for row, example in zip(targets, examples, strict=True):
            row[example.extras[LABEL_SET].astype(int)] = True
        return super().collate(examples) | {"targets": torch.from_numpy(targets)}

    @override
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        logits, targets = self.path.logits(batch), batch["targets"]
        errors = (logits.sigmoid() - targets.float()).abs().amax(-1)  # each row's error on its worst label
        rows = {"targets": targets, "predictions": logits > 0, "confidences": errors}
        return {"loss": self._summed_loss(logits, targets), "digests": torch.from_numpy(batch["digests"]), **rows}

    @override
    def metric_names(self) -> list[str]:
        return [*self.loss_names(), *self._scores(np.eye(2, dtype=bool), np.eye(2, dtype=bool))]

    @override
    def details(self) -> dict[str, Any]:
        return label_set_details(self._last_rows(), self.data.facts["names"], self._last_examples, self.tokenizer)

    @override
    def _note(self) -> str:
        return LABEL_SET_NOTE

    @override
    def _scores(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        return label_set_scores(targets, predictions)

    @override
    def _summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").mean(-1).sum()
