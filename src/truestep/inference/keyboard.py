"""The user's side of `truestep chat`: messages from a terminal or a pipe. Imports no torch."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO


class Keyboard:
    HELP = "Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit ends. A \\ at its end continues a line."

    def __init__(self, terminal: TextIO) -> None:
        """`terminal` shows what is typed. It is standard error, so that standard output holds only answers."""
        self._terminal, self._stdin = terminal, sys.stdin or io.StringIO()
        self.is_terminal = self._stdin.isatty()
        if isinstance(self._stdin, io.TextIOWrapper):  # a stray byte then spoils only its own message
            self._stdin.reconfigure(errors="surrogateescape")

    def messages(self) -> Iterator[str]:
        while True:
            try:
                message = self._line(">>> ")
                while message.endswith("\\"):
                    message = message[:-1] + "\n"
                    with contextlib.suppress(EOFError):
                        message += self._line("... ")
            except EOFError:
                print(end="\n" * self.is_terminal, file=self._terminal, flush=True)
                return
            except KeyboardInterrupt:
                if not self.is_terminal:
                    raise
                print("\nCtrl-D or /exit ends the chat.", file=self._terminal, flush=True)
                continue
            if message.strip() == "/exit":
                return
            if message.strip():
                yield message

    def _line(self, prompt: str) -> str:
        if not self.is_terminal:
            if not (line := self._stdin.readline()):
                raise EOFError
            return line.rstrip("\r\n")
        # `input` edits a line only if descriptor 1 is a terminal, and the command has sent that to a log.
        sys.stdout.flush()
        log = os.dup(1)
        try:
            os.dup2(self._terminal.fileno(), 1)
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  # which gives `input` the arrow keys and a history
            return input(prompt)
        finally:
            os.dup2(log, 1)
            os.close(log)
