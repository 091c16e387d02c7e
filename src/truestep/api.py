"""`truestep.init`: from settings to a context, for scripts and for the command line alike."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from truestep.config.layout import Layout
from truestep.config.recipe import Recipe
from truestep.config.resolve import resolve_for_script
from truestep.engines.ranks import join_ranks
from truestep.launch.environment import is_restart, read_placement
from truestep.launch.failures import reporting_failures
from truestep.loop import signals
from truestep.loop.context import Context
from truestep.loop.display import Display
from truestep.loop.folder import RunFolder
from truestep.loop.trackers import check_trackers


@contextlib.contextmanager
def init(
    *,
    output_dir: str | os.PathLike[str] | None = None,
    recipe: Recipe | None = None,
    layout: Layout | None = None,
    overwrite_output_dir: bool = False,
    report_to: Sequence[str] = ("tensorboard",),
) -> Iterator[Context]:
    """Joins the ranks, takes the run's folder, seeds the generators, and yields the context.

    What a launcher was told fills the settings that `recipe` and `layout` leave at their defaults.
    """
    placement = read_placement()
    with reporting_failures():
        recipe, layout, notices = resolve_for_script(recipe, layout, placement.world_size if placement else 1)
        with open_context(
            recipe,
            layout,
            output_dir,
            overwrite=overwrite_output_dir,
            report_to=(report_to,) if isinstance(report_to, str) else report_to,
            notices=notices,
            stream=sys.stdout,
        ) as context:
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
) -> Iterator[Context]:
    """`init`, for settings that are already resolved."""
    check_trackers(report_to)
    # Among ranks a signal waits for the loop even during set-up. A lone script stays interruptible until `fit`.
    with signals.deferred(when=read_placement() is not None), join_ranks(layout.ddp_timeout) as ranks:
        display = Display(stream if ranks.is_chief else None)
        for notice in notices:
            display.notice(notice)
        if output_dir is None:
            output_dir = ranks.broadcast(f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
            display.notice(f"The run's folder is {output_dir}. Give `init` an output_dir to resume by running again.")
        if overwrite and is_restart():
            display.notice("The job was restarted, so it resumes in spite of --overwrite_output_dir.")
        folder = RunFolder(Path(output_dir).expanduser(), ranks, overwrite=overwrite and not is_restart())
        with folder.held(display.notice):
            context = Context(
                recipe, layout, ranks, folder, display, report_to=tuple(report_to), sharded_loading=_sharded_loading
            )
            try:
                yield context
            finally:
                context._close()


def _sharded_loading(config: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    if "transformers" not in sys.modules:
        return contextlib.nullcontext()
    from truestep.models.loading import sharded_loading

    return sharded_loading(config)
