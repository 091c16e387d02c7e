"""A tokenized example, as the built-in tasks see it."""

from dataclasses import dataclass

import numpy as np

IGNORED = -100


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray  # [tokens], integers
    labels: np.ndarray | None = None  # [tokens], unshifted, IGNORED where there is no loss; for language models
    token_type_ids: np.ndarray | None = None  # [tokens], where the tokenizer makes them
    target: int | float | None = None  # a class's index, or a regression's value
