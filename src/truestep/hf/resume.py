"""A script's checkpoints: what they keep of transformers' state, and which one a run goes on from."""

import dataclasses
import json
import math
import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerState
from typing_extensions import override

from truestep.checkpoint import format
from truestep.checkpoint.codec import decode
from truestep.checkpoint.discovery import candidates, first_valid
from truestep.checkpoint.reader import Checkpoint
from truestep.checkpoint.writer import claim_files
from truestep.errors import UsageError
from truestep.hf import internals
from truestep.hf.handback import keep_trainer_out
from truestep.hf.steps import ScriptSteps
from truestep.hf.takeover import TransformersCheckpoint
from truestep.launch.environment import is_restart
from truestep.loop.callbacks import Callback
from truestep.loop.context import Context, state_of
from truestep.loop.resume import Resumption


class TrainerStateKeeper(Callback):
    """Keeps transformers' state in checkpoints, and makes each one a folder that `from_pretrained` loads."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.unlogged: list[float] = []  # the steps' losses since the last line
        self.restored: TrainerState | None = None

    @override
    def state_dict(self) -> dict[str, Any]:
        own = {"state": json.dumps(dataclasses.asdict(self._trainer.state)), "unlogged": self.unlogged}
        return own | {"groups": self._trainer.session.parameter_groups}  # for `export --format trainer`

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored, self.unlogged = TrainerState(**json.loads(state["state"])), list(state["unlogged"])

    @override
    def on_checkpoint(self, context: Context, path: Path) -> None:
        state = state_of(context)
        staged = state.folder.path / ".model.partial"

        def add_model() -> None:
            shutil.rmtree(staged, ignore_errors=True)
            with internals.building_whole_models():
                state.libraries.export(Checkpoint(path), "model", staged, state.final_dtype)
            for file in list(staged.iterdir()):
                file.replace(path / file.name)
            staged.rmdir()

        if internals.saves_its_own_way(self._trainer):
            internals.save_for_checkpoint(self._trainer, path)
        else:
            state.folder.on_chief(add_model)
        state.folder.on_chief(lambda: keep_trainer_out(path))
        state.folder.on_chief(lambda: claim_files(path))
        if self._trainer.args.push_to_hub:
            internals.push_checkpoint(self._trainer, path)


class ScriptResumption(Resumption):
    """As in transformers, a run resumes only when it is told to, and may take over a checkpoint of that Trainer's."""

    start_afresh = "call train() without resume_from_checkpoint"

    def __init__(
        self,
        trainer: Any,
        source: ScriptSteps,
        keeper: TrainerStateKeeper,
        best_metric: str,
        asked: str | Path | bool | None,
    ) -> None:
        super().__init__(state_of(trainer.session.context))
        self._trainer, self._source, self._keeper, self._best_metric = trainer, source, keeper, best_metric
        self._asked = asked
        self._taken_over: TransformersCheckpoint | None = None

    @override
    def choose(self, asked: Path | None) -> Checkpoint | None:
        folder, resume = self.state.folder, self._asked
        if is_restart() and folder.on_chief(lambda: bool(format.own_checkpoints(folder.path))):
            resume = True
        if not resume:
            return None
        if resume is True and not folder.checkpoints():
            raise UsageError(f"No valid checkpoint found in output directory ({folder.path}).")
        paths = folder.on_chief(lambda: candidates(folder.path if resume is True else Path(resume).absolute()))
        if format.is_from_hf_trainer(paths[0]):
            self._taken_over = TransformersCheckpoint(paths[0])
            return None
        return first_valid(paths, self.state.notice, self.state.ranks, start_afresh=self.start_afresh)

    @override
    def after_restore(self, stored: Checkpoint | None) -> None:
        if self._taken_over:
            self._take_over(self._taken_over)
        if stored is None or stored.path.resolve().parent != self.state.folder.path.resolve():
            self.state.folder.make_way()  # type: ignore[attr-defined]

    @override
    def load_best(self, path: Path) -> None:
        if not (path := Path(self.state.progress.best_path or path)).exists():
            raise UsageError(
                f"The best checkpoint, {path}, is gone. Restore it, or take the last step's model with "
                "load_best_model_at_end=False. Then call train(resume_from_checkpoint=True)."
            )
        if format.is_from_hf_trainer(path):
            TransformersCheckpoint(path).load(self._trainer.session.engine, None)
        else:
            best = first_valid([path], self.state.notice, self.state.ranks)
            self._source.load(best, decode(best.state["source"]))

    def _take_over(self, theirs: TransformersCheckpoint) -> None:
        state, stored, per_epoch = self.state, theirs.state, self._source.steps_per_epoch
        step = stored.global_step
        if per_epoch and stored.epoch and abs(step / stored.epoch - per_epoch) >= 1:
            raise UsageError(
                f"An epoch had {round(step / stored.epoch)} steps in {theirs.path}, and has {per_epoch} here. Keep the "
                "data, and the product of the processes, per_device_train_batch_size and gradient_accumulation_steps."
            )
        if step % self._source.repeats:
            raise UsageError(
                f"{theirs.path} lies between two steps on the same rollouts, which TRL does not save. Resume from a "
                f"checkpoint whose step is a multiple of num_iterations, {self._source.repeats}."
            )
        lost = theirs.load(self._trainer.session.engine, self._trainer.session.parameter_groups)
        self._source.go_to(*(divmod(step, per_epoch) if per_epoch else _place_in_stream(stored)))
        state.step = state.progress.good_step = step
        self._keeper.restored = stored
        if stored.best_model_checkpoint and stored.best_metric is not None:
            best = theirs.path.with_name(Path(stored.best_model_checkpoint).name)
            state.progress.best_step, state.progress.best_path = stored.best_global_step, str(best)
            state.progress.best_evaluation = {self._best_metric: stored.best_metric}
        state.notice(f"Resuming from {theirs.path}, which transformers wrote. Not carried over: {'; '.join(lost)}.")


def _place_in_stream(stored: TrainerState) -> tuple[int, int]:
    """Returns the epoch and the position in it. For a stream, transformers counts a step as 1 / max_steps epochs."""
    epoch = max(math.ceil(stored.epoch) - 1, 0)
    return epoch, round((stored.epoch - epoch) * stored.max_steps)
