"""What `predict`, `generate` and `chat` share: the mistakes that need no torch, and starting the ranks."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from truestep.cli.output import print_json
from truestep.errors import UsageError
from truestep.inference.output import refuse_existing
from truestep.inference.rendering import is_csv
from truestep.inference.settings import EngineSettings, FileSettings
from truestep.launch.capture_output import CapturedOutput, capturing_output
from truestep.launch.environment import read_placement
from truestep.launch.failures import reporting_failures
from truestep.launch.ranks import run_ranks


def check_files(files: FileSettings) -> None:
    from truestep.data.readers.files import find_files

    if files.input_file is None:
        raise UsageError("--input_file is missing. Name the file with the rows.")
    if files.output_file is None:
        raise UsageError("--output_file is missing. Name a new .jsonl or .csv file.")
    output = Path(files.output_file)
    is_csv(output)
    find_files(files.input_file)
    placement = read_placement()
    if placement is None or placement.world_size == 1:  # a late rank would find the file that the chief has just made
        refuse_existing(output)
    source = Path(files.input_file).absolute()
    if output.absolute().match(str(source)) or source.resolve() in (output.resolve(), *output.resolve().parents):
        raise UsageError(f"{output} would be read as a part of --input_file {files.input_file}. Write it elsewhere.")


def run_job(
    command: list[str], engine: EngineSettings, body: Callable[[CapturedOutput], dict[str, Any]], *, as_json: bool
) -> int:
    """Starts the command's ranks, or is one and runs `body`."""
    placement = read_placement()
    asked = engine.tensor_parallel if engine.tensor_parallel > 1 else engine.num_processes
    if placement is None and asked not in (None, 1):
        return run_ranks([sys.executable, "-m", "truestep", *command], asked or 1)
    if placement is not None and asked not in (None, placement.world_size):
        raise UsageError(f"{asked} processes are asked for, and the launcher started {placement.world_size}. Drop one.")
    with contextlib.suppress(BrokenPipeError):  # the reader has seen enough, as `head` does
        with reporting_failures(), capturing_output() as captured:
            summary = body(captured)
        if placement is None or placement.rank == 0:
            if as_json:
                print_json(summary)
            elif "output_file" in summary:
                print(_describe(summary))
    return 0


def _describe(summary: dict[str, Any]) -> str:
    seconds, new = max(summary["seconds"], 1e-3), summary["rows"] - summary["resumed_rows"]
    pace = f"{new / seconds:,.1f} rows/s, {summary['tokens'] / seconds:,.0f} tokens/s"
    figures = (
        f"{name} {value:{',' if name == 'samples' else '.4g'}}" for name, value in summary.get("metrics", {}).items()
    )
    return f"Wrote {summary['rows']:,} rows to {summary['output_file']} ({pace}).\n{'  '.join(figures)}".rstrip()
