"""The language-model head and its loss, forward and backward: truestep's against torch's `linear_cross_entropy`."""

import argparse
import statistics
import time

import torch
from torch import nn

from truestep.engines.internals import keeping_freed_memory
from truestep.kernels.lm_head import ChunkedHead, LogitRule

WIDTH, VOCABULARY = 576, 49152  # SmolLM2-135M's


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=680)
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    head, hidden = ChunkedHead(WIDTH, VOCABULARY, bias=False), torch.randn(options.tokens, WIDTH, requires_grad=True)
    targets = torch.randint(VOCABULARY, (options.tokens,))

    def torchs(**chunking):
        settings = {"reduction": "sum", "options": nn.LinearCrossEntropyOptions(**chunking)}
        return lambda: nn.functional.linear_cross_entropy(hidden, head.weight, targets, **settings)

    contenders = {
        "truestep": lambda: head(hidden, targets, LogitRule()),
        "torch, its default chunks": torchs(),
        "torch, truestep's chunks": torchs(batch_chunk_size=2**24 // VOCABULARY, chunking_method=None),
    }
    seconds, losses = {name: [] for name in contenders}, {}
    with keeping_freed_memory(hidden.device):
        for _ in range(options.turns + 1):
            for name, loss in contenders.items():
                started, losses[name] = time.perf_counter(), loss()
                torch.autograd.grad(losses[name], [hidden, head.weight])
                seconds[name].append(time.perf_counter() - started)
    print("| | Seconds | Speed (range) | Loss |\n|---|---|---|---|")
    for name, own in seconds.items():
        ratios = sorted(ours / theirs for ours, theirs in zip(seconds["truestep"][1:], own[1:], strict=True))
        speed = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
        print(f"| {name} | {statistics.median(own[1:]):.2f} | {speed} | {losses[name].item():.2f} |")


if __name__ == "__main__":
    main()
