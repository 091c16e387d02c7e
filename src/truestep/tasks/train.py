"""`truestep train`, as one rank runs it. The libraries are imported only once their output is diverted."""

from typing import Any

from truestep.config.job import Job
from truestep.tasks.chatter import diverted


def train(job: Job, notices: list[str], *, quiet: bool) -> dict[str, Any]:
    """Returns the run's summary. With `quiet`, nothing goes to standard output."""
    with diverted() as chatter:
        from truestep.loop.folder import LOGS
        from truestep.tasks.job import open_job_context, run_job

        with open_job_context(job, notices, chatter.stderr if quiet else chatter.stdout) as context:
            log = context.output_dir / LOGS / f"rank-{context.distributed.rank}.log"
            context._folder.on_begin.append(lambda: chatter.move_to(log))
            context._stderr = chatter.stderr.fileno()
            return run_job(job, context)
