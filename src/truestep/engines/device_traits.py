"""What truestep does otherwise on a GPU than on a CPU, where either device could run both ways.

Code asks for a trait and not for the device's type, so that a test can give a CPU the traits of a GPU.
"""

from typing import NamedTuple


class Traits(NamedTuple):
    """The defaults are a CPU's."""

    loads_ahead: bool = False  # the host builds the next window while the device is busy with this one
    copies_batches: bool = False  # a batch is rebuilt around tensors that are on the device
    fills_stated_batches: bool = False  # a stated number of examples for each device is not cut by tokens as well
    attends_in_rows: bool = False  # a pack comes with the layout that the kernels of `cuda_attention` take
    fuses_attention_dropout: bool = False  # torch's attention kernel draws the masks of its weights itself
    redraws_dropout_masks: bool = False  # the backward pass computes a mask again, which saves its memory
    compiles_head: bool = False  # the passes over a chunk of logits are fused, as they are bound by memory
    norms_by_foreach: bool = False  # one kernel takes the norm of many gradients
    overlaps_gathers: bool = False  # ZeRO-3 gathers the next block's weights while it computes
    batches_images: bool = False  # a frozen vision tower takes a pass's images together, which needs more memory
    decodes_in_fixed_shapes: bool = False  # few shapes occur, as kernels and graphs are prepared for each


TRAITS = {"cpu": Traits(), "cuda": Traits(*[True] * len(Traits._fields))}


def traits_of(device_type: str) -> Traits:
    return TRAITS["cpu" if device_type == "cpu" else "cuda"]
