"""`truestep verify`: shows that a job takes the reference's steps on its layout."""

import dataclasses
import tempfile
from pathlib import Path

from truestep.cli.flags import FlagParser
from truestep.cli.output import print_json, print_table, stdout_reserved
from truestep.config.fields import Settings, setting
from truestep.jobs.flags import job_flags, resolve_for_tool
from truestep.launch.capture_output import say


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerifySettings(Settings):
    """This command."""

    trial: str | None = setting(None, "Your own trial instead of a task, as FILE.py:NAME. It is called with a context.")


def build_parser() -> FlagParser:
    description = "Take a few steps on the job's layout and on a plain reference, and compare. Exits 1 if they differ."
    return FlagParser("verify", description, [*job_flags(), VerifySettings])


def run(argv: list[str]) -> int:
    stated, options = build_parser().parse(argv)
    trial = stated.build(VerifySettings).trial
    job = resolve_for_tool(stated, needs_task=trial is None)
    with stdout_reserved(), tempfile.TemporaryDirectory(prefix="truestep-verify-") as root:
        from truestep.tools.verify.compare import verify
        from truestep.tools.verify.plan import make_plan
        from truestep.tools.worker import start

        rows, cause = verify(make_plan(job, trial, Path(root)), start, say)
    if options.json:
        checks = [dataclasses.asdict(row) | {"agrees": row.agrees} for row in rows]
        print_json({"agrees": cause is None, "cause": cause, "checks": checks})
        return int(cause is not None)
    table = [["check", "difference", "tolerance", "result", ""]]
    for row in rows:
        difference = "-" if row.difference is None else f"{row.difference:.1e}"
        result = "no data" if row.difference is None else "ok" if row.agrees else "DIFFERS"
        table.append([row.check, difference, f"{row.tolerance:.1e}", result, row.detail])
    print_table(table)
    print("All agree." if cause is None else f"The cause is {cause}")
    return int(cause is not None)
