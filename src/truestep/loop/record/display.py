"""What the chief prints: a progress bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)

from truestep.errors import for_the_caller
from truestep.launch.capture_output import UnfailingStream

_SMOOTHING = 0.1
_WARNING = "Warning: "


def visible(text: str) -> str:
    """Users' text must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class Display:
    def __init__(self, stream: TextIO | None) -> None:
        """With no stream, nothing is printed."""
        self.stream = stream
        self.notices: list[str] = []
        file: Any = stream and UnfailingStream(stream)
        self._console = Console(file=file, quiet=stream is None, markup=False, highlight=False, emoji=False)
        self._bar: Progress | None = None
        self._pace: dict[str, float] = {}

    def notice(self, message: str) -> None:
        if (message := for_the_caller(message)) not in self.notices:
            self.notices.append(message)
            self.line(message)

    def line(self, text: str) -> None:
        self._console.print(visible(text), soft_wrap=True, style="bold yellow" if text.startswith(_WARNING) else None)

    def repeat_warnings(self) -> None:
        """At the end, when they have long scrolled away."""
        if warnings := [notice for notice in self.notices if notice.startswith(_WARNING)]:
            self.line("\nThe warnings again:")
            for warning in warnings:
                self.line(warning)

    def progress(self, label: str, done: int, total: int | None) -> contextlib.AbstractContextManager[None]:
        return self._live([TextColumn(label), BarColumn(20), MofNCompleteColumn()], "", done, total)

    @contextlib.contextmanager
    def stages(self, label: str) -> Iterator[Callable[[str, int, int | None], None]]:
        """Yields what to tell a stage's name, and how much of its total is done."""
        with self.progress(label, 0, None):
            yield lambda stage, done, total: self.advance(done, total, stage)

    def waiting(self, text: str) -> contextlib.AbstractContextManager[None]:
        """For work of unknown length, such as a download."""
        return self._live([SpinnerColumn("line"), TimeElapsedColumn()], visible(text), 0, None)

    @contextlib.contextmanager
    def _live(self, columns: list[ProgressColumn], text: str, done: int, total: int | None) -> Iterator[None]:
        if not self._console.is_terminal:
            yield
            return
        # A script's own prints go above the bar. A command has sent the libraries' to a log, where they stay.
        shared = self.stream in (sys.stdout, sys.stderr)
        options: dict[str, Any] = {"redirect_stdout": shared, "redirect_stderr": shared, "refresh_per_second": 2}
        description = TextColumn("{task.description}", markup=False)
        with Progress(*columns, description, console=self._console, transient=True, **options) as bar:
            bar.add_task(text, total=total, completed=done)
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None

    def advance(self, done: int, total: int | None, text: str = "") -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, description=visible(text))

    def step(self, metrics: Mapping[str, Any], total: int | None) -> None:
        now = {name: metrics.get(name, 0) for name in ("seconds", "tokens", "examples")}
        old = self._pace or now
        # The first steps compile and warm up, so a much faster example replaces the average at once.
        if 2 * now["seconds"] * old["examples"] < old["seconds"] * now["examples"]:
            old = now
        self._pace = {name: old[name] + _SMOOTHING * (now[name] - old[name]) for name in now}
        self.advance(metrics["step"], total, self._summary(metrics, total))

    def report(self, metrics: Mapping[str, Any], total: int | None) -> None:
        if self._bar is None or total is None or metrics["step"] % max(total // 10, 1) < metrics["steps"]:
            self.line(f"step {metrics['step']}{f'/{total}' if total else ''}  {self._summary(metrics, total)}")

    def evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        figures = (
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in metrics.items()
        )
        self.line(f"step {step}  {'  '.join(figures)}")

    def _summary(self, metrics: Mapping[str, Any], total: int | None) -> str:
        seconds, unit = max(self._pace["seconds"], 1e-9), "tokens" if self._pace["tokens"] else "examples"
        parts = [f"loss {metrics['loss']:.4f}"] if "loss" in metrics else []
        parts.append(f"{self._pace[unit] / seconds:,.0f} {unit}/s")
        if total:
            parts.append(f"{datetime.timedelta(seconds=round(seconds * (total - metrics['step'])))} left")
        return "  ".join(parts)
