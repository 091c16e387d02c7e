"""Classification and regression, of one text or a pair."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from truestep.tasks.classification.scores import classification_scores, regression_scores
from truestep.tasks.prepare import PreparedData
from truestep.tasks.trial import ModelTrial


def describe_labels(config: Any, tokenizer: Any, data: PreparedData) -> None:
    """Sets the config up for the data, so that the saved model names its labels."""
    names = data.label_names or ("LABEL_0",)
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    config.problem_type = "regression" if data.is_regression else "single_label_classification"
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:  # a decoder finds an example's end by it
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(config.get_text_config(), "pad_token_id", None) is None:
        config.get_text_config().pad_token_id = tokenizer.pad_token_id


class ClassificationTrial(ModelTrial):
    is_classifier = True

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self._summed_loss(self.path.class_logits(batch).float(), batch["targets"])

    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        logits, targets = self.path.class_logits(batch).float(), batch["targets"]
        predictions = logits[:, 0] if self.data.is_regression else logits.argmax(-1)
        return {"loss": self._summed_loss(logits, targets), "predictions": predictions, "targets": targets}

    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        targets, predictions = results["targets"].numpy(), results["predictions"].numpy()
        if self.data.is_regression:
            return regression_scores(targets, predictions)
        return classification_scores(targets, predictions, len(self.data.label_names or ()))

    def _summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.data.is_regression:
            return nn.functional.mse_loss(logits[:, 0], targets.float(), reduction="sum")
        return nn.functional.cross_entropy(logits, targets, reduction="sum")
