"""Causal language modelling and SFT. They differ only in which tokens the data labels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from truestep.data.example import IGNORED
from truestep.tasks.trial import ModelTrial


class LanguageModelTrial(ModelTrial):
    is_classifier = False

    def weight(self, example: Any) -> float:
        return int(np.count_nonzero(example.labels[1:] != IGNORED))

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self.path.token_loss(batch)

    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        return {"perplexity": math.exp(min(results["loss"], 700))}
