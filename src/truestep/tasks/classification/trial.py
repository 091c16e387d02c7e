"""A classifier's or a regressor's training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.example import Example
from truestep.models.forward.pooled import PooledPath
from truestep.models.kinds import CLASSIFIER
from truestep.tasks.classification.details import class_details, digest, regression_details
from truestep.tasks.classification.labels import INPUTS
from truestep.tasks.classification.scores import classification_scores, regression_scores, which_average
from truestep.tasks.trial import ModelTrial, own_logits, set_padding


class LabelTrial(ModelTrial):
    """What a classifier and a tagger share: named labels, and a loss on one row of logits for each target."""

    has_details = True

    @property
    def names(self) -> list[str] | None:
        """The labels' names, or None for regression."""
        return self.data.facts["names"]

    @property
    @override
    def smooths_labels(self) -> bool:  # type: ignore[override]
        return self.names is not None

    @override
    def describe_model(self, config: Any) -> None:
        config.id2label = dict(enumerate(self.names or ["LABEL_0"]))
        config.label2id = {name: index for index, name in config.id2label.items()}

    @override
    def identity(self) -> Mapping[str, Any]:
        return {**super().identity(), "labels": self.names}

    @override
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self._summed_loss(self.path.logits(batch), batch["targets"])

    def _summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.names:
            return nn.functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=self.smoothing)
        return nn.functional.mse_loss(logits[:, 0], targets.float(), reduction="sum")


class ClassificationTrial(LabelTrial):
    model_kind, path_class = CLASSIFIER, PooledPath

    @override
    def describe_model(self, config: Any) -> None:
        super().describe_model(config)
        config.problem_type = "single_label_classification" if self.names else "regression"
        set_padding(config, self.tokenizer, as_formerly=self.data.task.has_former_defaults)
        if self.data.train is not None and (schema := self.data.schema):
            texts = list(schema.inputs) if schema.kind == "texts" else []
            setattr(config, INPUTS, {"columns": texts, "max_length": self.data.max_length})

    @override
    def own_loss(self, model: Any, example: Example) -> Tensor:
        logits = own_logits(model, example)
        if not self.names:
            return (logits[0] - example.target).square()  # type: ignore[operator]
        surprise = -logits.log_softmax(0)
        return torch.lerp(surprise[example.target], surprise.mean(), self.smoothing)  # type: ignore[index]

    @override
    def collate(self, examples: list[Any]) -> Any:
        # An array, which stays on the host, so that training moves nothing more to a GPU.
        return super().collate(examples) | {"digests": np.array(list(map(digest, examples)), dtype=np.int64)}

    @override
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        logits, targets = self.path.logits(batch), batch["targets"]
        rows = {"targets": targets, "digests": torch.from_numpy(batch["digests"])}
        if self.names:
            rows |= {"predictions": logits.argmax(-1), "confidences": logits.softmax(-1).amax(-1)}
        else:
            rows["predictions"] = logits[:, 0]
        return {"loss": self._summed_loss(logits, targets), **rows}

    @override
    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        self.last_results, self._last_examples = results, self.eval_data()
        if self.names:
            self.context.notice(self._note())  # a notice shows once: above the first scores
        return self._scores(results["targets"].numpy(), results["predictions"].numpy())

    @override
    def metric_names(self) -> list[str]:
        return [*self.loss_names(), *self._scores(np.arange(2), np.arange(2))]

    @override
    def details(self) -> dict[str, Any]:
        rows = self._last_rows()
        if self.names:
            return class_details(rows, self.names, self._last_examples, self.tokenizer)
        return regression_details(rows, self._last_examples, self.tokenizer)

    def _last_rows(self) -> dict[str, np.ndarray]:
        return {name: values.numpy() for name, values in self.last_results.items() if name != "loss"}

    def _note(self) -> str:
        return which_average(self.data.facts["names"])["note"]

    def _scores(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        if self.names:
            return classification_scores(targets, predictions, len(self.names))
        return regression_scores(targets, predictions)
