"""Finds a peer's fastest way to take a step: the size of its micro-batches, and its collator.

A way is a contender's options, such as micro=2:balanced:flat. Every way takes the same rows in a step. All are tried in
one process, forward and backward, without the optimizer's step, which no way changes.
"""

import time
from functools import partial

import torch
import torch.distributed as dist
from transformers.trainer_pt_utils import BatchRebalanceSampler

SECONDS = 30  # No round starts later than this.
CLOSE = 1.15  # A way within this factor of the fastest goes on to the next round.


def fastest(ways, calls_of):
    """The best way, and each way's seconds in each round. `calls_of(way, round)` lists the calls that make up a step.

    A shared host's speed drifts by more than the ways differ. So their calls are interleaved, each way's spread evenly
    over the round.
    """
    seconds, number = {way: [] for way in ways}, 0
    while len(ways) > 1 and sum(map(sum, seconds.values())) < SECONDS:
        steps, spent = [calls_of(way.split(":"), number) for way in ways], torch.zeros(len(ways)).double()
        places = [((n + 0.5) / len(calls), way, n) for way, calls in enumerate(steps) for n in range(len(calls))]
        for _, way, n in sorted(places):
            started = time.perf_counter()
            steps[way][n]()
            spent[way] += time.perf_counter() - started
        if dist.is_initialized():  # The ranks must choose alike.
            dist.all_reduce(spent, dist.ReduceOp.MAX)
        for way, own in zip(ways, spent.tolist(), strict=True):
            seconds[way].append(own)
        ways, number = sorted(ways, key=lambda way: sum(seconds[way])), number + 1
        if number > 1 or spent.sum() > SECONDS / 4:  # One short round is too little to drop a way.
            ways = [way for way in ways if sum(seconds[way]) < CLOSE * sum(seconds[ways[0]])]
    return {"best": ways[0], "trials": {way: f"{sum(own):.1f} s in {len(own)}" for way, own in seconds.items()}}


def micro_rows(way, batch):
    """The rows in a rank's micro-batch."""
    whole = batch // (dist.get_world_size() if dist.is_initialized() else 1)
    return next((int(option.removeprefix("micro=")) for option in way if option.startswith("micro=")), whole)


def micro_batches(way, lengths, batch):
    """The row numbers in each of this rank's micro-batches. `balanced` is Trainer's sampler `batch_rebalance`."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    micro = micro_rows(way, batch)
    if "balanced" in way:
        return list(BatchRebalanceSampler(lengths, batch, ranks, batch // ranks // micro, shuffle=False, rank=rank))
    return torch.arange(len(lengths) // batch * batch).view(-1, ranks, micro)[:, rank].tolist()


def as_peer(library, options, turns, *, batch, length, flat=None, trial_rows=None):
    """A subclass of `library`, a Trainer, that runs in the way that `options` name. With `search` it reports the best.

    `length` gives a row's tokens, and `flat` makes a collator without padding from the trainer's own. The search tries
    steps of `trial_rows` rows, which is also its largest micro-batch.
    """

    class Peer(library):
        loss = 0.0

        def loader(self, way, batch, rows):
            plan = micro_batches(way, list(map(length, rows)), batch)
            collate = flat(self.data_collator) if "flat" in way else self.data_collator
            return torch.utils.data.DataLoader(rows, batch_sampler=plan, collate_fn=collate)

        def get_train_dataloader(self):  # Under DeepSpeed on a CPU, Trainer's own loader gave every rank the same rows.
            return self.loader(options, batch, self.train_dataset)

        def training_step(self, model, *args):
            self.loss += (loss := super().training_step(model, *args))
            if "search" in options:  # The micro-batch above has warmed everything up.
                turns(0, **self.search(model, trial_rows or batch))
            return loss

        def search(self, model, size):
            def calls_of(way, number):
                rows = [self.train_dataset[(number * size + row) % len(self.train_dataset)] for row in range(size)]
                samples, items = self.get_batch_samples(iter(self.loader(way, size, rows)), size, self.args.device)
                return [partial(library.training_step, self, model, inputs, items) for inputs in samples]

            ways = [f"micro={2**power}:balanced" for power in range(micro_rows([], size).bit_length())]
            return fastest([*ways, *(f"{way}:flat" for way in ways if flat)], calls_of)

        def pop_loss(self):
            return vars(self).pop("loss")

    return Peer
