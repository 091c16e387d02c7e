"""`truestep compare`: whether models are better than their base, on held-out rows."""

import dataclasses
from pathlib import Path

from truestep.cli.flags import FlagParser
from truestep.cli.output import labelled, print_json, print_table
from truestep.config.fields import local_path
from truestep.config.job import HubSettings, ReaderSettings
from truestep.errors import UsageError
from truestep.launch.capture_output import capturing_output
from truestep.launch.environment import read_placement
from truestep.launch.failures import reporting_failures
from truestep.tools.compare.settings import AnswerSettings, PageSettings, RowSettings


def build_parser() -> FlagParser:
    description = "Score models on the same held-out rows, and say whether each is better than the first."
    groups = [RowSettings, AnswerSettings, PageSettings, ReaderSettings, HubSettings]
    parser = FlagParser("compare", description, groups, usage="BASE RUN [RUN...] --test_file FILE [flags]")
    parser.add_argument("base", metavar="BASE", help="A Hub name, or a model's, a run's or a checkpoint's folder.")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="The same, for each model to set against it.")
    return parser


def run(argv: list[str]) -> int:
    stated, options = build_parser().parse(argv)
    rows, path = stated.build(RowSettings), Path(stated.build(PageSettings).output_file)
    if (placement := read_placement()) and placement.world_size > 1:
        raise UsageError("A comparison runs in one process. Start it without a launcher.")
    stated.build(HubSettings).export()
    names = list(map(local_path, [options.base, *options.runs]))
    with reporting_failures(), capturing_output() as captured:
        from truestep.tools.compare.comparison import compare
        from truestep.tools.compare.intervals import overall
        from truestep.tools.compare.page import page_of
        from truestep.tools.report.page import write_page

        write_page(path, None)
        found = compare(names, rows, stated.build(ReaderSettings), stated.build(AnswerSettings), captured.stderr)
        write_page(path, page_of(found, str(rows.test_file)))
    if options.json:
        runs = [
            {"name": x.name, "verdict": overall(x.differences), "metrics": list(map(dataclasses.asdict, x.differences))}
            for x in found.models[1:]
        ]
        print_json({"base": names[0], "runs": runs, "output_file": str(path), "notices": found.notices})
        return 0
    for model in found.models[1:]:
        print(f"\n{model.name} against {names[0]}: {overall(model.differences)}")
        table = [["metric", "rows", "base", "this", "difference", "95% interval", ""]]
        for x in model.differences:
            figures = f"{x.base:.4g}", f"{x.value:.4g}", f"{x.value - x.base:+.3g}", f"{x.low:+.3g} to {x.high:+.3g}"
            table.append([x.metric, f"{x.rows:,}", *figures, x.verdict or ""])
        print_table(table)
    print("", *map(labelled, found.notices), f"Wrote {path}.", sep="\n")
    return 0
