"""What the chief prints: a progress bar on a terminal or in a notebook, and plain lines elsewhere."""

import contextlib
import datetime
import re
import sys
import time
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
from truestep.loop.record.notebook import Bar, NotebookBar, is_notebook

_SMOOTHING = 0.1
_WARNING = "Warning: "
_SECONDS_BETWEEN_DRAWS = 0.2


def visible(text: str) -> str:
    """Escapes control characters, so that users' text cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class Display:
    def __init__(self, stream: TextIO | None) -> None:
        """With no stream, nothing is printed. A stream's own `draw_bar` draws the bars, and None there hides them."""
        self.stream = stream
        self.notices: list[str] = []
        file: Any = stream and UnfailingStream(stream)
        in_cell = stream in (sys.stdout, sys.stderr) and is_notebook()
        self._draw = NotebookBar() if in_cell else getattr(stream, "draw_bar", None)
        # A kernel sets FORCE_COLOR, though a cell cannot move the cursor. And rich would make each line an output.
        is_terminal = False if in_cell or hasattr(stream, "draw_bar") else None
        options: dict[str, Any] = {"force_terminal": is_terminal, "force_jupyter": False, "quiet": stream is None}
        self._console = Console(file=file, markup=False, highlight=False, emoji=False, **options)
        self._update: Callable[[int, int | None, str], None] | None = None  # set while a bar is shown
        self._pace: dict[str, float] = {}

    @property
    def has_bar(self) -> bool:
        return self._draw is not None or self._console.is_terminal

    def notice(self, message: str) -> None:
        if (message := for_the_caller(message)) not in self.notices:
            self.notices.append(message)
            self.line(message)

    def line(self, text: str) -> None:
        self._console.print(visible(text), soft_wrap=True, style="bold yellow" if text.startswith(_WARNING) else None)

    def repeat_warnings(self) -> None:
        """Prints the warnings again at the end of a run, when they have long scrolled away."""
        if warnings := [notice for notice in self.notices if notice.startswith(_WARNING)]:
            self.line("\nThe warnings again:")
            for warning in warnings:
                self.line(warning)

    def progress(self, label: str, done: int, total: int | None) -> contextlib.AbstractContextManager[None]:
        return self._showing(Bar(label, done, total, "", stays=True))

    @contextlib.contextmanager
    def stages(self, label: str) -> Iterator[Callable[[str, int, int | None], None]]:
        """Shows a bar, and yields a function that takes a stage's name, its work done and its total."""
        with self._showing(Bar(label, 0, None, "", stays=False)):
            yield lambda stage, done, total: self.advance(done, total, stage)

    def waiting(self, text: str) -> contextlib.AbstractContextManager[None]:
        """Shows a spinner during work of unknown length, such as a download."""
        return self._showing(Bar("", 0, None, visible(text), stays=False))

    @contextlib.contextmanager
    def mirroring(self) -> Iterator[Callable[[Any], None]]:
        """Shows another process's bars. Yields a function to call with each argument of its `draw_bar`."""

        def draw(values: Any) -> None:
            if values is None:
                stack.close()
            elif self._update:
                self._update(*values[1:4])
            else:
                stack.enter_context(self._showing(Bar(*values)))

        with contextlib.ExitStack() as stack:
            yield draw

    @contextlib.contextmanager
    def _showing(self, bar: Bar) -> Iterator[None]:
        if not self.has_bar or (self._update and self._draw):  # only one bar is drawn at a time
            yield
            return
        with self._drawn(bar, self._draw) if self._draw else self._on_terminal(bar) as self._update:
            try:
                yield
            finally:
                self._update = None

    @contextlib.contextmanager
    def _drawn(self, bar: Bar, draw: Callable[[Bar | None], None]) -> Iterator[Callable[[int, int | None, str], None]]:
        drawn_at = time.monotonic()

        def update(done: int, total: int | None, text: str) -> None:
            nonlocal bar, drawn_at
            bar = Bar(bar.label, done, total, text, bar.stays)
            if time.monotonic() - drawn_at > _SECONDS_BETWEEN_DRAWS:
                draw(bar)
                drawn_at = time.monotonic()

        draw(bar)
        try:
            yield update
        finally:
            draw(bar)
            draw(None)

    @contextlib.contextmanager
    def _on_terminal(self, bar: Bar) -> Iterator[Callable[[int, int | None, str], None]]:
        columns: list[ProgressColumn] = [SpinnerColumn("line"), TimeElapsedColumn()]
        if bar.label:
            columns = [TextColumn(bar.label), BarColumn(20), MofNCompleteColumn()]
        # A script's own prints go above the bar. Under a command, the libraries' prints stay in a log.
        shared = self.stream in (sys.stdout, sys.stderr)
        options: dict[str, Any] = {"redirect_stdout": shared, "redirect_stderr": shared, "refresh_per_second": 2}
        description = TextColumn("{task.description}", markup=False)
        with Progress(*columns, description, console=self._console, transient=True, **options) as live:
            task = live.add_task(bar.text, total=bar.total, completed=bar.done)
            yield lambda done, total, text: live.update(task, completed=done, total=total, description=text)

    def advance(self, done: int, total: int | None, text: str = "") -> None:
        if self._update:
            self._update(done, total, visible(text))

    def step(self, metrics: Mapping[str, Any], total: int | None) -> None:
        now = {name: metrics.get(name, 0) for name in ("seconds", "tokens", "examples")}
        old = self._pace or now
        # The first steps compile and warm up, so a much faster step replaces the average at once.
        if 2 * now["seconds"] * old["examples"] < old["seconds"] * now["examples"]:
            old = now
        self._pace = {name: old[name] + _SMOOTHING * (now[name] - old[name]) for name in now}
        self.advance(metrics["step"], total, self._summary(metrics, total))

    def report(self, metrics: Mapping[str, Any], total: int | None) -> None:
        if self._update is None or total is None or metrics["step"] % max(total // 10, 1) < metrics["steps"]:
            self.line(f"step {metrics['step']}{f'/{total}' if total else ''}  {self._summary(metrics, total)}")

    def evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        figures = (
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in metrics.items()
        )
        self.line(f"step {step}  {'  '.join(figures)}")

    def _summary(self, metrics: Mapping[str, Any], total: int | None) -> str:
        seconds, unit = max(self._pace["seconds"], 1e-9), "tokens" if self._pace["tokens"] else "examples"
        parts = [f"{name} {metrics[name]:.4f}" for name in ("loss", "reward") if name in metrics]
        parts.append(f"{self._pace[unit] / seconds:,.0f} {unit}/s")
        if total:
            parts.append(f"{datetime.timedelta(seconds=round(seconds * (total - metrics['step'])))} left")
        return "  ".join(parts)
