"""`truestep train`, as one rank runs it. The libraries are imported only once their output is diverted."""

import contextlib
from collections.abc import Sequence
from typing import Any, TextIO

from truestep.config.job import Job
from truestep.launch.capture_output import capturing_output
from truestep.launch.internals import importing


def train(
    job: Job, notices: list[str], *, quiet: bool, callbacks: Sequence[Any] = (), stream: TextIO | None = None
) -> dict[str, Any]:
    """Returns the run's summary. With `quiet`, nothing goes to standard output.

    A `stream` takes the place of that, also for what the callbacks print.
    """
    with capturing_output() as captured, contextlib.ExitStack() as stack:
        with importing(until=stack):
            from truestep.jobs.run import open_job_context, run_job
            from truestep.loop.context import state_of
            from truestep.loop.record.own_files import RANK_LOGS

        with open_job_context(job, notices, stream or (captured.stderr if quiet else captured.stdout)) as context:
            log = context.output_dir / RANK_LOGS.replace("*", str(context.distributed.rank))
            state_of(context).folder.will_write.append(RANK_LOGS)
            state_of(context).folder.on_begin.append(lambda: captured.move_to(log))
            state_of(context).stderr = captured.stderr.fileno()

            def show_prints() -> None:
                stack.enter_context(contextlib.redirect_stdout(stream))

            if stream and callbacks:  # not before the run begins, or the libraries' loggers would adopt the stream
                state_of(context).folder.on_begin.append(show_prints)
            return run_job(job, context, callbacks)
