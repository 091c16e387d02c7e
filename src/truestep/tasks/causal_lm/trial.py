"""A language model learns the tokens that its data labels."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from truestep.data.example import Example
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.models.next_token import NextTokenPath
from truestep.tasks.trial import ModelTrial, own_logits


class LanguageModelTrial(ModelTrial):
    model_kind, path_class = LANGUAGE_MODEL, NextTokenPath
    smooths_labels = True
    path: NextTokenPath

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.path.rule = dataclasses.replace(self.path.rule, smoothing=self.smoothing)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self.path.loss(batch)

    def own_loss(self, model: Any, example: Example) -> Tensor:
        logits = own_logits(model, example)[:-1]
        labels = logits.new_tensor(example.labels[1:]).long()  # type: ignore[index]
        return nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=self.smoothing)

    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        return {"perplexity": math.exp(min(results["loss"], 700))}
