"""What a `DeepSpeedTrial` gets from truestep, besides what every trial does."""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from typing_extensions import override

from truestep.checkpoint.format import list_checkpoints
from truestep.determined import manual
from truestep.determined.mpu import ModelParallelUnit, make_data_parallel_mpu, make_deepspeed_mpu
from truestep.determined.state import Experiment, TrialState
from truestep.engines.base import Engine
from truestep.engines.hardware import to_device
from truestep.engines.internals import tree_map_only
from truestep.errors import TrialError
from truestep.loop.context import Context
from truestep.loop.record.own_files import TENSORBOARD
from truestep.loop.state import LoopState

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

EngineT = TypeVar("EngineT")


class DeepSpeedTrialContext(Context):
    """The context that `truestep.init` makes. It serves native trials too."""

    def __init__(self, state: LoopState, experiment: Experiment) -> None:
        super().__init__(state)
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed needs it, also without a launcher
        self.models: list[Any] = []
        """The wrapped DeepSpeed engines."""
        self._own = TrialState(state, experiment, make_data_parallel_mpu(self.distributed))
        self._writer: SummaryWriter | None = None

    # Setting up.

    @override
    def wrap(self, *args: Any, **kwargs: Any) -> Engine:
        manual.require_group()
        return super().wrap(*args, **kwargs)

    def wrap_model_engine(self, model: EngineT) -> EngineT:
        """Registers what `deepspeed.initialize` returned. The first engine sets the batch sizes and the topology."""
        from truestep.engines.zero.adopted import AdoptedEngine

        if any(model is known for known in self.models):
            raise TrialError("`wrap_model_engine` got an engine that is already wrapped. Wrap each once.")
        name = f"model_{len(self.models) + 1}" if self.models else "model"
        engine = self._own.engines[name] = AdoptedEngine(name, model, self.distributed, self.notice)
        self._state.cleanup.enter_context(engine.cleanup)
        if not self.models and engine.is_pipeline:
            self._own.mpu = make_deepspeed_mpu(engine.deepspeed.mpu)
        self._state.export_with(name, engine.model)
        self.models.append(model)
        return model

    def set_mpu(self, mpu: ModelParallelUnit) -> None:
        """Says which ranks share data, for model parallelism other than DeepSpeed's pipeline."""
        self._own.first("set_mpu")
        if self._own.has_custom_mpu:
            raise TrialError("`set_mpu` was called twice. Call it once: all engines share one ModelParallelUnit.")
        if not isinstance(mpu, ModelParallelUnit) or not 0 <= mpu.data_parallel_rank < mpu.data_parallel_world_size:
            raise TrialError(f"`set_mpu` got {mpu!r}. Give a ModelParallelUnit whose rank is below its world size.")
        self._own.mpu, self._own.has_custom_mpu = mpu, True

    def disable_auto_grad_accumulation(self) -> None:
        """`train_batch` is then called once for each batch, and runs all its micro-batches."""
        self._own.accumulates_manually = True

    def disable_dataset_reproducibility_checks(self) -> None:
        """Allows any loader. Sharding it, and skipping it on a resume, are then the trial's to do."""
        self._own.allows_foreign_loaders = True

    def set_profiler(self, *args: Any, **kwargs: Any) -> None:
        """Profiles training with `torch.profiler.profile(*args, **kwargs)`, into the TensorBoard folder."""
        kwargs.setdefault("on_trace_ready", torch.profiler.tensorboard_trace_handler(str(self.get_tensorboard_path())))
        self._own.profiler = torch.profiler.profile(*args, **kwargs)

    # Batches.

    @property
    def use_pipeline_parallel(self) -> bool:
        return any(engine.is_pipeline for engine in self._own.engines.values())

    def get_train_micro_batch_size_per_gpu(self) -> int:
        return self._own.first("get_train_micro_batch_size_per_gpu").deepspeed.train_micro_batch_size_per_gpu()

    def get_num_micro_batches_per_slot(self) -> int:
        return self._own.first("get_num_micro_batches_per_slot").deepspeed.gradient_accumulation_steps()

    def get_per_slot_batch_size(self) -> int:
        """One replica's examples in a batch. Before an engine is wrapped, from hparams' global_batch_size."""
        if not self._own.engines:
            return self.get_global_batch_size() // self.distributed.size
        return self.get_train_micro_batch_size_per_gpu() * self.get_num_micro_batches_per_slot()

    def get_global_batch_size(self) -> int:
        """All replicas' examples in a batch. Before an engine is wrapped, hparams' global_batch_size."""
        stated = (self._own.experiment.hparams or {}).get("global_batch_size") or self.recipe.global_batch_size
        if stated and not self._own.engines:
            return stated
        self._own.first("get_global_batch_size")
        return self.get_per_slot_batch_size() * self._own.mpu.data_parallel_world_size

    def get_initial_batch(self) -> int:
        """The batches trained before this start. Before `fit`, by the newest checkpoint in the run's folder."""
        if self._own.initial_batch is not None:
            return self._own.initial_batch
        return 0 if self._state.folder.overwrite else max(list_checkpoints(self.output_dir), default=0)

    def current_train_batch(self) -> int:
        if self._own.batch_index is None:
            raise TrialError("`current_train_batch` has no answer before `fit`. Ask in `train_batch` or a callback.")
        return self._own.batch_index

    def current_train_epoch(self) -> int:
        return self._place_in_epoch(0)[0]

    def is_epoch_start(self) -> bool:
        return self._place_in_epoch(0)[1] == 0

    def is_epoch_end(self) -> bool:
        return self._place_in_epoch(1)[1] == 0

    def to_device(self, data: Any) -> Any:
        """Moves tensors and NumPy arrays, at any depth of dicts, lists and tuples."""
        data = tree_map_only(
            np.ndarray, lambda array: torch.tensor(array) if array.dtype.kind in "biufc" else array, data
        )
        return to_device(data, self.device)

    def set_stop_requested(self, stop_requested: bool) -> None:
        """Ends the run after this batch, with a validation and a checkpoint. One rank's request is enough."""
        self._state.stop_requested = bool(stop_requested)

    def get_stop_requested(self) -> bool:
        return self._state.stop_requested

    # The experiment.

    def get_hparams(self) -> Any:
        if self._own.experiment.hparams is None:
            raise TrialError("`get_hparams` has nothing to give. Pass `hparams` to `truestep.init`.")
        return self._own.experiment.hparams

    def get_hparam(self, name: str) -> Any:
        if name not in (self._own.experiment.hparams or {}):
            raise TrialError(f"`get_hparam` found no {name!r}. Add it to the `hparams` of `truestep.init`.")
        return self.get_hparams()[name]

    def get_experiment_config(self) -> Any:
        if self._own.experiment.exp_conf is None:
            raise TrialError("`get_experiment_config` has nothing to give. Pass `exp_conf` to `truestep.init`.")
        return self._own.experiment.exp_conf

    def get_data_config(self) -> Any:
        return self.get_experiment_config().get("data", {})

    def get_trial_seed(self) -> int:
        return self.recipe.seed

    def get_tensorboard_path(self) -> Path:
        return self.output_dir / TENSORBOARD

    def get_tensorboard_writer(self) -> "SummaryWriter":
        """This rank's writer, which is closed for you."""
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            folder, step = self.get_tensorboard_path() / f"rank-{self.distributed.rank}", self.get_initial_batch()
            if not step:  # what is there belongs to a run that was overwritten, or never saved
                shutil.rmtree(folder, ignore_errors=True)
            self._writer = self._state.cleanup.enter_context(SummaryWriter(str(folder)))
        return self._writer

    def _place_in_epoch(self, ahead: int) -> tuple[int, int]:
        batch = self.current_train_batch() + ahead
        return divmod(batch, self._own.steps_per_epoch) if self._own.steps_per_epoch else (0, batch)


def trial_state_of(context: DeepSpeedTrialContext) -> TrialState:
    return context._own
