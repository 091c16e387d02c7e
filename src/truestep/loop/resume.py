"""Which checkpoint a run resumes from, and whether it may."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truestep.checkpoint import format
from truestep.checkpoint.discovery import candidates, first_valid
from truestep.checkpoint.reader import Checkpoint, Damaged
from truestep.config.as_json import as_json
from truestep.config.recipe import LENGTH_FIELDS, SCHEDULE_FIELDS, Recipe
from truestep.errors import TrialError, UsageError
from truestep.launch.environment import is_restart
from truestep.loop.options import FitOptions
from truestep.loop.progress import Progress
from truestep.loop.record.own_files import DOWNLOADED
from truestep.loop.state import LoopState
from truestep.loop.steps.source import StepSource


class Resumption:
    """Where a run goes on from: the checkpoint that was asked for, or else the newest in its own folder."""

    start_afresh = "choose another --output_dir, or start afresh with --overwrite_output_dir"  # ends a refusal

    def __init__(self, state: LoopState) -> None:
        self.state = state

    def choose(self, asked: Path | None) -> Checkpoint | None:
        state, folder = self.state, self.state.folder
        folder.refresh()
        own = [] if folder.overwrite else list(folder.checkpoints().values())[::-1]
        paths = own
        if asked is not None:
            source = asked.resolve()
            is_own = folder.path.resolve() in (source, source.parent)
            if is_own:
                folder.overwrite = False  # or the checkpoint would be removed
            # The same command, run again after its folder has got further, must not go back.
            is_repeat = own and (is_restart() or folder.record.get("resumed_from") == str(source))
            if own and not is_repeat and not is_own:
                raise UsageError(
                    f"{folder.path} holds checkpoints of its own, and the resume is from {asked}. "
                    "Choose another --output_dir, or give --overwrite_output_dir."
                )
            if not is_repeat:
                folder.on_chief(lambda: folder.uploads.repair(source) if folder.uploads and is_own else None)
                paths = folder.on_chief(lambda: candidates(asked))
        return first_valid(paths, state.notice, state.ranks, folder.opened) if paths else None

    def after_restore(self, stored: Checkpoint | None) -> None:
        """Runs just before the run takes its folder over."""

    def load_best(self, path: Path) -> None:
        """For a run that writes no final model: loads the best step, from `path` unless an earlier run has it."""
        raise NotImplementedError


def stored_state(state: LoopState, asked: str | None) -> dict[str, Any] | None:
    """Reads the state.json that `fit` is going to resume from, so that the trial can be built as it was then."""
    folder = state.folder

    def read() -> dict[str, Any] | None:
        own = [] if folder.overwrite else list(format.own_checkpoints(folder.path).values())[::-1]
        for path in candidates(Path(asked)) if asked else own:
            with contextlib.suppress(Damaged, OSError, ValueError, KeyError):
                return Checkpoint(path).state
        return None

    return folder.on_chief(read)


def judged_by(source: StepSource, options: FitOptions) -> dict[str, Any]:
    metric = f"{'a greater' if options.sign_of_better > 0 else 'a lower'} {options.best_metric}"
    return {"what counts as better": metric, "the evaluation data": source.evaluation_identity()}


def generation_flags(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Picks from a run's record or description the flags that change its scores, but not its losses."""
    names = ("predict_with_generate", "generation_max_length", "generation_num_beams")
    return {name: value for name in names if (value := settings.get("data", {}).get(name))}


def generation_change(state: LoopState) -> str | None:
    before, now = (generation_flags(each) for each in (state.folder.record or state.description, state.description))
    return next((f"--{name} has changed" for name in before | now if before.get(name) != now.get(name)), None)


def evaluation_change(stored: Checkpoint, state: LoopState, now: dict[str, Any]) -> str | None:
    """Says why the stored evaluations cannot be compared with new ones, or returns None if they can."""
    progress = Progress.of(stored)
    before, watches_loss = progress.judged_by, now["what counts as better"].endswith(("loss", "perplexity"))
    if before is None:  # the first release did not store it, so the flags in the record are compared
        flags = {
            "what counts as better": ("run", "metric_for_best_model"),
            "the evaluation data": ("data", "validation_file"),
        }
        before, now = (
            {name: Path(str(settings.get(group, {}).get(flag))).name for name, (group, flag) in flags.items()}
            for settings in (state.folder.record or state.description, state.description)
        )
    changed = [name for name in now if before[name] != now[name]]
    change = f"{changed[0]} has changed" if changed else None if watches_loss else generation_change(state)
    return None if progress.evaluated_step is None else change


def check_same_run(stored: Checkpoint, state: LoopState, source: StepSource, start_afresh: str) -> None:
    saved, engines = stored.state, list(source.engines)
    if sorted(saved["engines"]) != sorted(engines):
        raise TrialError(
            f"{stored.path} holds the engines {sorted(saved['engines'])}, and this trial wrapped {sorted(engines)}. "
            "Wrap the same models under the same names, or start afresh in another folder."
        )
    old, new = as_json(Recipe()) | saved["recipe"], as_json(state.recipe)
    changes = [
        f"{name} was {old[name]}, and is {new[name]}"
        for name in new
        if name not in LENGTH_FIELDS and old[name] != new[name]
    ]
    old, new = saved["identity"] | state.migrated_identity, json.loads(json.dumps(source.identity()))
    changes += [
        f"{name} has changed" if name.endswith("content") else f"{name} was {old.get(name)}, and is {new.get(name)}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    if changes:
        others = start_afresh
        if state.folder.record.get(DOWNLOADED):
            others = "or leave the store to the run that it holds: choose another --checkpoint_url and --output_dir"
        raise UsageError(
            f"Cannot resume {stored.path}, which would then be another run: {'; '.join(changes)}. Undo that, {others}."
        )
    _check_length(stored, state, start_afresh)
    if (before := saved["layout"]["mixed_precision"]) != state.layout.mixed_precision:
        state.notice(f"Mixed precision changes from {before} to {state.layout.mixed_precision} with this resume.")
    if saved["layout"].get("master_weights", True) and not state.layout.master_weights:
        state.notice("The master weights are rounded to bf16 with this resume.")


def _check_length(stored: Checkpoint, state: LoopState, start_afresh: str) -> None:
    old, new = stored.state["total_steps"], state.total_steps
    if old is None or new is None or old == new:
        return
    follows_length = state.recipe_fields_used.issuperset(SCHEDULE_FIELDS)
    if new < stored.step or (new < old and follows_length):
        raise UsageError(
            f"Cannot shorten the run in {stored.path} from {old} steps to {new}: "
            f"max_steps and num_train_epochs may only grow. Or {start_afresh}."
        )
    effect = "Its scheduler resumes from where it was."
    if follows_length:
        effect = (
            f"From step {stored.step + 1} the rate follows the {state.recipe.lr_scheduler_type} schedule of a "
            f"{new}-step run, so a decayed rate rises again. The steps taken stay as they were."
        )
    state.notice(f"The run's length changes from {old} steps to {new}. {effect}")
