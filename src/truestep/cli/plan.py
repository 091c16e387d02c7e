"""`truestep plan`: says what a job needs, without its weights or its hardware."""

import dataclasses
import sys
from typing import Any

import pydantic
from typing_extensions import override

from truestep.cli.flags import FlagParser
from truestep.cli.output import print_json, stdout_reserved
from truestep.config.fields import Settings, setting
from truestep.errors import UsageError
from truestep.jobs.flags import job_flags, resolve_for_tool

_ROWS = {name: name.replace("_", " ") for name in ("weights", "gradients", "optimizer_state")}
_ROWS |= {"activations": "activations, buffers", "other": "the rest", "peak": "a rank's peak", "offloaded": "offloaded"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanSettings(Settings):
    """This command."""

    device_memory: str | None = setting(None, "Plan for a GPU of this size, such as 24GB, and find a layout that fits.")
    host_memory: str | None = setting(None, "The host's memory for each rank, for offload. Default: four times that.")

    @override
    def _check(self) -> None:
        if self.host_memory and not self.device_memory:
            raise UsageError("--host_memory needs --device_memory. Give that, or drop it.")

    def size(self, name: str) -> int | None:
        if (text := getattr(self, name)) is None:
            return None
        try:
            size = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text))
        except pydantic.ValidationError:
            size = 0
        if size < 10**6 or "bit" in text.lower():
            raise UsageError(f"--{name} cannot be {text!r}. Give a size with its unit, such as 24GB or 80GiB.")
        return size


def build_parser() -> FlagParser:
    return FlagParser("plan", "Estimate a job's memory, and find a layout that fits.", [*job_flags(), PlanSettings])


def run(argv: list[str]) -> int:
    stated, options = build_parser().parse(argv)
    sizes = list(map(stated.build(PlanSettings).size, ("device_memory", "host_memory")))
    job = resolve_for_tool(stated, needs_task=True)
    if not job.run.do_train:
        raise UsageError("plan is for training, and --do_train is false. Drop it.")
    with stdout_reserved():
        from truestep.loop.record.display import Display
        from truestep.tools.plan import plan

        found = plan(job, sizes[0], sizes[1], Display(sys.stderr), on_cpu=stated["use_cpu"])
    print_json(found) if options.json else _show(found)
    return 0


def _show(found: dict[str, Any]) -> None:
    def size(name: str) -> str:
        return f"{found[name] / 1e9:,.2f} GB"

    ranks, precision = found["ranks"], found["mixed_precision"].replace("no", "fp32")
    print(f"{found['task']} on {ranks} rank{'s' * (ranks > 1)} ({found['device']}, {precision}).")
    print(f"{found['trained_parameters']:,} of {found['parameters']:,} parameters are trained.")
    print(f"{found['steps']:,} steps, {found['tokens']:,} tokens. A checkpoint takes {size('checkpoint_bytes')}.\n")
    columns = {"": "as given"} | ({"_with_flags": "with the flags"} if found.get("fits") else {})
    if len(columns) > 1:
        print(" " * 22 + "".join(f"{title:>16}" for title in columns.values()))
    for name, label in _ROWS.items():
        if name != "offloaded" or any(found[f"{name}_bytes{suffix}"] for suffix in columns):
            print(f"  {label:<20}" + "".join(f"{size(f'{name}_bytes{suffix}'):>16}" for suffix in columns))
    if "fits" not in found:
        return
    if found["longest_row"] is not None:
        print(f"  {'longest row':<20}" + "".join(f"{found[f'longest_row{suffix}']:>9,} tokens" for suffix in columns))
    print(f"\nAs given, it {'fits' if found['fits_as_given'] else 'does not fit'} {size('device_memory_bytes')}.")
    if found["fits"]:
        print(f"The fastest layout that does takes {size('peak_bytes_with_flags')}: {found['flags']}")
        if found["changes_rounding"]:
            print("Those flags keep some numbers in fewer bits, so the result differs a little.")
    else:
        print("No layout does with this many ranks.")
    if found["suggestion"]:
        print(f"Another recipe, with other results, fits without offload: {found['suggestion']}")
    elif not found["fits"]:
        print("Try a higher --num_processes, or a lower --max_seq_length.")
