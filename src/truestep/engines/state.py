"""An engine's state as flat ranges of named parameters, whatever its sharding."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from truestep.engines.internals import unsaved_buffers
from truestep.engines.ranks import Ranks
from truestep.errors import CheckpointError

WEIGHT = "weight"
OWN_ROWS = "truestep_own_rows"  # set on a model of which each rank has loaded only its rows under FSDP
# Counters that would pass for elementwise state where the parameter is itself a scalar.
_COUNTERS = ("step", "mu_product", "eta", "mu")


@dataclass(frozen=True)
class Span:
    """Elements `start` to `start + length` of the flattened parameter `name`, at `offset` in a shard."""

    name: str
    start: int
    offset: int
    length: int


@dataclass(frozen=True)
class Shard:
    """A tensor of master weights that this rank holds, and the optimizer's state for it."""

    weights: Tensor
    spans: list[Span]
    state: dict[str, Any] | None = None  # None where nothing trains
    replicated: bool = False  # every rank holds the same, so each saves a slice of it
    step_device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    holds_weights: bool = True  # false for a whole parameter's state alone, whose `weights` only tell the shape
    copy: tuple[int, int] = (0, 1)  # where some ranks hold the same shard: which copy this is, and of how many


@dataclass(frozen=True)
class Piece:
    name: str
    kind: str  # WEIGHT, or a key of the optimizer's state
    start: int
    tensor: Tensor  # flat


class Stored(Protocol):
    """One engine's part of a checkpoint."""

    def optimizer_state(self, name: str) -> dict[str, dict[str, Any]]: ...
    def read_into(self, piece: Piece) -> None: ...


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be a DTensor, as a view."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def full_shape(parameter: Tensor) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def whole(name: str, tensor: Tensor, optimizer: torch.optim.Optimizer | None = None) -> Shard:
    return shard_of(tensor, [Span(name, 0, 0, tensor.numel())], optimizer, replicated=True)


def shard_of(
    weights: Tensor, spans: list[Span], optimizer: torch.optim.Optimizer | None, *, replicated: bool = False
) -> Shard:
    if optimizer is None:
        return Shard(weights, spans, replicated=replicated)
    counts_on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
    step_device = weights.device if counts_on_device else torch.device("cpu")
    return Shard(weights, spans, optimizer.state[weights], replicated, step_device)


def buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong to the model's state_dict, once each."""
    skipped = {
        f"{prefix}.{name}" if prefix else name
        for prefix, module in model.named_modules()
        for name in unsaved_buffers(module)
    }
    return {name: buffer for name, buffer in model.named_buffers() if name not in skipped}


def aliases(model: nn.Module) -> dict[str, str]:
    """The other names of tied tensors, each with the first name."""
    first: dict[int, str] = {}
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: first[id(tensor)] for name, tensor in named if first.setdefault(id(tensor), name) != name}


def describe_state(shard: Shard) -> dict[str, dict[str, Any]]:
    """For each key of a shard's optimizer state: a number's value, or a tensor's dtype and any shape of its own."""
    described: dict[str, dict[str, Any]] = {}
    for kind, value in (shard.state or {}).items():
        if isinstance(value, Tensor):
            described[kind] = {"dtype": str(value.dtype).removeprefix("torch.")}
            if value.dim() == 0 and (shard.weights.dim() > 0 or kind in _COUNTERS):
                described[kind]["value"] = value.item()
            elif value.shape != shard.weights.shape:
                described[kind]["shape"] = list(value.shape)
        elif value is None or isinstance(value, int | float):
            described[kind] = {"value": value}
        else:
            raise CheckpointError(f"The optimizer's state {kind!r} is a {type(value).__name__}, which cannot be saved.")
    return described


def pieces_to_save(shard: Shard, rank: int, ranks: int) -> Iterator[Piece]:
    for piece in _pieces(shard, describe_state(shard), _flat):
        copy, copies = (rank, ranks) if shard.replicated else shard.copy
        start, stop = (len(piece.tensor) * part // copies for part in (copy, copy + 1))
        if start < stop:
            yield Piece(piece.name, piece.kind, piece.start + start, piece.tensor[start:stop])


def whole_state(
    model: nn.Module, shards: Iterable[Shard], ranks: Ranks, wanted: Mapping[str, Tensor], *, keeps: bool = True
) -> dict[str, Tensor]:
    """Gathers the `wanted` parameters and all buffers on the CPU. Without `keeps`, a rank drops each shard."""
    state: dict[str, Tensor] = {}
    remaining = iter(shards)
    while True:
        shard = next(remaining, None)
        pieces = pieces_to_save(shard, ranks.rank, ranks.size) if shard else ()
        own = [
            (p.name, p.start, p.tensor.to("cpu", copy=True)) for p in pieces if p.kind == WEIGHT and p.name in wanted
        ]
        shares = ranks.allgather(own if shard else None)
        if all(share is None for share in shares):
            break
        for name, start, tensor in (piece for share in shares if share and keeps for piece in share):
            if name not in state:
                state[name] = tensor.new_empty(full_shape(wanted[name]))
            state[name].view(-1)[start : start + len(tensor)] = tensor
    state.update({name: buffer.to("cpu", copy=True) for name, buffer in buffers(model).items()})
    return state | {alias: state[name] for alias, name in aliases(model).items() if name in state}


@torch.no_grad()
def load_shard(shard: Shard, stored: Stored) -> None:
    described: dict[str, dict[str, Any]] = {}
    if shard.state is not None and shard.spans:
        # An optimizer makes its state in its first step, so it has to be made here.
        described = stored.optimizer_state(shard.spans[0].name)
        for kind, entry in described.items():
            dtype = getattr(torch, entry.get("dtype", "float32"))
            if "value" in entry:
                value = entry["value"]
                is_tensor = "dtype" in entry
                shard.state[kind] = torch.tensor(value, dtype=dtype, device=shard.step_device) if is_tensor else value
            elif "shape" in entry:
                shard.state[kind] = shard.weights.new_zeros(entry["shape"], dtype=dtype)
            elif shard.state.get(kind) is None:
                shard.state[kind] = torch.zeros_like(shard.weights, dtype=dtype)
    strided: list[tuple[Tensor, Tensor]] = []

    def writable(tensor: Tensor) -> Tensor:
        flat = _flat(tensor)
        if not local(tensor).is_contiguous():
            strided.append((local(tensor), flat))
        return flat

    for piece in _pieces(shard, described, writable):
        stored.read_into(piece)
    for tensor, flat in strided:
        tensor.copy_(flat.view(tensor.shape))


def _flat(tensor: Tensor) -> Tensor:
    return local(tensor).contiguous().view(-1)


def _pieces(shard: Shard, described: dict[str, dict[str, Any]], flatten: Any) -> Iterable[Piece]:
    tensors = {WEIGHT: shard.weights} if shard.holds_weights else {}
    tensors.update({kind: (shard.state or {})[kind] for kind, entry in described.items() if "value" not in entry})
    for kind, tensor in tensors.items():
        flat = flatten(tensor)
        if "shape" in described.get(kind, {}):
            if shard.holds_weights and not shard.replicated:
                raise CheckpointError(f"The optimizer's state {kind!r} cannot be sharded. Use --engine torch.")
            yield Piece(shard.spans[0].name, kind, 0, flat)
            continue
        for span in shard.spans:
            yield Piece(span.name, kind, span.start, flat[span.offset : span.offset + span.length])
