"""Becomes a rank's command, tied to the launcher's life: `rank_wrapper.py LAUNCHER_PID [NAME=VALUE]... -- COMMAND...`.

It runs as a bare script, so it imports nothing of truestep.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main() -> None:
    launcher, *words = sys.argv[1:]
    variables, command = words[: words.index("--")], words[words.index("--") + 1 :]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)  # lasts across exec
    if os.getppid() != int(launcher):  # it died before the line above
        sys.exit(1)
    os.environ.update(variable.partition("=")[::2] for variable in variables)
    os.environ.pop("TORCHELASTIC_SIGNALS_TO_HANDLE", None)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
