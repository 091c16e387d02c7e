"""Which examples are kept out of training."""

from collections.abc import Sequence

import numpy as np

from truestep.data.store.token_store import TokenStore


def held_out(stores: Sequence[TokenStore], share: float, seed: int) -> list[np.ndarray]:
    """Masks each store's held-out examples. Every file and class gives its share, and duplicates go together."""
    digests = np.concatenate([store.digests(seed) for store in stores])
    files = np.repeat(np.arange(len(stores)), [len(store) for store in stores])
    classes = np.concatenate([store.classes for store in stores])
    # A group of identical examples counts for its first one's file and class. Their digests are their random order.
    _, first, group_of, sizes = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    strata = (files * (classes.max() + 1) + classes)[first]
    order = np.argsort(strata, kind="stable")
    taken, owed = np.zeros(len(first), bool), 0.0
    for groups in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        owed += share * sizes[groups].sum()  # with what rounding has left over, so that the total is right
        middles = np.cumsum(sizes[groups]) - sizes[groups] / 2
        chosen = groups[:-1][middles[:-1] <= owed]  # the last stays, so that no class is lost to training
        taken[chosen] = True
        owed -= sizes[chosen].sum()
    return np.split(taken[group_of], np.cumsum([len(store) for store in stores])[:-1])
