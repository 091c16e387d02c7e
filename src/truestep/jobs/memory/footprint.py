"""What each engine keeps on a rank, as formulas on top of a traced step. `benchmarks/memory.py` checks them."""

from dataclasses import dataclass
from typing import NamedTuple

from truestep.config.layout import Layout
from truestep.engines.device_traits import traits_of
from truestep.engines.hardware import DTYPES
from truestep.engines.optim.relay import ROUND_ELEMENTS
from truestep.engines.zero.config import LIVE
from truestep.jobs.memory.sizes import OptimizerBytes, ParameterCounts, Sizes
from truestep.jobs.memory.trace import StepBytes

_ZERO_SUB_GROUP = 1e9  # DeepSpeed's default, in elements
_ZERO_BUCKET = 2**24  # the least that truestep asks for


class Held(NamedTuple):
    """The bytes that one rank holds, by their use."""

    weights: float
    gradients: float  # and the buffers for them that stay between two micro-batches
    optimizer_state: float
    at_peak: float  # the most that gradients, activations and buffers come to at one time
    offloaded: float = 0


@dataclass(frozen=True)
class Footprint:
    layout: Layout  # with its precision resolved
    sizes: Sizes
    optimizer: OptimizerBytes
    device_type: str
    quantized_width: float | None  # the bytes of a quantized weight, in a model that has those

    def of(self, step: StepBytes) -> Held:
        layout = self.layout
        if layout.engine == "fsdp":
            return self._on_fsdp(step)
        if layout.zero_stage == 3:
            return self._on_zero_3(step)
        is_zero = layout.zero_stage or (layout.zero_stage == 0 and self._width == 2)  # in 16 bits, 0 becomes stage 1
        return self._on_zero_1_or_2(step) if is_zero else self._on_torch(step)

    def least(self, *, counts_frozen: bool) -> float:
        """A sure lower bound of the fullest rank: what must be there together while the optimizer steps."""
        layout, trained = self.layout, self.sizes.whole.trained
        ranks = layout.shards if layout.engine == "fsdp" else self._ranks
        frozen = self._frozen(self.sizes.whole, self._width) * counts_frozen
        frozen /= ranks if layout.engine == "fsdp" or layout.zero_stage == 3 else 1
        stepped = (2 * self._kept * trained + self.optimizer.state) / (ranks if self._shards_optimizer else 1)
        return frozen * (layout.offload_param_device == "none") + stepped * (layout.offload_optimizer_device == "none")

    def _on_torch(self, step: StepBytes) -> Held:
        whole = self._kept * self.sizes.whole.trained
        gradients, backward = whole, step.with_gradients
        if self._ranks > 1:  # DDP's buckets, which gradients move into only in a step's last micro-batch
            gradients = 2 * whole if step.accumulates else whole
            backward = whole + (step.with_gradients if step.accumulates else step.activations)
        state, work = self._optimizer_share(1)
        weights = whole + self._frozen(self.sizes.whole, self._frozen_width)
        return Held(weights, gradients, state, max(backward + self._unpacking, whole + work, gradients))

    def _on_fsdp(self, step: StepBytes) -> Held:
        sizes, ranks, width = self.sizes, self.layout.shards, self._width
        gradients, (state, work) = self._kept * sizes.whole.trained / ranks, self._optimizer_share(ranks)
        root, block = (width * each.trained + self._frozen(each, width) for each in (sizes.outside_blocks, sizes.block))
        # A group's whole gradients are copied into an fp32 buffer, and that is reduced into the rank's share.
        reducing = [self._reducing_width * each.trained for each in (sizes.outside_blocks, sizes.block)]
        gathered = root + 3 * block + self._unpacking  # a block in use, and the next in its buffer and out of it
        first_block = gradients * step.accumulates + step.activations + gathered
        last_block = gradients + gathered + width * sizes.outside_blocks.trained + reducing[1]
        weights = gradients + self._frozen(sizes.whole, self._frozen_width) / ranks
        return Held(weights, gradients, state, max(first_block, last_block, gradients + max(reducing[0], work)))

    def _on_zero_1_or_2(self, step: StepBytes) -> Held:
        layout, trained, width, largest = self.layout, self.sizes.whole.trained, self._width, self.sizes.largest_trained
        share, (state, work) = self._kept * trained / self._ranks, self._optimizer_share(self._ranks)
        weights = width * trained + self._frozen(self.sizes.whole, width)
        bucket, is_mixed = width * _ZERO_BUCKET, width != self._kept
        backward = step.activations + self._unpacking + bucket
        if layout.offload_optimizer_device != "none":
            # DeepSpeed keeps a buffer for one gradient on each side, and one for the new weights on the host.
            gradients: float = self._kept * trained * (layout.zero_stage == 1) + width * largest
            standing = share + width * (largest + trained / self._ranks)
            # Each gradient is widened and added to the host's on the device, and its norm is taken in fp64.
            at_peak = gradients + max(backward, (width + 12) * largest)
            on_host = Held(share, standing, state, standing + work)
            return self._with_host(Held(weights, gradients, 0, at_peak), on_host)
        weights += share * layout.master_weights
        if layout.zero_stage == 2:
            gradients = share
            arriving = 0 if is_mixed or not step.accumulates else share  # a later micro-batch's, until it is added
            stepping = max(8 * largest, work, 0 if is_mixed else share)
            at_peak = gradients + max(backward, arriving + bucket + 2 * width * largest, stepping)
        elif is_mixed:
            gradients = (4 + width) * trained  # the sums, and a micro-batch's own, which are zeroed and kept
            at_peak = gradients + max(backward - bucket, work)
        else:
            gradients = width * trained
            at_peak = max(step.with_gradients + self._unpacking, gradients + max(share + bucket, 8 * largest, work))
        return Held(weights, gradients, state, at_peak)

    def _on_zero_3(self, step: StepBytes) -> Held:
        layout, sizes, ranks, width = self.layout, self.sizes, self._ranks, self._width
        share, (state, work) = self._kept * sizes.whole.trained / ranks, self._optimizer_share(ranks)
        # What is going to be used again within the limit stays gathered.
        gathered = width * min(sizes.whole.total, LIVE + sizes.outside_blocks.total + sizes.block.total)
        backward = max(step.activations + gathered, (2 * width + 4) * sizes.largest_trained) + width * _ZERO_BUCKET
        shards, is_away = width * sizes.whole.total / ranks, layout.offload_param_device != "none"
        here, away = shards * (not is_away), shards * is_away
        here += width * sizes.whole.total / layout.shards * (layout.shards < ranks)  # each group's second copy
        if layout.offload_optimizer_device != "none":
            return self._with_host(Held(here, 0, 0, backward), Held(away + share, 2 * share, state, 2 * share + work))
        sub_group = _ZERO_SUB_GROUP if traits_of(self.device_type).overlaps_gathers else sizes.largest_trained
        stepping = min(share, self._kept * sub_group) + work  # on a flat copy of the group's gradients
        return self._with_host(Held(here + share, share, state, share + max(backward, stepping)), Held(away, 0, 0, 0))

    def _with_host(self, on_device: Held, on_host: Held) -> Held:
        """A CPU's host is its device, and only NVMe takes anything off it."""
        has_nvme = "nvme" in (self.layout.offload_optimizer_device, self.layout.offload_param_device)
        if self.device_type == "cpu" and not has_nvme:
            return Held(*(here + there for here, there in zip(on_device, on_host, strict=True)))
        return on_device._replace(offloaded=on_host.weights + on_host.optimizer_state + on_host.at_peak)

    def _optimizer_share(self, ranks: int) -> tuple[float, float]:
        """The fullest rank's state, and what its step takes for a moment, where so many ranks share the work."""
        optimizer, trained = self.optimizer, self.sizes.whole.trained
        if self.layout.master_weights and (optimizer.is_elementwise or not self._shards_optimizer):
            return optimizer.state / ranks, optimizer.work / ranks
        loads = [0] * ranks  # the relay gives each whole parameter to the rank that has least
        for shape in self.sizes.trained_shapes:
            loads[loads.index(min(loads))] += shape.numel()
        in_round = max(min(ROUND_ELEMENTS[self.device_type], max(loads)), self.sizes.largest_trained)
        # A round's weights and gradients in fp32, and among ranks the buffers in which they travel.
        work = (8 + 2 * self._kept * (ranks > 1)) * in_round + optimizer.work
        return optimizer.state * max(loads) / trained, work

    def _frozen(self, part: ParameterCounts, width: int) -> float:
        if self.quantized_width is None:
            return width * part.frozen
        return width * (part.frozen - part.frozen_linear) + self.quantized_width * part.frozen_linear

    @property
    def _ranks(self) -> int:
        return self.layout.num_processes or 1

    @property
    def _shards_optimizer(self) -> bool:
        return self.layout.engine == "fsdp" or bool(self.layout.zero_stage)

    @property
    def _width(self) -> int:
        """The bytes of a number in the run's arithmetic."""
        return DTYPES[self.layout.mixed_precision].itemsize

    @property
    def _kept(self) -> int:
        """The bytes of a trained weight as the optimizer is given it, and of its summed gradient."""
        return 4 if self.layout.master_weights else 2

    @property
    def _frozen_width(self) -> int:
        """The bytes of a frozen weight on torch and FSDP. DeepSpeed casts every weight."""
        return self._width if self.sizes.is_adapter else self._kept

    @property
    def _reducing_width(self) -> float:
        return self._width + 4 + 4 / self._ranks + 4 * (self.device_type == "cpu")  # gloo reduces one more copy

    @property
    def _unpacking(self) -> float:
        """A quantized layer's matrix is whole while it is in use."""
        return 0 if self.quantized_width is None else self._width * self.sizes.largest_linear
