"""Steps an optimizer on whole parameters in fp32, a few at a time, where the engine holds them in shards or in bf16.

Each parameter has one rank for its owner, which keeps its state. In a step the owner gets its weights and gradient from
all ranks, updates it whole, and sends each rank its piece back. So neither the state nor the work is repeated. On an
engine that does not shard, every rank owns every parameter, and nothing is sent.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from truestep.data.batching.seeds import seed_of
from truestep.engines.optim.rounding import round_stochastically
from truestep.engines.ranks import NoOtherRanks, Ranks
from truestep.engines.state import Shard, Span, full_shape, local, shard_of

ROUND_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}  # that a rank takes in at a time, or one parameter


class OptimizerRelay(Optimizer):
    """What the engine is given in the optimizer's place. It has the same groups, and no state."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, ranks: Ranks, *, is_sharded: bool) -> None:
        super().__init__([{"params": list(group["params"])} for group in optimizer.param_groups], {"lr": 0.0})
        self.seed = 0  # of the next step's rounding to bf16
        self._round_elements, self._is_sharded = ROUND_ELEMENTS[ranks.device.type], is_sharded
        self._optimizer, self._ranks = optimizer, (ranks := ranks if is_sharded else NoOtherRanks())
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
        self._device, self._dtype = local(trained[0].weights).device, trained[0].weights.dtype
        self._zero = torch.zeros((), device=self._device)
        for name, tensor in self._own.items():
            self._rest(name)
            if isinstance(self._optimizer, torch.optim.Adagrad) and not self._optimizer.state[tensor].get("step"):
                # Adagrad makes its state on construction, when the parameter may be narrow, empty or elsewhere.
                start = self._optimizer.defaults["initial_accumulator_value"]
                self._optimizer.state[tensor].update(step=torch.zeros(()), sum=torch.full_like(tensor, start))

    def detach(self) -> None:
        """Gives the optimizer its own parameters back, with their state, where no engine has cut them up."""
        for group, own in zip(self._optimizer.param_groups, self.param_groups, strict=False):
            for stand_in, parameter in zip(group["params"], own["params"], strict=True):
                self._optimizer.state[parameter] = self._optimizer.state.pop(stand_in, {})
            group["params"] = list(own["params"])

    def shards(self) -> Iterator[Shard]:
        """The state of this rank's parameters, for checkpoints."""
        for name, tensor in self._own.items():
            shard = shard_of(
                tensor, [Span(name, 0, 0, tensor.numel())], self._optimizer, replicated=not self._is_sharded
            )
            yield dataclasses.replace(shard, holds_weights=False)

    @torch.no_grad()
    @override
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
            if loads[owner] and loads[owner] + size > self._round_elements:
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

        def within(wholes: dict[str, Any]) -> list[list[Tensor]]:
            """For each holder, where its pieces lie in this rank's whole tensors."""
            spans = [[places[name][rank] for name in owned if rank in places[name]] for rank in ranks]
            return [[wholes[span.name].view(-1).narrow(0, span.start, span.length) for span in own] for own in spans]

        weights = {name: self._own[name] for name in owned}
        self._exchange(held(0), within(weights))
        self._exchange(held(1), within({name: each.grad for name, each in weights.items()}))
        self._optimizer.step()
        if self._dtype == torch.bfloat16:
            weights = {name: round_stochastically(each, seed_of(self.seed, name)) for name, each in weights.items()}
        self._exchange(within(weights), held(0))
        for name in owned:
            self._rest(name)

    def _exchange(self, sources: list[list[Tensor]], targets: list[list[Tensor]]) -> None:
        """Both by the other rank."""
        arrived, flat_targets = ([tensor for own in tensors for tensor in own] for tensors in (sources, targets))
        if self._ranks.size > 1:
            sent, received = ([sum(map(len, own)) for own in tensors] for tensors in (sources, targets))
            nothing = torch.empty(0, dtype=self._dtype, device=self._ranks.device)
            incoming = nothing.new_empty(sum(received))
            outgoing = torch.cat([nothing, *(each.to(nothing) for each in arrived)])
            dist.all_to_all_single(incoming, outgoing, received, sent)
            arrived = list(incoming.split(list(map(len, flat_targets))))
        for target, values in zip(flat_targets, arrived, strict=False):
            target.copy_(values)

    def _rest(self, name: str) -> None:
        self._own[name].grad = None
        self._own[name].data = self._zero.expand(self._shapes[name])
