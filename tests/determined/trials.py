"""Small trials as a user of Determined would write them, and their references in plain PyTorch."""

import json
from pathlib import Path

import deepspeed
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import mse_loss

import truestep
from tests.support.ranks import try_ranks
from truestep import Batch
from truestep.loop.context import state_of

GLOBAL_BATCH = 8


def examples(count=40, seed=0):
    """(number, input, target)"""
    inputs = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(torch.arange(count), inputs, inputs[:, :3].sin())


def network(*middle):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 7), *middle, nn.Tanh(), nn.Linear(7, 3))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def adam(parameters):
    weights, biases = [p for p in parameters if p.dim() > 1], [p for p in parameters if p.dim() == 1]
    return torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0}], lr=0.02, eps=1e-4)


def decay(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)


def initialize(model, optimizer=sgd, *, stage=0, micro=2, scheduler=None, mpu=None, **config):
    zero = {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    config = {
        "train_batch_size": GLOBAL_BATCH,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    } | config
    optimizer = optimizer and optimizer(list(model.parameters()))
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, mpu=mpu, config=config)[0]


class Regression(truestep.DeepSpeedTrial):
    def __init__(self, context, *, loader=None, validation=8, **engine):
        self.context, self.loader_options, self.validation = context, loader or {}, validation
        self.engine = context.wrap_model_engine(initialize(self.model(), **engine))
        self.calls = []  # (epoch_idx, batch_idx, the examples' numbers)

    def model(self):
        return network()

    def loader(self, dataset, **options):
        return truestep.DataLoader(dataset, self.context.get_train_micro_batch_size_per_gpu(), **options)

    def build_training_data_loader(self):
        return self.loader(examples(), **self.loader_options)

    def build_validation_data_loader(self):
        return self.loader(examples(self.validation, seed=1)) if self.validation else None

    def loss(self, batch):
        _, inputs, targets = self.context.to_device(batch)
        return mse_loss(self.engine(inputs.to(self.engine.get_data_types()[0])).float(), targets)

    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        batch = next(dataloader_iter)
        self.calls.append((epoch_idx, batch_idx, batch[0].tolist()))
        self.engine.backward(loss := self.loss(batch))
        self.engine.step()
        return loss

    def evaluate_batch(self, dataloader_iter, batch_idx):
        return {"validation_loss": self.loss(next(dataloader_iter))}


def fit(folder, length, trial=Regression, *, init=None, options=None, **arguments):
    """Returns the trial, with `fit`'s result as its `results`."""
    with truestep.init(output_dir=folder, **{"enable_tensorboard_logging": False} | (init or {})) as context:
        built = trial(context, **arguments)
        length = Batch(length) if isinstance(length, int) else length
        built.results = truestep.Trainer(built, context).fit(max_length=length, **options or {})
        built.notices = state_of(context).display.notices
    return built


def fit_all(*runs, keep=None):
    """For a rank: several runs, each (folder, length, keywords). Returns an attribute of each trial."""
    return [getattr(fit(folder, length, **keywords), keep or "results") for folder, length, keywords in runs]


def reference(steps, model=None, optimizer=sgd, scheduler=None, clip=float("inf")):
    """The losses, gradient norms and weights of one process that takes whole batches in the data's order."""
    model, (_, inputs, targets) = model or network(), examples().tensors
    optimizer, losses, norms = optimizer(list(model.parameters())), [], []
    scheduler = scheduler and scheduler(optimizer)
    for step in range(steps):
        rows = torch.arange(step * GLOBAL_BATCH, (step + 1) * GLOBAL_BATCH) % len(inputs)
        loss = mse_loss(model(inputs[rows]), targets[rows])
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        optimizer.step()
        if scheduler:
            scheduler.step()
    return losses, norms, model


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def logged(folder, name):
    """A metric's values by step."""
    lines = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[name] for line in lines if name in line}


def saved_steps(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


def assert_refused(size, function, *args, saying, kind=truestep.TrialError, **kwargs):
    """Every rank ends by itself, with the error."""
    for outcome in try_ranks(size, function, *args, timeout=90, **kwargs):
        assert isinstance(outcome.error, kind), outcome.output[-3000:]
        assert all(words in str(outcome.error) for words in saying), outcome.error
