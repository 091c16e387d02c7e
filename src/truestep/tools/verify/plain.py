"""The reference's own step, in plain PyTorch. It shares nothing with the fast path."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from truestep.data.batching.window import UNNAMED, Window
from truestep.engines.plain import TorchEngine
from truestep.engines.runtime import Update


class ReferenceEngine(TorchEngine):
    """Only the bookkeeping is inherited."""

    @override
    def _distribute(self) -> None:
        super()._distribute()
        self.largest_gradients: dict[str, float] = collections.defaultdict(float)  # each parameter's root mean square

    @override
    def update(self, window: Window, loss: Callable[[nn.Module, Any], Any], window_loss: Any = None) -> Update:
        assert self.optimizer is not None
        for parameter in self.trained:
            parameter.grad = torch.zeros_like(parameter)
        total = 0.0
        rows: dict[str, list[Any]] = collections.defaultdict(list)
        for micro_batch in window.micro_batches:
            sums = loss(self.model, micro_batch.batch)
            terms = sums if isinstance(sums, Mapping) else {UNNAMED: sums}
            if window_loss:  # every example's graph is kept, which a few steps' worth allows
                for name in [name for name, term in terms.items() if term.dim()]:
                    rows[name].append(terms[name])
                terms = {name: term for name, term in terms.items() if name not in rows}
            weights = {name: window.weights.get(name, window.weights.get(UNNAMED)) for name in terms}
            mean: Any = sum(term / (weights[name] or torch.inf) for name, term in terms.items())
            if terms:
                mean.backward(inputs=self.trained, retain_graph=bool(window_loss))
                total += mean.item()
        if window_loss:
            result = window_loss(self.model, {name: torch.cat(each) for name, each in rows.items()})
            whole: Any = sum(result.values()) if isinstance(result, Mapping) else result
            whole.backward(inputs=self.trained)
            total += whole.item()
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                size = parameter.grad.square().mean().sqrt().item()
                self.largest_gradients[name] = max(self.largest_gradients[name], size)
        norm = nn.utils.clip_grad_norm_(self.trained, self.runtime.max_grad_norm or torch.inf).item()
        update = Update(self.name, total, {}, norm, float(self.optimizer.param_groups[0]["lr"]), 0.0)
        self.optimizer.step()
        self.advance_schedule()
        self.runtime.updates.append(update)
        return update
