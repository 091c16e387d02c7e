"""Each public DeepSpeed config takes plain PyTorch's steps on two ranks, or is refused with its reason.

The reference reads the file itself, and shares no code with truestep.
"""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from deepspeed.runtime import lr_schedules
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from tests.support.jobs import read_steps, try_train
from tests.support.models import token_rows, write_rows
from tests.support.reference import assert_same_weights, load

SHARED = Path(os.environ.get("TRUESTEP_SHARED", Path(__file__).parents[3] / "shared")).absolute()
CONFIGS = sorted(SHARED.glob("configs/deepspeed/*.json"))
REFUSED = {
    "lamb_config_seq128": "sparse_attention in {} cannot be used: DeepSpeed has removed it",
    "onebitadam": "optimizer.type in {} is OnebitAdam, which DeepSpeed has removed",
    "nvme_aio": "needs a drive that this machine lacks",
}
RANKS, STEPS = 2, 6  # DeepSpeed's warm-ups take two steps at a rate of 0
# What is given for each key that a file leaves "auto". None is a default, so one that gets lost shows.
FLAGS = {
    "train_micro_batch_size_per_gpu": {"per_device_train_batch_size": 3},
    "gradient_accumulation_steps": {"gradient_accumulation_steps": 2},
    "gradient_clipping": {"max_grad_norm": 0.5},
    "lr": {"learning_rate": 0.002},
    "betas": {"adam_beta1": 0.8, "adam_beta2": 0.95},
    "eps": {"adam_epsilon": 1e-4},
    "weight_decay": {"weight_decay": 0.1},
    "warmup_max_lr": {"learning_rate": 0.002},
    "warmup_num_steps": {"warmup_steps": 3},
    "total_num_steps": {"max_steps": STEPS},
}
# Of the loss, of the gradient's norm, and of a tensor's error as a share of how far it has moved.
TOLERANCES = {"fp32": (1e-5, 1e-5, 1e-4), "fp16": (2e-3, 2e-2, 0.1), "bf16": (2e-3, 2e-2, 0.1)}


class Config:
    """A file as DeepSpeed reads it once Trainer has filled it in, and the flags that fill it in so."""

    def __init__(self, path):
        self.file, self.flags = json.loads(path.read_text()), {"max_steps": STEPS}
        self.clipping = self.value(self.file, "gradient_clipping", 1.0)
        self.batch = self.file.get("train_batch_size", "auto")
        if self.batch == "auto":
            micro_batch = self.value(self.file, "train_micro_batch_size_per_gpu")
            self.batch = RANKS * micro_batch * self.value(self.file, "gradient_accumulation_steps", 1)
        self.adam = self.params("optimizer", unstated=["lr", "betas", "eps", "weight_decay"])
        self.schedule = self.params("scheduler", unstated=["warmup_num_steps"])

    def value(self, block, key, default=None):
        if block.get(key) != "auto":
            return block.get(key, default)
        if key == "warmup_min_lr":
            return 0.0
        self.flags |= FLAGS[key]
        values = tuple(FLAGS[key].values())
        return values if key == "betas" else values[0]

    def params(self, name, unstated):
        block = self.file[name]["params"] if name in self.file else dict.fromkeys(unstated, "auto")
        return {key: self.value(block, key) for key in block}

    def asks_for(self, precision):
        return self.file.get(precision, {}).get("enabled") is True

    def optimizer(self, parameters):
        params, groups = dict(self.adam), [{"params": parameters}]
        if "optimizer" in self.file:
            assert self.file["optimizer"]["type"] in ("Adam", "AdamW") and params.pop("adam_w_mode", True)
        else:  # Trainer's, which does not decay norms
            groups = [
                {"params": [parameter for parameter in parameters if parameter.dim() > 1]},
                {"params": [parameter for parameter in parameters if parameter.dim() == 1], "weight_decay": 0.0},
            ]
        if not params.pop("torch_adam", False):
            params.setdefault("weight_decay", 0.0)  # FusedAdam's default
        corrects_bias = params.pop("bias_correction", True)
        optimizer = torch.optim.AdamW(groups, **params)
        if not corrects_bias:  # so late in a run, torch's correction is exactly 1
            for parameter in parameters:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter] = {"step": torch.tensor(1e6), **moments}
        return optimizer

    def scheduler(self, optimizer):
        if "scheduler" in self.file:
            return getattr(lr_schedules, self.file["scheduler"]["type"])(optimizer, **self.schedule)
        return transformers.get_linear_schedule_with_warmup(optimizer, self.schedule["warmup_num_steps"], STEPS)


def train_reference(model, rows, config):
    """Trains `model` in fp32, and returns each step as metrics.jsonl has it."""
    parameters = list(model.parameters())
    optimizer = config.optimizer(parameters)
    scheduler = config.scheduler(optimizer)
    windows, steps = [rows[start : start + config.batch] for start in range(0, len(rows), config.batch)], []
    for step in range(STEPS):
        window = windows[step % len(windows)]
        inputs, labels = (  # padded at the end, where a causal model does not see it
            pad_sequence([torch.tensor(row[column]) for row in window], batch_first=True, padding_value=padding)
            for column, padding in (("input_ids", 0), ("labels", -100))
        )
        loss = cross_entropy(model(inputs).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, config.clipping or float("inf"))
        rate = optimizer.param_groups[0]["lr"]
        steps.append({"examples": len(window), "loss": loss.item(), "grad_norm": norm.item(), "learning_rate": rate})
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return steps


@pytest.mark.quick(cases=1)
@pytest.mark.skipif(not CONFIGS, reason="needs the shared folder")
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_it_takes_the_references_steps_or_says_why_not(path, tiny_model, tmp_path):
    folder, config = tiny_model("llama", num_hidden_layers=1), Config(path)
    refusal = next((reason for name, reason in REFUSED.items() if name in path.name), None)
    rows = token_rows(6 if refusal else config.batch + 5, longest=20)  # an epoch ends with a short batch
    code, output = try_train(
        RANKS,
        model_name_or_path=folder,
        train_file=write_rows(tmp_path / "rows.jsonl", rows),
        output_dir=tmp_path / "run",
        deepspeed=path,
        shuffle=False,
        mixed_precision=None,
        compile=None,
        **config.flags,
    )
    if refusal:
        assert code == 2 and refusal.format(path.name) in output
        return
    assert code == 0, output[-6000:]
    has_fp16 = config.asks_for("fp16") and "no fp16 instructions, so the run is in fp32" not in output
    precision = "bf16" if config.asks_for("bf16") else "fp16" if has_fp16 else "fp32"
    of_loss, of_norm, of_update = TOLERANCES[precision]

    model = load(folder, classifier=False)
    expected, found = train_reference(model, rows, config), read_steps(tmp_path / "run")
    for name, tolerance in {"examples": 0, "learning_rate": 1e-9, "loss": of_loss, "grad_norm": of_norm}.items():
        wanted = pytest.approx([step[name] for step in expected], rel=tolerance, abs=0)
        assert [step[name] for step in found] == wanted, name

    start, end = (load_file(place / "model.safetensors") for place in (folder, tmp_path / "run"))
    weights = {name: model.state_dict()[name] for name in start}
    for name, value in weights.items():
        moved = value - start[name]
        assert moved.abs().max() > 1e-4, f"{name} moved too little to tell"
        assert (end[name] - value).norm() <= of_update * moved.norm(), name
    if precision == "fp32":
        assert_same_weights(end, weights)
