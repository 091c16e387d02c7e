"""The errors that truestep raises on purpose. Each message names the cause and the remedy."""


class TruestepError(Exception):
    """A failure that needs no traceback: the command line prints the message alone."""

    exit_code = 1


class UsageError(TruestepError, ValueError):
    """A mistake in the settings or the input."""

    exit_code = 2


class TrialError(UsageError):
    """A trial broke its contract with the loop."""


class CheckpointError(TruestepError):
    """A checkpoint could not be written or read."""


class RestartNeeded(TruestepError):
    """The ranks cannot go on, but will if started again: the remedy is already in the run's folder."""

    exit_code = 75  # EX_TEMPFAIL


class Interrupted(TruestepError):
    """A signal stopped the run, with its work saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.exit_code - 128)
