"""A language model learns the tokens that its data labels."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.batching.window import UNNAMED
from truestep.data.example import Example
from truestep.engines.losses import Losses
from truestep.errors import UsageError
from truestep.loop.context import Context, state_of
from truestep.models.forward.check import tolerance
from truestep.models.forward.next_token import NextTokenPath
from truestep.models.forward.routers import balancing_loss, routing_counts
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.tasks.trial import ModelTrial, own_output


class LanguageModelTrial(ModelTrial):
    model_kind, path_class = LANGUAGE_MODEL, NextTokenPath
    smooths_labels = balances_experts = sums_tokens = takes_noise = True
    path: NextTokenPath

    def __init__(self, context: Context, *arguments: Any) -> None:
        super().__init__(context, *arguments)
        self.path.rule = dataclasses.replace(self.path.rule, smoothing=self.smoothing)
        config, stated = self.path.model.config.get_text_config(), context.recipe.router_aux_loss_coef
        asked = getattr(config, "router_aux_loss_coef", 0) if getattr(config, "output_router_logits", False) else 0
        self._balance, self._chosen = asked if stated is None else stated, getattr(config, "num_experts_per_tok", 0)
        state_of(context).recipe_fields_used.add("router_aux_loss_coef")
        if self._balance and not self._has_usual_routers():
            lack = f"{type(self.path.model).__name__} has no routers with transformers' usual balancing loss"
            if stated:
                raise UsageError(f"{lack}. Drop --router_aux_loss_coef.")
            self.leave_out_balancing_loss(state_of(context), f"{lack}, which its config asks for")
            self._balance = 0
        if self._balance:
            self.path.keep_router_logits()
            self.window_loss = self._router_loss  # type: ignore[method-assign]

    @override
    def loss(self, model: nn.Module, batch: Any) -> Losses:
        total = self.path.loss(batch)  # the path holds this same `model`
        if not self._balance:
            return total
        logits, self.path.router_logits = self.path.router_logits, None
        return self._with_routing(model, total, logits, batch["inputs"].get("attention_mask"))

    @override
    def own_loss(self, model: Any, example: Example) -> Any:
        output = own_output(model, example, self.data.images, **{"output_router_logits": True} if self._balance else {})
        labels = torch.tensor(example.labels[1:], device=model.device).long()  # type: ignore[index]
        logits = output.logits[0, :-1].float()
        total = nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=self.smoothing)
        return self._with_routing(model, total, getattr(output, "router_logits", None), None)

    @override
    def objection_to_sharing(self) -> str | None:
        return "the experts' balancing loss counts every example's tokens" if self._balance else None

    @override
    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        return {"perplexity": math.exp(min(results["loss"], 700))}

    def _router_loss(self, model: nn.Module, rows: Mapping[str, Tensor]) -> Losses:
        return {"router": self._balance * balancing_loss(rows["routing"], self._chosen)}

    def _with_routing(self, model: nn.Module, total: Tensor, router_logits: Any, mask: Tensor | None) -> Losses:
        """Adds the experts' routing counts to the loss in training. An evaluation's loss is only the tokens'."""
        if not (self._balance and model.training):
            return total
        return {UNNAMED: total, "routing": routing_counts(router_logits, mask, self._chosen)}

    def _has_usual_routers(self) -> bool:
        """Whether truestep's balancing loss equals the one that the model computes itself."""
        example, model = Example(np.arange(1, 12)), self.path.model
        output: Any
        with self.check.quietly(), self.path.plain():
            output = self._chosen and self.check.run(lambda: own_output(model, example, output_router_logits=True))
        if not getattr(output, "router_logits", None) or getattr(output, "aux_loss", None) is None:
            return False
        ours = balancing_loss(routing_counts(output.router_logits, None, self._chosen), self._chosen)
        limit = tolerance(output.router_logits[0].dtype, self.check.device)
        return self.check.ranks.broadcast(math.isclose(ours, output.aux_loss, rel_tol=limit))
