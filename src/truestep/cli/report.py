"""`truestep report`: runs as one HTML page."""

import dataclasses
from pathlib import Path

from truestep.cli.flags import FlagParser
from truestep.cli.output import print_json
from truestep.config.fields import LocalPath, Settings, local_path, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """The page."""

    output_file: LocalPath | None = setting(None, "Default: report.html in the run's folder, or here for several runs.")


def build_parser() -> FlagParser:
    description = "Write a run, or several side by side, as one self-contained HTML page."
    parser = FlagParser("report", description, [ReportSettings], usage="RUN [RUN...] [flags]")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="A run's folder. The run need not be finished.")
    return parser


def run(argv: list[str]) -> int:
    stated, options = build_parser().parse(argv)
    settings = stated.build(ReportSettings)
    from truestep.tools.report.page import write_report

    folders = [Path(local_path(folder)) for folder in options.runs]
    default = (folders[0] if len(folders) == 1 else Path()) / "report.html"
    path = Path(settings.output_file or default)
    runs = write_report(folders, path)
    if options.json:
        print_json({"output_file": str(path), "runs": [each.name for each in runs]})
    else:
        print(f"Wrote {path}.")
    return 0
