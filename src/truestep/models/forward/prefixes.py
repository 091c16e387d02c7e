"""Turns a causal model's packs into trees, and runs the prefixes that several micro-batches branch from."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.data.batching.tree import LEAST_SHARED, Tree
from truestep.data.example import IGNORED, Example
from truestep.kernels.cuda_attention import lay_in_rows
from truestep.kernels.open_prefixes import OpenPrefixes
from truestep.kernels.tree_attention import TreeIndex
from truestep.models.forward.paths import IDLE, ForwardPath

Batch = dict[str, Any]


def number_layers(path: ForwardPath) -> None:
    """Numbers the attention layers with tensors, as an int would be built into the blocks' shared graph."""
    modules = (module for block in path.blocks for module in block.modules())
    attending = (module for module in modules if hasattr(module, "is_causal") or hasattr(module, "layer_idx"))
    for number, module in enumerate(attending):
        vars(module)["prefix_layer"] = torch.tensor([number], device="cpu")


def as_tree(path: ForwardPath, batch: Batch, start: int, least: int = LEAST_SHARED) -> Batch:
    """Turns a packed batch into a tree. All of its sequences begin with the open prefixes' `start` tokens."""
    sequences = np.split(batch["inputs"]["input_ids"][0].numpy(), np.cumsum(batch["lengths"])[:-1])
    tree = Tree.of(sequences, start, least)
    if not any(tree.shared):
        return batch
    rows = torch.from_numpy(np.concatenate([own for _, own in sorted(zip(tree.order, tree.rows(), strict=True))]))
    moved = {name: rows[batch[name]] for name in ("labelled", "last") if name in batch}
    return batch | moved | _laid_out(path, batch, sequences, tree, is_prefix=False)


def with_merged_targets(batch: Batch, first_row: int) -> Batch:
    """Keeps the targets from `first_row` on, and merges those that repeat into counts, for a summed loss."""
    pairs = np.stack([batch["labelled"], batch["targets"]])
    base = int(pairs[1].max(initial=0)) + 1
    merged, counts = np.unique((pairs[0] * base + pairs[1])[pairs[0] >= first_row], return_counts=True)
    columns = map(torch.from_numpy, (*np.divmod(merged, base), counts))
    return batch | dict(zip(("labelled", "targets", "counts"), columns, strict=True))


def prefix_batch(path: ForwardPath, ids: np.ndarray, start: int, labelled: Sequence[Example] = ()) -> Batch:
    """The batch of the prefix `ids[start:]`. The `labelled` examples' targets in it are learned with it."""
    batch = idle_batch(path, ids)
    targets = np.array([example.labels[start + 1 : len(ids) + 1] for example in labelled], np.int64)  # type: ignore[index]
    targets = targets.reshape(-1, len(ids) - start)
    rows = np.nonzero(targets != IGNORED)[1] + start
    batch |= {"labelled": torch.from_numpy(rows), "targets": torch.from_numpy(targets[targets != IGNORED])}
    laid_out = _laid_out(path, batch, [ids], Tree([0], [len(ids)], [start]), is_prefix=True)
    return with_merged_targets(batch, start) | laid_out | {"start": start}


def idle_batch(path: ForwardPath, ids: np.ndarray = IDLE) -> Batch:
    """A batch that has nothing to learn."""
    nothing = torch.zeros(0, dtype=torch.int64)
    return ForwardPath.collate(path, [Example(ids)]) | {"labelled": nothing, "targets": nothing}


def joined_to(prefixes: OpenPrefixes, batch: Batch) -> Batch:
    """Links the batch to the step's open prefixes, which it then keeps alive."""
    if tree := batch["inputs"].get("tree"):
        prefixes.attach(tree.span)
    return batch | {"prefixes": prefixes}


def run_prefix(path: ForwardPath, batch: Batch, *, opens: bool) -> Tensor:
    """Opens or closes a prefix. Closing gives a loss whose backward pass adds the branches' gradients."""
    start = batch.get("start")
    prefix = None if start is None else batch["prefixes"].open(start) if opens else batch["prefixes"][start]
    hidden = path.hidden_states(batch) if prefix is None or prefix.output is None else prefix.output
    if prefix:
        prefix.output = hidden if opens and torch.is_grad_enabled() else None
    # Sharded engines pair up the ranks' modules, so opening runs the head too, on no token.
    with torch.set_grad_enabled(torch.is_grad_enabled() and not opens):
        return path.head_loss(hidden, batch)


def _laid_out(path: ForwardPath, batch: Batch, sequences: list[np.ndarray], tree: Tree, *, is_prefix: bool) -> Batch:
    index = TreeIndex.of(tree, is_prefix=is_prefix)
    ids = np.concatenate([sequences[n][shared:] for n, shared in zip(tree.order, tree.shared, strict=True)])
    inputs = batch["inputs"] | {
        "input_ids": torch.from_numpy(ids.astype(np.int64))[None],
        "position_ids": index.positions[None, tree.prefix :] + path.shape.first_position,
        "cu_seq_lens_q": torch.tensor([0, *itertools.accumulate(tree.lengths)], dtype=torch.int32),
        "tree": index,
    }
    inputs |= {"attention_rows": lay_in_rows(tree.lengths)} if path.shape.in_rows else {}
    if not path.vision:
        return {"inputs": inputs}
    on_host = {"rows": index.rows.numpy().copy(), "computed": index.computed.numpy().copy()}  # workers move tensors
    return {"inputs": inputs, "sequences": [sequences[n] for n in tree.order]} | on_host
