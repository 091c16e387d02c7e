"""The reference: one plain PyTorch process, one example at a time, through the model's own forward.

It shares no code with truestep.
"""

from dataclasses import dataclass

import torch
import transformers
from torch.nn.functional import cross_entropy

OPTIMIZERS = {
    # Plain SGD without clipping shows a wrong factor, which Adam and clipping would hide.
    "sgd": {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "lr_scheduler_type": "constant"},
    # A large epsilon, or Adam would turn the rounding noise of a zero gradient into whole steps.
    "adamw": {"optim": "adamw", "learning_rate": 0.002, "max_grad_norm": 0.5,
              "weight_decay": 0.1, "adam_epsilon": 1e-4, "warmup_steps": 1},
}  # fmt: skip


@dataclass
class Reference:
    losses: list[float]
    norms: list[float]
    rates: list[float]
    weights: dict[str, torch.Tensor]
    eval_loss: float


def load(folder, *, classifier):
    auto = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def mean_loss(model, tokenizer, rows):
    total, weight = 0, 0
    for row in rows:
        if "label" in row:
            logits = model(**tokenizer(row["first"], row["second"], return_tensors="pt")).logits
            total, weight = total + cross_entropy(logits, torch.tensor([row["label"]])), weight + 1
        else:
            logits, labels = model(torch.tensor([row["input_ids"]])).logits[0, :-1], torch.tensor(row["labels"][1:])
            total, weight = total + cross_entropy(logits, labels, reduction="sum"), weight + int((labels != -100).sum())
    return total / max(weight, 1)


def train_reference(folder, rows, eval_rows, *, batch, steps, optimizer, model=None):
    recipe, tokenizer = OPTIMIZERS[optimizer], transformers.AutoTokenizer.from_pretrained(folder)
    model = model or load(folder, classifier="label" in rows[0])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if optimizer == "sgd":
        stepper = torch.optim.SGD(trained, lr=recipe["learning_rate"])
        schedule = transformers.get_constant_schedule(stepper)
    else:
        groups = [
            {"params": [parameter for parameter in trained if parameter.dim() > 1], "weight_decay": 0.1},
            {"params": [parameter for parameter in trained if parameter.dim() == 1], "weight_decay": 0.0},
        ]
        stepper = torch.optim.AdamW(groups, lr=recipe["learning_rate"], eps=recipe["adam_epsilon"])
        schedule = transformers.get_linear_schedule_with_warmup(stepper, recipe["warmup_steps"], steps)
    windows = [rows[start : start + batch] for start in range(0, len(rows), batch)]
    losses, norms, rates = [], [], []
    for step in range(steps):
        loss = mean_loss(model, tokenizer, windows[step % len(windows)])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, recipe["max_grad_norm"] or float("inf")).item())
        rates.append(stepper.param_groups[0]["lr"])
        stepper.step()
        schedule.step()
        stepper.zero_grad()
    with torch.no_grad():
        eval_loss = mean_loss(model, tokenizer, eval_rows).item()
    return Reference(
        losses, norms, rates, {name: value.clone() for name, value in model.state_dict().items()}, eval_loss
    )


def assert_same_weights(found, expected, *, tolerance=1e-5):
    """Each tensor to within `tolerance` of its own scale. Zero is bit for bit."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        scale = max(value.double().abs().max().item(), 0.1)
        assert (found[name].shape, found[name].dtype) == (value.shape, value.dtype), name
        difference = (found[name].double() - value.double()).abs().max().item()
        assert difference <= tolerance * scale, f"{name} differs by {difference:.2e}"


def with_gradients(output, inputs):
    weights = torch.linspace(-1, 1, output.numel(), device=output.device).view_as(output)
    return [output, *torch.autograd.grad((output * weights).sum(), inputs)]
