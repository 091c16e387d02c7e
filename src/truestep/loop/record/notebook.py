"""A progress bar for a notebook. It is plain HTML, so it needs no widgets, and it shows in a saved notebook too."""

import html
import sys
from typing import Any, NamedTuple


class Bar(NamedTuple):
    label: str
    done: int
    total: int | None
    text: str
    stays: bool  # the bar is still shown after it has ended


def is_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


class NotebookBar:
    def __init__(self) -> None:
        self._handle: Any = None
        self._stays = False

    def __call__(self, bar: Bar | None) -> None:
        """Draws the bar, or ends it if `bar` is None."""
        from IPython.display import display

        if bar is None:
            if self._handle and not self._stays:
                self._handle.update({"text/plain": ""}, raw=True)
            self._handle = None
        elif self._handle:
            self._handle.update(_forms(bar), raw=True)
        else:
            self._handle, self._stays = display(_forms(bar), raw=True, display_id=True), bar.stays


def _forms(bar: Bar) -> dict[str, str]:
    count = f"{bar.done:,}/{bar.total:,}" if bar.total else f"{bar.done:,}" if bar.done else ""
    words = "  ".join(filter(None, (bar.label, count, bar.text)))
    share = f' value="{bar.done}" max="{bar.total}"' if bar.total else ""
    meter = f'<progress{share} style="width: 16em; vertical-align: middle"></progress>'
    return {
        "text/plain": words,
        "text/html": f'{meter} <code style="white-space: pre-wrap">{html.escape(words)}</code>',
    }
