"""Preference pairs, and their losses in plain PyTorch, one answer at a time. It shares no code with truestep."""

import copy
import random

import torch
import transformers
from torch.nn.functional import logsigmoid

from tests.support.models import WORDS
from tests.support.reference import OPTIMIZERS, Reference


def pair_rows(count, seed=0):
    """With one empty answer, and one pair whose answers are the same."""
    generator = random.Random(seed)

    def text():
        return " ".join(generator.choices(WORDS, k=generator.choice([1, 3, 8, 20])))

    rows = [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(count)]
    rows[1]["rejected"], rows[2]["rejected"] = "", rows[2]["chosen"]
    return rows


def answer_log_probability(model, tokenizer, prompt, answer):
    """And its number of tokens."""
    start, ids = len(prompt.split()), torch.tensor(tokenizer(f"{prompt} {answer} </s>")["input_ids"])
    by_token = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None])
    return by_token.double().sum(), len(by_token)


def score(model, tokenizer, prompt, answer):
    is_encoder = model.config.model_type == "bert"
    inputs = tokenizer([prompt], [answer]) if is_encoder else tokenizer([f"{prompt} {answer} </s>"])
    return model(**{name: torch.tensor(ids) for name, ids in inputs.items()}).logits[0, 0]


def pair_loss(loss_type, model, start, tokenizer, row, beta=0.1):
    """The loss and the margin of the rewards, as the papers write them. `start` is the model before training."""
    answers = [(tokenizer, row["prompt"], row[name]) for name in ("chosen", "rejected")]
    if loss_type == "reward":
        margin = score(model, *answers[0]) - score(model, *answers[1])
        return -logsigmoid(margin), margin
    (good, n), (bad, m) = (answer_log_probability(model, *answer) for answer in answers)
    if loss_type == "simpo":
        return -logsigmoid(beta * (good / n - bad / m) - 0.5), beta * (good / n - bad / m)
    if loss_type == "orpo":
        p, q = (good / n).exp(), (bad / m).exp()
        return -p.log() - beta * logsigmoid((p / (1 - p) / (q / (1 - q))).log()), beta * (good / n - bad / m)
    with torch.no_grad():
        (good_before, _), (bad_before, _) = (answer_log_probability(start, *answer) for answer in answers)
    margin = beta * (good - good_before - bad + bad_before)
    if loss_type == "ipo":
        return ((good - good_before) / n - (bad - bad_before) / m - 1 / (2 * beta)) ** 2, margin
    return (1 - margin).relu() if loss_type == "hinge" else -logsigmoid(margin), margin


def train_on_pairs(loss_type, model, folder, rows, eval_rows, *, batch, steps):
    """Under plain SGD. Returns the run, and the margins of each step's pairs and then of the evaluation's."""
    tokenizer, start = transformers.AutoTokenizer.from_pretrained(folder), copy.deepcopy(model.eval())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    stepper, margins = torch.optim.SGD(trained, lr=OPTIMIZERS["sgd"]["learning_rate"]), []

    def mean_loss(own):
        losses, found = zip(*(pair_loss(loss_type, model, start, tokenizer, row) for row in own), strict=True)
        margins.append(torch.stack(found).detach())
        return torch.stack(losses).mean()

    windows, losses, norms = [rows[at : at + batch] for at in range(0, len(rows), batch)], [], []
    for step in range(steps):
        (loss := mean_loss(windows[step % len(windows)])).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, torch.inf).item())
        stepper.step()
        stepper.zero_grad()
    return Reference(losses, norms, [], model.state_dict(), mean_loss(eval_rows).item()), margins
