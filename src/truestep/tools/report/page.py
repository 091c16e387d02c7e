"""Fills the page's template, and writes it where nothing else is lost."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from truestep.checkpoint.files import replace_text
from truestep.errors import UsageError
from truestep.tools.report import figures, tables
from truestep.tools.report.charts import charts
from truestep.tools.report.details import details
from truestep.tools.report.runs import StoredRun, read_runs
from truestep.tools.report.scores import ScoreTable

# Every release's pages must begin so, or a later one would refuse to replace them.
_SIGNATURE = '<!doctype html>\n<html lang="en" data-generator="truestep report">'


def write_report(folders: Sequence[Path], path: Path) -> list[StoredRun]:
    runs = read_runs(folders)
    write_page(path, render(runs))
    return runs


def write_page(path: Path, page: str | None) -> None:
    """Without a page, this only refuses a path that could not take one."""
    try:
        target = path.resolve()
        if target.exists() and not _is_report(target):
            raise UsageError(f"{path} exists and is not a truestep report. Name another file with --output_file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        if page is not None:
            replace_text(target, page)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file with --output_file.") from None


def filled(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": figures.duration, "number": figures.number, "percent": figures.percent}
    environment.filters |= {"status": tables.status, "asked": tables.asked}
    page = environment.get_template(template).render(signature=_SIGNATURE, **values)
    return page.encode(errors="backslashreplace").decode()  # a file's name need not be valid Unicode


def render(runs: Sequence[StoredRun]) -> str:
    script = resources.files(__package__).joinpath("readout.js").read_text(encoding="utf-8")
    settings = tables.settings(runs)
    return filled(
        "page.html",
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        runs=runs,
        summary=tables.summary(runs),
        scores=ScoreTable(runs),
        plots=charts(runs),
        all_details=list(details(runs)),
        step_times=[tables.step_time(run) for run in runs],
        interruptions=[(index, *row) for index, run in enumerate(runs) for row in tables.interruptions(run)],
        settings=settings,
        differing=tables.differing(settings),
    )


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE.encode()
