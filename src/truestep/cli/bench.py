"""`truestep bench`: times a job on several layouts."""

import dataclasses
import tempfile

from truestep.cli.flags import FlagParser
from truestep.cli.output import print_json, print_table, stdout_reserved
from truestep.config.fields import Count, Settings, setting
from truestep.jobs.flags import job_flags, resolve_for_tool
from truestep.launch.capture_output import say


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchSettings(Settings):
    """This command."""

    timed_steps: Count = setting(5, "Steps to time on each layout, after the first.")


def build_parser() -> FlagParser:
    return FlagParser("bench", "Time a job on several layouts, and name the fastest.", [*job_flags(), BenchSettings])


def run(argv: list[str]) -> int:
    stated, options = build_parser().parse(argv)
    steps, job = stated.build(BenchSettings).timed_steps, resolve_for_tool(stated, needs_task=True)
    with stdout_reserved(), tempfile.TemporaryDirectory(prefix="truestep-bench-") as folder:
        from truestep.tools.bench import bench
        from truestep.tools.worker import start

        rows = bench(job, steps, folder, start, say)
    batch = job.recipe.global_batch_size or job.layout.implied_batch_size
    best = f"--global_batch_size {batch} {max(rows, key=lambda row: row['tokens_per_second'])['flags']}"
    if options.json:
        print_json({"layouts": rows, "best": best})
        return 0
    table = [["first step", "step", "tokens/s", "of peak", "memory", "repaid at", "layout"]]
    table += [
        [
            f"{row['first_step_seconds']:.2f} s",
            f"{row['step_seconds']:.3f} s",
            f"{row['tokens_per_second']:,.0f}",
            f"{row['share_of_matmul_peak']:.0%}",
            f"{row['peak_memory_bytes'] / 1e9:.2f} GB",
            f"step {row['breaks_even_at_step']}" if row["breaks_even_at_step"] else "-",
            row["flags"],
        ]
        for row in rows
    ]
    print_table(table)
    print(f"The fastest: {best}")
    return 0
