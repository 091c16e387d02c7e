"""Where the time of truestep's compiled training step goes, on the CPU, by torch's profiler."""

import argparse
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from contenders import truestep
from jobs import JOBS

SPARE_BYTES = 3 * 2**29  # less than the 2 GiB at which a run gives freed memory back
# An event belongs to the first part that names it, or else to the part of the event that called it.
PARTS = {
    "Matmuls": r"aten::(mm|addmm|bmm|baddbmm)_?$",
    "Attention": r"truestep::.*attention|aten::.*scaled_dot_product",
    "AdamW": r"Optimizer\.step",
    "The gradients' norm, and clipping": r"aten::(dot|_foreach_div_|_foreach_mul_)$",
    "The embeddings' gradients": r"aten::embedding.*backward",
    "Dropout's keys": r"truestep::",
    "Inductor's kernels": r"## Call CompiledFxGraph",
}


def part_of(event):
    while event:
        if part := next((part for part, names in PARTS.items() if re.match(names, event.name)), None):
            return part
        event = event.cpu_parent
    return None


def show(events, seconds, steps, details):
    spent, by_name = Counter(), Counter()
    for event in events:
        part = part_of(event)
        spent[part] += event.self_cpu_time_total / 1e6
        by_name[part, event.name[:60]] += event.self_cpu_time_total / 1e6
    rows = {part: spent[part] for part in PARTS}
    rows["Python, and all other operators"] = seconds - sum(rows.values())
    print("| | ms a step | Share |\n|---|---|---|")
    for part, own in rows.items():
        print(f"| {part} | {own / steps * 1e3:.1f} | {own / seconds:.1%} |")
    for (part, name), own in by_name.most_common(details):
        print(f"{own / steps * 1e3:7.2f} ms  {name} ({part or 'other'})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[name for name, job in JOBS.items() if not (job.zero3_ranks or job.layers)])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--warm_up", type=int, default=10, help="Steps before the profile.")
    parser.add_argument("--details", type=int, default=0, help="Also list so many of the costliest operators.")
    options = parser.parse_args()
    profiler, ends = torch.profiler.profile(), []

    def after_step(loss, **counts):
        if len(ends) + 1 == options.warm_up:
            # The profiler's records fragment the heap. Without room to spare, tensors would be faulted in anew.
            torch.ones(SPARE_BYTES, dtype=torch.uint8)
            profiler.start()
        ends.append(time.perf_counter())
        if len(ends) == options.warm_up + options.steps:
            profiler.stop()
            show(profiler.events(), ends[-1] - ends[options.warm_up - 1], options.steps, options.details)
            sys.exit()

    with tempfile.TemporaryDirectory() as folder:
        truestep(JOBS[options.job], ["inductor"], Path(folder), after_step)


if __name__ == "__main__":
    main()
