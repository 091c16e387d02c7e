"""The one step that every engine takes, and the few things that an engine supplies for it."""

import abc
import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from truestep.compile.blocks import BlockForward, find_blocks
from truestep.data.batching.seeds import seed_generators, seed_of
from truestep.data.batching.window import Role, Window
from truestep.engines import internals
from truestep.engines.lockstep import Lockstep
from truestep.engines.losses import Losses, named_sums, share_of_mean
from truestep.engines.offload import offloading_inputs
from truestep.engines.optim import optimizer_setup
from truestep.engines.optim.optimizer_setup import OptimizerSource
from truestep.engines.optim.relay import OptimizerRelay
from truestep.engines.runtime import Runtime, Update
from truestep.engines.state import Shard, buffers, full_shape, whole_state
from truestep.engines.window_loss import WindowLoss, WindowPasses, split_rows
from truestep.errors import TrialError, UsageError
from truestep.patching import patched


class Runner(nn.Module):
    """The module that an engine wraps. A loss runs inside its forward, where sharded parameters can be read."""

    def __init__(self, model: nn.Module, runtime: Runtime) -> None:
        super().__init__()
        self.model = model
        self._device_type, self._dtype = runtime.ranks.device.type, runtime.dtype

    @override
    def forward(self, function: Callable[[nn.Module], Any]) -> Any:
        if self._dtype == torch.float32:
            return function(self.model)
        with torch.autocast(self._device_type, self._dtype):
            return function(self.model)


class Engine(abc.ABC):
    """A model on the run's layout. `Context.wrap` makes one."""

    def __init__(self, name: str, model: nn.Module, optimizer: OptimizerSource | None, runtime: Runtime) -> None:
        self.name, self.model, self.runtime = name, model, runtime
        self.optimizer: Optimizer | None = None
        self.relay: OptimizerRelay | None = None  # steps an optimizer that needs whole parameters, or fp32 copies
        self.scheduler: Any = None
        self.runner = Runner(model, runtime)
        self.cleanup = contextlib.ExitStack()  # undoes what others have done to the model for this engine
        self.blocks = find_blocks(model)
        self._patches = contextlib.ExitStack()  # the engine's own, which outlast a script's single call
        self._prepare_blocks(trains=optimizer is not None)
        if not runtime.layout.master_weights:
            optimizer_setup.narrow_weights(model)
        elif optimizer is not None:
            optimizer_setup.widen_trained_weights(name, model, runtime)
        if optimizer is None:
            model.requires_grad_(False).eval()
        else:
            model.train()
            self.optimizer = optimizer_setup.checked_optimizer(name, model, optimizer)
            self._kept_groups = optimizer_setup.keep_trained_only(name, model, self.optimizer)
            self.relay = optimizer_setup.relay_for(self.optimizer, model, runtime, is_sharded=self.shards_optimizer)
        self.stepped = self.relay or self.optimizer  # the optimizer that holds the engine's own tensors
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._distribute()
        if self.gathered_modules and not runtime.layout.spares_activations:  # which unmaps smaller blocks too
            sizes = (sum(full_shape(each).numel() for each in block.parameters()) for block in self.blocks)
            internals.return_large_blocks(runtime.dtype.itemsize * max(sizes, default=0))
        self.parameters = dict(model.named_parameters())
        if self.relay:
            self.relay.attach(self.shards())
        if self.relay and not self.shards_optimizer:
            self._patches.callback(self.relay.detach)
        self.replica = (runtime.ranks.rank, runtime.ranks.size)
        self._has_buffers = bool(buffers(model))
        runtime.trained += self.trained
        is_checked = self.needs_lockstep and runtime.ranks.size > 1
        self.lockstep = Lockstep(runtime.ranks, name, self.gathered_modules, self.trained) if is_checked else None

    # What an engine supplies.

    needs_lockstep = False  # every micro-batch holds collectives, so ranks must run the same ones
    shards_optimizer = False
    shards_weights = False
    keeps_graphs = True  # if false, a shared prefix is computed again for its backward pass
    gathered_modules: Sequence[nn.Module] = ()  # each holds a collective in its forward

    @abc.abstractmethod
    def _distribute(self) -> None:
        """Puts the model and the optimizer on the ranks."""

    @abc.abstractmethod
    def _micro_step(self, objective: Callable[[nn.Module], Tensor], *, last: bool) -> None:
        """Adds the gradient of `objective(model)`, averaged over ranks, to the step's."""

    @abc.abstractmethod
    def _apply_gradients(self) -> float:
        """Clips, steps unless the norm is not finite, and clears the gradients. Returns the norm before clipping."""

    @abc.abstractmethod
    def shards(self, *, writing: bool = False) -> Iterator[Shard]:
        """Yields this rank's master weights a tensor at a time. Writes to them take effect when the iterator ends."""

    loss_scaler: Any = None  # under fp16: has `scale`, `can_shrink`, `state()` and `restore(state)`
    shards_stay_valid = True  # false where a shard is in memory only while it is the current one

    def discard_gradients(self) -> bool:
        """Forgets a half-done step, if this engine can."""
        return False

    def whole_weights(self) -> contextlib.AbstractContextManager[Any]:
        """For many forward passes without gradients. Every rank must enter, and may then run the model on its own."""
        return contextlib.nullcontext()

    # What users call.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's forward, for use inside another engine's loss or in evaluation."""
        return self.run(lambda model: model(*args, **kwargs))

    def run(self, function: Callable[[nn.Module], Any]) -> Any:
        """`function(model)`, in the run's precision and with sharded parameters at hand. Every rank must call it."""
        return self.runner(function)

    def update(
        self, window: Window, loss: Callable[[nn.Module, Any], Losses], window_loss: WindowLoss | None = None
    ) -> Update:
        """One optimizer step on the window's mean loss. `loss(model, batch)` gives a micro-batch's sum.

        With `window_loss(model, rows)`, `loss` also gives tensors of rows, and that gets those of the whole window.
        """
        if self.optimizer is None:
            raise TrialError(f"`update` was called on {self.name!r}, which is frozen. Give `wrap` an optimizer for it.")
        learning_rate = float(self.optimizer.param_groups[0]["lr"])
        scale = self.loss_scaler and self.loss_scaler.state()
        if self.relay:
            self.relay.seed = seed_of(self.runtime.seed, "rounding", window.step, len(self.runtime.updates))
        while True:
            passes = window_loss and WindowPasses(window_loss, self.runtime.ranks.mesh.data)
            with freezing(set(self.runtime.trained).difference(self.trained)):
                on_device = self._accumulate(window, loss, passes)
            self.runtime.while_device_works()
            # Read before the optimizer starts, so that the host can go on to the next step while it runs.
            sums = {name: value.item() for name, value in on_device.items()}
            whole = {name: value.item() for name, value in passes.terms.items()} if passes else {}
            self.runtime.before_weights_change()
            started = time.perf_counter()
            could_shrink = self.loss_scaler is not None and self.loss_scaler.can_shrink
            grad_norm = self._apply_gradients()
            seconds = time.perf_counter() - started
            terms = self._means(sums, window) | whole
            # When fp16 overflows depends on the layout, so the window is redone at a lower scale and not lost.
            if math.isfinite(grad_norm) or not could_shrink or not math.isfinite(sum(terms.values())):
                break
        if scale and not math.isfinite(grad_norm):  # a lower loss scale did not help, so the earlier one comes back
            self.loss_scaler.restore(scale)
        self.advance_schedule()
        self._take_chiefs_buffers()
        if window.sum_check:
            window.sum_check.judge(self, window, loss, terms)
        update = Update(self.name, sum(terms.values()), terms, grad_norm, learning_rate, seconds)
        self.runtime.updates.append(update)
        return update

    def state_dict(self) -> dict[str, Tensor]:
        """The plain model's whole state on the CPU, with the master weights if any. Every rank must call it."""
        return whole_state(self.model, self.shards(), self.runtime.ranks, self.parameters)

    def take_changed_weights(self) -> None:  # noqa: B027
        """After a script has written to its model, for an engine that keeps the weights a second time."""

    def release(self) -> None:
        """Closes the engine, and leaves the model for another one."""
        self.close()

    def close(self) -> None:
        self.cleanup.close()
        self._patches.close()
        if self.lockstep:
            self.lockstep.close()

    # The step.

    def _accumulate(
        self, window: Window, loss: Callable[[nn.Module, Any], Losses], passes: WindowPasses | None
    ) -> dict[str, Tensor]:
        runtime, ranks = self.runtime, self.runtime.ranks.mesh.data
        sums: dict[str, Tensor] = {}
        if passes:
            self._look_ahead(window, loss, passes)
        for index, micro_batch in enumerate(window.micro_batches):
            if micro_batch.role == Role.OPENS:
                self.open_prefix(micro_batch)
                continue

            def objective(model: nn.Module, micro_batch: Any = micro_batch, index: int = index) -> Tensor:
                result = micro_batch.run() if micro_batch.run else loss(model, micro_batch.batch)
                terms, rows = split_rows(result) if passes else (named_sums(result), {})
                if window.sum_check:
                    window.sum_check.note(self, loss, terms, micro_batch.examples)
                # Engines average gradients over ranks, and the step needs their sum. A filler counts for nothing.
                factor = ranks.size if micro_batch.examples or micro_batch.run else 0
                total: Any = sum(term * (factor * share_of_mean(name, window.weights)) for name, term in terms.items())
                if passes:
                    total = total + passes.objective(model, index, rows, is_filler=not micro_batch.examples)
                if not (isinstance(total, Tensor) and total.requires_grad):
                    raise TrialError(f"`loss` does not depend on any trained parameter of {self.name!r}.")
                if self.lockstep:
                    self.lockstep.check_gradients(total)
                if factor:
                    sums.update({name: sums.get(name, 0) + term.detach() for name, term in terms.items()})
                return total

            self._seed(window, index)
            with contextlib.nullcontext() if micro_batch.examples else runtime.around_filler():
                self._micro_step(objective, last=index == len(window.micro_batches) - 1)
            runtime.note_progress()
        return sums

    def open_prefix(self, prefix: Any) -> None:
        """Runs a micro-batch whose role is to open a prefix."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.keeps_graphs):
            self.run(lambda _: prefix.run())
        self.runtime.note_progress()

    def _look_ahead(self, window: Window, loss: Callable[[nn.Module, Any], Losses], passes: WindowPasses) -> None:
        """For a `window_loss`: collects the later micro-batches' rows, without gradients."""
        for index, micro_batch in list(enumerate(window.micro_batches))[1:]:
            self._seed(window, index)
            with torch.no_grad(), self.runtime.around_filler():
                _, rows = split_rows(self.run(lambda model: loss(model, micro_batch.batch)))  # noqa: B023
            if micro_batch.examples:
                passes.note(index, rows)
            self.runtime.note_progress()

    def _seed(self, window: Window, index: int) -> None:
        runtime, ranks = self.runtime, self.runtime.ranks.mesh.data
        seed_generators(runtime.seed, window.step, ranks.rank, len(runtime.updates), index, device=ranks.device)

    def _means(self, sums: dict[str, float], window: Window) -> dict[str, float]:
        totals: collections.Counter[str] = collections.Counter()
        for theirs in self.runtime.ranks.mesh.data.allgather(sums):
            totals.update(theirs)
        return {name: total * share_of_mean(name, window.weights) for name, total in totals.items()}

    def advance_schedule(self) -> None:
        # Also after a skipped step, so that the rate stays a function of the step's number.
        if self.scheduler is not None and not isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            internals.mark_as_stepped(self.optimizer)  # type: ignore[arg-type]
            self.scheduler.step()

    def _take_chiefs_buffers(self) -> None:
        """As in DDP, running statistics are the chief's. So a checkpoint holds every rank's, and all evaluate alike."""
        if self._has_buffers and self.runtime.ranks.size > 1:
            internals.broadcast_from_chief(list(buffers(self.model).values()))

    # Construction.

    def _prepare_blocks(self, *, trains: bool) -> None:
        layout, compiler = self.runtime.layout, self.runtime.compiler
        recompute = layout.gradient_checkpointing and trains
        if recompute and not self.blocks:
            raise UsageError(
                f"--gradient_checkpointing found no repeated blocks in {self.name!r}. "
                "Keep the blocks in an nn.ModuleList, or drop the setting."
            )
        if not self.blocks and compiler.active:
            self.blocks = [self.model]
        for block in self.blocks if recompute or compiler.backend else ():
            stand_in = BlockForward(block, compiler, recompute=recompute)
            if layout.activation_offloading:
                stand_in.keeping_inputs = offloading_inputs
            self._patches.enter_context(patched(block, "forward", stand_in))

    def adopt_scheduler(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        optimizer_setup.drop_groups(scheduler, self._kept_groups)


@contextlib.contextmanager
def evaluating(models: Iterable[nn.Module]) -> Iterator[None]:
    """Puts the models in evaluation mode, without gradients. Afterwards each module gets its own mode back."""
    models = list(models)
    modes = [(module, module.training) for model in models for module in model.modules()]
    for model in models:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextlib.contextmanager
def freezing(parameters: Iterable[Tensor]) -> Iterator[None]:
    """A loss may run other engines' models (a GAN's critic), but must leave no gradient in their `parameters`."""
    with contextlib.ExitStack() as stack:
        for parameter in (each for each in parameters if each.requires_grad):
            stack.callback(parameter.requires_grad_(False).requires_grad_, True)
        yield
