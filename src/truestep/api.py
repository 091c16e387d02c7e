"""`truestep.init`: from settings to a context, for scripts and for the command line alike."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from truestep.config.fields import local_path
from truestep.config.layout import Layout
from truestep.config.recipe import Recipe
from truestep.config.resolve import resolve_for_script
from truestep.determined import manual, source  # noqa: F401  # which registers a DeepSpeedTrial's steps
from truestep.determined.context import DeepSpeedTrialContext
from truestep.determined.state import Experiment
from truestep.engines.choose import fit_to_device
from truestep.engines.internals import (
    allowing_tf32,
    cpu_has,
    keeping_freed_memory,
    multiplying_bf16_in_fp32,
    unmap_freed_blocks,
)
from truestep.engines.ranks import Ranks, join_ranks
from truestep.errors import TrialError, naming_arguments
from truestep.kernels.matmul import fastest_matmuls
from truestep.launch.environment import is_restart, read_placement
from truestep.launch.failures import reporting_failures
from truestep.loop import signals
from truestep.loop.record.display import Display
from truestep.loop.record.folder import RunFolder
from truestep.loop.record.trackers import chosen_trackers
from truestep.loop.state import Libraries, LoopState
from truestep.models import saving


@contextlib.contextmanager
def init(
    *,
    output_dir: str | os.PathLike[str] | None = None,
    recipe: Recipe | None = None,
    layout: Layout | None = None,
    overwrite_output_dir: bool = False,
    report_to: Sequence[str] = ("tensorboard",),
    checkpoint_url: str | None = None,
    hparams: Mapping[str, Any] | None = None,
    exp_conf: Mapping[str, Any] | None = None,
    distributed: Any = None,
    enable_tensorboard_logging: bool = True,
) -> Iterator[DeepSpeedTrialContext]:
    """Joins the ranks, takes the run's folder, seeds the generators, and yields the context.

    What a launcher was told fills the settings that `recipe` and `layout` leave at their defaults.
    The last four arguments are Determined's.
    """
    experiment = Experiment(hparams, exp_conf, layout)
    trackers = (report_to,) if isinstance(report_to, str) else report_to
    placement = read_placement()
    with reporting_failures(), naming_arguments(_ARGUMENTS):
        recipe, layout, notices = resolve_for_script(recipe, layout, placement.world_size if placement else 1)
        with open_context(
            recipe,
            layout,
            None if output_dir is None else Path(local_path(output_dir)).absolute(),  # a script may change directory
            overwrite=overwrite_output_dir,
            report_to=[name for name in trackers if enable_tensorboard_logging or name != "tensorboard"],
            notices=notices,
            stream=sys.stdout,
            experiment=experiment,
            checkpoint_url=checkpoint_url,
        ) as context:
            _check_distributed(distributed, context.distributed)
            yield context


@contextlib.contextmanager
def open_context(
    recipe: Recipe,
    layout: Layout,
    output_dir: str | os.PathLike[str] | None,
    *,
    overwrite: bool,
    report_to: Sequence[str],
    notices: Sequence[str],
    stream: TextIO | None,
    experiment: Experiment | None = None,
    checkpoint_url: str | None = None,
) -> Iterator[DeepSpeedTrialContext]:
    """`init`, for settings that are already resolved."""
    report_to = chosen_trackers(report_to)
    join = manual.join_for_now if experiment and manual.is_awaited() else join_ranks
    # Among ranks a signal waits for the loop even during set-up. A lone script stays interruptible until `fit`.
    with signals.deferred(when=read_placement() is not None), join(layout.ddp_timeout) as ranks:
        display = Display(stream if ranks.is_chief else None)
        for notice in notices:
            display.notice(notice)
        if output_dir is None:
            output_dir = ranks.broadcast(f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
            display.notice(f"The run's folder is {output_dir}. Give `init` an output_dir to resume by running again.")
        if overwrite and is_restart():
            display.notice("The job was restarted, so it resumes in spite of --overwrite_output_dir.")
        folder = RunFolder(Path(output_dir), ranks, display.notice, overwrite=overwrite and not is_restart())
        with folder.held(checkpoint_url, layout.ddp_timeout):
            state = new_state(recipe, layout, ranks, folder, display, report_to)
            with state.cleanup as stack:
                stack.enter_context(process_settings(state))
                if isinstance(ranks, manual.LateRanks):
                    stack.enter_context(ranks.handed_over())
                yield DeepSpeedTrialContext(state, experiment or Experiment())
        display.repeat_warnings()


def new_state(
    recipe: Recipe, layout: Layout, ranks: Ranks, folder: RunFolder, display: Display, report_to: Sequence[str] = ()
) -> LoopState:
    layout = fit_to_device(layout, ranks.device, display.notice)
    ranks.arrange(layout.sequence_parallel_size)
    return LoopState(recipe, layout, ranks, folder, display, list(report_to), LIBRARIES)


@contextlib.contextmanager
def process_settings(state: LoopState) -> Iterator[None]:
    device, tf32 = state.ranks.device, state.layout.tf32
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_freed_memory(device))
        if state.layout.spares_activations:
            unmap_freed_blocks(2**18)  # holes in a CPU's heap would take up all that these save
        if device.type == "cuda" and tf32 is not None:
            stack.enter_context(allowing_tf32(tf32))
        stack.enter_context(fastest_matmuls(device, state.compiler, state.notice))
        if device.type == "cpu" and state.layout.mixed_precision == "bf16" and not cpu_has("bf16"):
            stack.enter_context(multiplying_bf16_in_fp32())
        if state.layout.mixed_precision != "no" and "transformers" in sys.modules:
            from truestep.models.internals import experts_under_autocast

            stack.enter_context(experts_under_autocast())
        yield


def _check_distributed(stated: Any, ranks: Ranks) -> None:
    found = getattr(stated, "rank", None), getattr(stated, "size", None)
    if stated is not None and found != (ranks.rank, ranks.size):
        raise TrialError(
            f"`init` got distributed={stated!r}, but this is rank {ranks.rank} of {ranks.size}. "
            "Leave it out: the ranks come from the launcher, or from a process group that is already started."
        )


def _sharded_loading(config: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    if "transformers" not in sys.modules:
        return contextlib.nullcontext()
    from truestep.models.internals import sharded_loading

    return sharded_loading(config)


# The flags that a script gives as arguments, and whether each is a switch.
_ARGUMENTS = {field.name: field.default is False for group in (Recipe, Layout) for field in dataclasses.fields(group)}
_ARGUMENTS |= {"output_dir": False, "overwrite_output_dir": True, "report_to": False, "checkpoint_url": False}
LIBRARIES = Libraries(_sharded_loading, saving.assets_writer, saving.export)
