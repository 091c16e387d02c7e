"""A plain PyTorch model with the awkward parts: two tied pairs, a frozen layer, a buffer and odd sizes."""

import json
import os
import random
import signal

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

import truestep
from tests.support.jobs import always_sharded

VOCABULARY, WIDTH = 11, 7
LAYOUTS = {
    "torch": (1, {}),
    "ddp": (2, {}),
    "fsdp": (2, {"engine": "fsdp"}),
    "zero0": (2, {"zero_stage": 0}),
    "zero1": (2, {"zero_stage": 1}),
    "zero2": (3, {"zero_stage": 2}),
    "zero3": (2, {"deepspeed": always_sharded(3)}),
    "offload": (2, {"deepspeed": always_sharded(3), "offload_optimizer_device": "cpu", "offload_param_device": "cpu"}),
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(WIDTH, 5), nn.Linear(5, WIDTH), nn.Dropout(dropout)

    def forward(self, hidden):
        return hidden + self.down(self.dropout(self.up(hidden).tanh()))


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.mix, self.mix_again = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight, self.mix_again.weight = self.embedding.weight, self.mix.weight
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, ids):
        hidden = self.frozen(self.embedding(ids)) + self.shift
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.mix_again(self.mix(hidden).tanh()))


def make_net(dropout=0.0):
    torch.manual_seed(0)
    return Net(dropout)


def make_examples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(VOCABULARY, (2, count, 6), generator=generator)
    labelled = torch.arange(6) <= torch.randint(6, (count, 1), generator=generator)
    return [{"number": n, "ids": ids[n], "labels": labels[n].where(labelled[n], -100)} for n in range(count)]


def two_groups(model):
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for name, parameter in trained if "bias" not in name], "weight_decay": 0.1},
        {"params": [parameter for name, parameter in trained if "bias" in name], "weight_decay": 0.0, "lr": 0.03},
    ]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-4)


def plain_sgd(model):
    return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)


def cosine(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)


def summed_loss(model, batch):
    logits = model(batch["ids"]).flatten(0, 1).float()
    return nn.functional.cross_entropy(logits, batch["labels"].flatten(), reduction="sum")


class ToyTrial(truestep.Trial):
    def __init__(self, context, *, examples=40, noisy=False, optimizer=two_groups, scheduler=cosine):
        self.context, self.examples, self.noisy = context, make_examples(examples), noisy
        self.engine = context.wrap(make_net(0.3 if noisy else 0.0), optimizer, scheduler)

    def train_data(self):
        return self.examples

    def eval_data(self):
        return make_examples(7, seed=1)

    def weight(self, example):
        return (example["labels"] != -100).sum()

    def loss(self, model, batch):
        noise = 1 + random.random() + np.random.rand() if self.noisy and model.training else 1
        return summed_loss(model, batch) * noise


class SignalAt(truestep.Callback):
    """The last rank signals itself after a step."""

    def __init__(self, step, number=signal.SIGTERM):
        self.step, self.number = step, number

    def on_step(self, context, metrics):
        if context.step == self.step and context.distributed.rank == context.distributed.size - 1:
            os.kill(os.getpid(), self.number)


def fit(folder, layout=None, *, steps=12, trial=ToyTrial, trial_options=None, recipe=None, callbacks=(), **options):
    """Runs on each rank. Returns the trial's `result`, if it has one, or else the evaluation."""
    settings = {
        "recipe": truestep.Recipe(**{"global_batch_size": 8} | (recipe or {})),
        "layout": truestep.Layout(**{"compile": "off", "mixed_precision": "no"} | (layout or {})),
        "overwrite_output_dir": options.pop("overwrite", False),
        "report_to": options.pop("report_to", "none"),
    }
    with truestep.init(output_dir=folder, **settings) as context:
        built = trial(context, **trial_options or {})
        length = truestep.Batch(steps) if isinstance(steps, int) else steps
        results = truestep.Trainer(built, context, callbacks).fit(length, **options)
        return getattr(built, "result", results)


def reference(steps=12, *, examples=40, batch=8, optimizer=two_groups, scheduler=cosine, max_norm=1.0, skip=()):
    """Plain PyTorch on whole batches, in the data's order: the weights, and each step's loss, norm and rate."""
    model, rows, lines = make_net(), make_examples(examples), []
    stepper = optimizer(model)
    schedule = scheduler and scheduler(stepper)
    windows = [rows[start : start + batch] for start in range(0, examples, batch)]
    for step in range(steps):
        window = torch.utils.data.default_collate(windows[step % len(windows)])
        loss = summed_loss(model, window) / (window["labels"] != -100).sum()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm or float("inf"))
        lines.append({"loss": loss.item(), "grad_norm": norm.item(), "learning_rate": stepper.param_groups[0]["lr"]})
        if step + 1 not in skip:
            stepper.step()
        if schedule:
            schedule.step()
        stepper.zero_grad()
    return model.state_dict(), lines


def final_weights(folder, name=None):
    return load_file(folder / (f"model-{name}" if name else "") / "model.safetensors")


def figures(folder, names=("step", "loss", "grad_norm", "learning_rate", "examples", "eval_loss")):
    """metrics.jsonl without the times."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: line[name] for name in names if name in line} for line in lines]
