"""A tokenized example, as the built-in tasks see it."""

from dataclasses import dataclass, field

import numpy as np

IGNORED = -100
GROUP = "group"  # in `extras`: one number that the examples from one text share, so that they are held out together


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray  # [tokens], integers
    labels: np.ndarray | None = None  # [tokens], unshifted, IGNORED where there is no loss
    token_type_ids: np.ndarray | None = None  # [tokens], where the tokenizer makes them
    target: int | float | None = None  # one number for the whole example
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # a task's own, each flat and of any length
    seed: int = 0  # for the dropout masks. It follows from the step and the example's place in the window
