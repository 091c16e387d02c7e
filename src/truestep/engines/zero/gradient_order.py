"""One order in which all ranks hand their gradients to ZeRO."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from truestep.patching import patched


@contextlib.contextmanager
def reducing_in_fixed_order(engine: Any, blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Holds a block's gradients back, and hands them to ZeRO in an order that all ranks share.

    ZeRO pairs up the ranks' gradients by the order in which they arrive. A compiled block gives them in another order
    than an eager one, and a rank may run a block eagerly on its own: for its row's length, or as compiling has failed.
    """
    optimizer, held, late = engine.optimizer, dict[int, tuple[Any, ...]](), dict[int, tuple[Any, ...]]()
    if not hasattr(optimizer, "reduce_ready_partitions_and_remove_grads"):  # stage 1 in bf16 reduces flat buffers
        yield
        return
    reduce, finish = (
        optimizer.reduce_ready_partitions_and_remove_grads,
        optimizer.independent_gradient_partition_epilogue,
    )
    trained = [id(each) for each in engine.module.parameters() if each.requires_grad]
    inside = [[id(each) for each in block.parameters() if each.requires_grad] for block in set(blocks)]
    in_blocks = collections.Counter(key for own in inside for key in own)
    owned = [[key for key in own if in_blocks[key] == 1] for own in inside]
    block_of = {key: own for own in owned for key in own}
    has_reached_blocks = False

    def release(waiting: dict[int, tuple[Any, ...]], order: list[int]) -> None:
        for key in reversed(order):
            if arguments := waiting.pop(key, None):
                reduce(*arguments)

    def arrive(parameter: Any, *group: int) -> None:
        nonlocal has_reached_blocks
        has_reached_blocks |= (key := id(parameter)) in in_blocks
        if (block := block_of.get(key)) is None:
            # A weight that blocks share or are handed arrives amid one block's gradients, at no fixed place.
            late[key] = parameter, *group
            if not has_reached_blocks:
                release(late, [key])
            return
        if held and block is not (last := block_of[next(iter(held))]):  # some of its parameters went unused
            release(held, last)
        held[key] = parameter, *group
        if len(held) == len(block):
            release(held, block)

    def release_and_finish() -> None:
        nonlocal has_reached_blocks
        release(held, trained)
        release(late, trained)
        has_reached_blocks = False
        finish()

    with (
        patched(optimizer, "reduce_ready_partitions_and_remove_grads", arrive),
        patched(optimizer, "independent_gradient_partition_epilogue", release_and_finish),
    ):
        yield
