"""Steps an optimizer that reads whole parameters, such as Muon, on an engine that holds them in shards.

Each parameter has one rank for its owner, which keeps its state. In a step the owner gets its weights and gradient from
all ranks, updates it whole, and sends each rank its piece back. So neither the state nor the work is repeated.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.engines.ranks import Ranks
from truestep.engines.state import Shard, Span, full_shape, local, shard_of

_ROUND_ELEMENTS = 2**26  # that a rank takes in at a time, or one parameter


class OptimizerRelay(Optimizer):
    """What the engine is given in the optimizer's place. It has the same groups, and no state."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, ranks: Ranks) -> None:
        super().__init__([{"params": list(group["params"])} for group in optimizer.param_groups], {"lr": 0.0})
        self._optimizer, self._ranks = optimizer, ranks
        self._owners: dict[str, int] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._own: dict[str, Tensor] = {}  # each holds values only during its update
        self._spans: dict[int, list[list[Span]]] = {}  # by a shard's tensor: every rank's
        names, loads = {id(parameter): name for name, parameter in model.named_parameters()}, [0] * ranks.size
        for group in optimizer.param_groups:
            parameters, group["params"] = group["params"], []
            for parameter in parameters:
                name, state = names[id(parameter)], optimizer.state.pop(parameter, {})
                self._shapes[name], self._owners[name] = full_shape(parameter), loads.index(min(loads))
                loads[self._owners[name]] += self._shapes[name].numel()
                if self._owners[name] == ranks.rank:
                    self._own[name] = torch.empty(0)
                    group["params"].append(self._own[name])
                    optimizer.state[self._own[name]] = state

    def attach(self, shards: Iterable[Shard]) -> None:
        """Once the engine has cut the parameters up. Every rank has as many shards, in the same order."""
        trained = [shard for shard in shards if shard.state is not None]
        everyones = self._ranks.allgather([[span for span in shard.spans if span.length] for shard in trained])
        self._spans = {id(shard.weights): list(spans) for shard, *spans in zip(trained, *everyones, strict=True)}
        self._device = local(trained[0].weights).device
        for name in self._own:
            self._rest(name)

    def shards(self) -> Iterator[Shard]:
        """The state of this rank's parameters, for checkpoints."""
        for name, tensor in self._own.items():
            shard = shard_of(tensor, [Span(name, 0, 0, tensor.numel())], self._optimizer)
            yield dataclasses.replace(shard, holds_weights=False)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """ZeRO calls this for one shard at a time."""
        pieces: dict[str, tuple[Tensor, Tensor]] = {}  # this rank's weights and gradient
        places: dict[str, dict[int, Span]] = {}  # by rank
        for tensor in (each for group in self.param_groups for each in group["params"] if id(each) in self._spans):
            if tensor.grad is None:
                continue
            weights, gradient = local(tensor).view(-1), local(tensor.grad).reshape(-1)
            for rank, spans in enumerate(self._spans[id(tensor)]):
                for span in spans:
                    places.setdefault(span.name, {})[rank] = span
                    if rank == self._ranks.rank:
                        own = slice(span.offset, span.offset + span.length)
                        pieces[span.name] = weights[own], gradient[own]
        for names in self._rounds(places):
            self._update(names, pieces, places)

    def _rounds(self, names: Iterable[str]) -> Iterator[list[str]]:
        chosen: list[str] = []
        loads = [0] * self._ranks.size
        for name in names:
            owner, size = self._owners[name], self._shapes[name].numel()
            if loads[owner] and loads[owner] + size > _ROUND_ELEMENTS:
                yield chosen
                chosen, loads = [], [0] * self._ranks.size
            chosen.append(name)
            loads[owner] += size
        if chosen:
            yield chosen

    def _update(
        self, names: list[str], pieces: dict[str, tuple[Tensor, Tensor]], places: dict[str, dict[int, Span]]
    ) -> None:
        ranks, owned = range(self._ranks.size), [name for name in names if name in self._own]
        for name in owned:
            self._own[name].data = torch.empty(self._shapes[name], device=self._device)
            self._own[name].grad = torch.empty_like(self._own[name])

        def held(part: int) -> list[list[Tensor]]:
            """For each owner, this rank's pieces."""
            return [[pieces[n][part] for n in names if self._owners[n] == rank and n in pieces] for rank in ranks]

        def whole(part: int) -> list[list[Tensor]]:
            """For each holder, where its pieces lie in this rank's whole parameters."""
            flat: dict[str, Any] = {name: (self._own[name], self._own[name].grad)[part] for name in owned}
            spans = [[places[name][rank] for name in owned if rank in places[name]] for rank in ranks]
            return [[flat[span.name].view(-1).narrow(0, span.start, span.length) for span in own] for own in spans]

        for part in (0, 1):
            self._exchange(held(part), whole(part))
        self._optimizer.step()
        self._exchange(whole(0), held(0))
        for name in owned:
            self._rest(name)

    def _exchange(self, sources: list[list[Tensor]], targets: list[list[Tensor]]) -> None:
        """Both by the other rank."""
        sent, received = ([sum(map(len, own)) for own in tensors] for tensors in (sources, targets))
        device, flat_targets = self._ranks.device, [tensor for own in targets for tensor in own]
        outgoing = torch.cat([torch.empty(0, device=device), *(each.to(device) for own in sources for each in own)])
        incoming = outgoing.new_empty(sum(received))
        dist.all_to_all_single(incoming, outgoing, received, sent)
        for target, values in zip(flat_targets, incoming.split(list(map(len, flat_targets))), strict=False):
            target.copy_(values)

    def _rest(self, name: str) -> None:
        self._own[name].grad = None
        self._own[name].data = torch.zeros((), device=self._device).expand(self._shapes[name])
