import io
import sys

import pytest

from truestep.loop.record.display import Display


@pytest.mark.quick
def test_the_speed_forgets_a_slow_start_and_is_not_fooled_by_a_short_step():
    stream = io.StringIO()
    display = Display(stream)
    for step, (seconds, examples) in enumerate([(30, 16), (1, 16), (1, 16), (0.25, 4)], start=1):
        metrics = {"step": step, "steps": 1, "seconds": seconds, "examples": examples, "tokens": 50 * examples}
        display.step(metrics, None)
    display.report(metrics, None)
    assert stream.getvalue() == "step 4  800 tokens/s\n"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("is_scripts_stdout", [False, True])
def test_what_libraries_print_reaches_a_bars_terminal_only_in_a_script(monkeypatch, is_scripts_stdout):
    terminal, log = Terminal(), io.StringIO()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal if is_scripts_stdout else log)
    monkeypatch.setattr(sys, "stderr", log)
    display = Display(terminal)
    for bar in (display.progress("training", 0, 5), display.waiting("loading [red]\x07")):
        with bar:
            print("captured", file=sys.stderr)
    assert [each.getvalue().count("captured") for each in (terminal, log)] == ([2, 0] if is_scripts_stdout else [0, 2])
    assert "loading [red]\\x07" in terminal.getvalue()
