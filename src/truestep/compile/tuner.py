"""`--compile auto`: eager against compiled, on the run's own first steps."""

import math
import statistics
from typing import Any

from truestep.compile.compiler import Compiler
from truestep.compile.halves import Halves

# Compiling is tried only if the gain that it usually brings would repay a start from an empty cache.
COMPILE_SECONDS = 30.0
USUAL_GAIN = {"cpu": 0.08, "cuda": 0.25}

WARM_UP = 3  # eager steps; the last two tell how long the run will take
# After the step that compiles come rounds of two steps, between which the compiled and the eager blocks swap. The lead
# that wins, and the most rounds: more where whole steps are compared, as those are short or have only one block.
BY_HALVES, BY_STEPS = (3, 7), (7, 32)


class CompileTuner:
    """Every rank feeds this the same figures, so all reach the same verdict."""

    def __init__(self, compiler: Compiler, device_type: str) -> None:
        self._compiler, self._halves = compiler, Halves(device_type)
        self._gain = USUAL_GAIN.get(device_type, 0.0)
        self._costs: list[float] = []  # seconds a token, of each step so far
        self._seconds: list[float] = []
        self._shares: list[float | None] = []  # the eager blocks' share of the time, for each timed step
        self.decided = not compiler.is_auto or compiler.backend is None
        self.by_halves = True

    def eager_share(self) -> float | None:
        return self._halves.eager_share()

    def record(
        self, seconds: float, tokens: int, steps_left: float, eager_share: float | None = None, *, failed: bool
    ) -> None:
        """Takes a step's time on the slowest rank, and sets how the next step runs."""
        self._seconds.append(seconds)
        self._costs.append(seconds / max(tokens, 1))
        self._shares += [eager_share] if (done := len(self._costs)) > WARM_UP + 1 else []
        gains, (lead, most) = self._gains(), BY_HALVES if any(self._shares) else BY_STEPS
        if failed:
            self._decide(
                False, None if self._compiler.failure else "Compiling failed on another rank: running eagerly."
            )
        elif done == WARM_UP and (left := min(self._seconds) * steps_left) * self._gain < COMPILE_SECONDS:
            self._decide(False, f"Not compiling: about {left:.0f} s of work is too short to repay it.")
        elif abs(sum(1 if gain > 1 else -1 for gain in gains)) >= lead or len(gains) >= most:
            self._keep_the_faster()
        elif done > WARM_UP and self.by_halves:
            self._compiler.halves, self._halves.turn = self._halves, len(self._shares) % 2
        else:
            self._compiler.active = done >= WARM_UP and len(self._shares) % 2 == 0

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
        """The compiled way's speed over the eager one's, for each whole round."""
        costs, gains = self._costs[WARM_UP + 1 :], []
        for first in range(0, len(self._shares) - 1, 2):
            one, other = self._shares[first : first + 2]
            if one and other:  # in this product, what one half costs more than the other cancels
                gains.append(math.sqrt(one / (1 - one) * other / (1 - other)))
            else:
                gains.append(costs[first + 1] / costs[first])
        return gains

    def _keep_the_faster(self) -> None:
        gain = statistics.median(self._gains())
        verdict = "Compiling" if gain > 1 else "Running eagerly"
        self._decide(gain > 1, f"{verdict}: compiled blocks ran at {gain:.2f}x the speed of eager ones.")

    def _decide(self, compiled: bool, reason: str | None) -> None:
        self.decided, self._compiler.active, self._compiler.halves = True, compiled, None
        if reason:
            self._compiler.explain(reason)
