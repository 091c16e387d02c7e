"""Random state is derived from where the run is, so there is none to store."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def seed_of(*place: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest(), "little")


def seed_generators(*place: int | str, device: torch.device | None = None) -> None:
    """Seeds Python, NumPy, torch's CPU generator and that of `device`, from the seed and a place in the run."""
    seed = seed_of(*place)
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def keeping_generators(*devices: torch.device) -> Iterator[None]:
    """Gives the caller's own streams of random numbers back afterwards."""
    own, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device for device in devices if device.type == "cuda"]):
            yield
    finally:
        random.setstate(own)
        np.random.set_state(numpys)
