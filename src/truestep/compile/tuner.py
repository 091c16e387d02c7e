"""`--compile auto`: eager against compiled, on the run's own first steps."""

import statistics
from typing import Any

from truestep.compile.compiler import Compiler

# Compiling is tried only if the gain that it usually brings would repay a start from an empty cache.
COMPILE_SECONDS = 30.0
USUAL_GAIN = {"cpu": 0.08, "cuda": 0.25}

WARM_UP = 3  # eager steps; the last two tell how long the run will take
# After the step that compiles come rounds of a compiled and an eager step. Their batches differ, so few would mislead.
WINNING_LEAD, MOST_ROUNDS = 7, 32


class CompileTuner:
    """Every rank feeds this the same figures, so all reach the same verdict."""

    def __init__(self, compiler: Compiler, device_type: str) -> None:
        self._compiler = compiler
        self._gain = USUAL_GAIN.get(device_type, 0.0)
        self._costs: list[float] = []  # seconds a token, of each step so far
        self._seconds: list[float] = []
        self.decided = not compiler.is_auto or compiler.backend is None

    def record(self, seconds: float, tokens: int, steps_left: float, *, failed: bool) -> None:
        """Takes a step's time on the slowest rank, and sets how the next step runs."""
        self._seconds.append(seconds)
        self._costs.append(seconds / max(tokens, 1))
        done, gains = len(self._costs), self._gains()
        if failed:
            self._decide(
                False, None if self._compiler.failure else "Compiling failed on another rank: running eagerly."
            )
        elif done == WARM_UP and (left := min(self._seconds) * steps_left) * self._gain < COMPILE_SECONDS:
            self._decide(False, f"Not compiling: about {left:.0f} s of work is too short to repay it.")
        elif abs(sum(1 if gain > 1 else -1 for gain in gains)) == WINNING_LEAD or len(gains) == MOST_ROUNDS:
            self._keep_the_faster()
        else:
            self._compiler.active = done == WARM_UP or (done > WARM_UP and (done - WARM_UP) % 2 == 1)

    def state(self) -> dict[str, Any]:
        return {
            "decided": self.decided,
            "active": self._compiler.active,
            "seconds": self._seconds,
            "costs": self._costs,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Takes up the stored run's choice, on which a bit-identical resume depends."""
        if self.decided:
            return
        self._compiler.active, self._seconds, self._costs = state["active"], state["seconds"], state["costs"]
        if state["decided"]:
            self._decide(state["active"], f"{'Compiling' if state['active'] else 'Not compiling'}, as before the stop.")
        elif len(self._costs) > WARM_UP:  # the next compiled step compiles again, which would spoil its time
            del self._costs[WARM_UP:], self._seconds[WARM_UP:]
            self._compiler.active = True

    def finish(self) -> None:
        if not self.decided and self._gains():
            self._keep_the_faster()
        elif not self.decided:
            self._decide(False, "Not compiling: the run is too short to repay it.")

    def _gains(self) -> list[float]:
        """The compiled step's speed over the eager one's, for each whole round."""
        rounds = self._costs[WARM_UP + 1 :]
        return [eager / compiled for compiled, eager in zip(rounds[0::2], rounds[1::2], strict=False)]

    def _keep_the_faster(self) -> None:
        gain = statistics.median(self._gains())
        verdict = "Keeping the compiled blocks" if gain > 1 else "Running eagerly"
        self._decide(gain > 1, f"{verdict}: compiled steps ran at {gain:.2f}x the speed of eager ones.")

    def _decide(self, compiled: bool, reason: str | None) -> None:
        self.decided, self._compiler.active = True, compiled
        if reason:
            self._compiler.explain(reason)
