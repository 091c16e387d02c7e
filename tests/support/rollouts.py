"""Prompts, rewards, and plain PyTorch on a run's recorded rollouts. It shares no code with truestep."""

import collections
import copy
import json
import random

import torch
import transformers

from tests.support.models import WORDS, write_rows

GROUP = 4
ENDS = [3, 11, 20, 29, 38, 47, 56, 65]  # many, so that completions have all sorts of lengths
SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
REWARD = f"{__name__}.high_words"


def prompt_rows(count, seed=0):
    """Most are long enough to be shared, and some also share their start with other prompts."""
    generator, rows = random.Random(seed), []
    opening = generator.choices(WORDS, k=34)
    for index in range(count):
        words = opening * (index % 2) + generator.choices(WORDS, k=generator.choice([2, 9, 40]))
        rows.append({"prompt": " ".join(words), "level": index % 3})
    return rows


def high_words(completion_ids, level, **_):
    """Rows of level 0 give every completion the same reward."""
    return [0.1 + own * sum(ids) / len(ids) / 100 for ids, own in zip(completion_ids, level, strict=True)]


def with_many_ends(folder):
    transformers.GenerationConfig(eos_token_id=ENDS, pad_token_id=3).save_pretrained(folder)
    return folder


def job_for(folder, model, **changes):
    job = {"model_name_or_path": model, "train_file": write_rows(folder / "prompts.jsonl", prompt_rows(11))}
    job |= {"global_batch_size": 3, "max_completion_length": 12, "max_steps": 4, "output_dir": folder / "run"}
    return job | SGD | changes


def grpo_job(folder, model, **changes):
    return job_for(folder, model, **{"reward_funcs": REWARD, "num_generations": GROUP} | changes)


def read_rollouts(run):
    return [json.loads(line) for line in (run / "rollouts.jsonl").read_text().splitlines()]


def by_step(lines):
    steps = collections.defaultdict(list)
    for line in lines:
        steps[line["step"]].append(line)
    return list(steps.values())


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def logits_of(model, line):
    """Those that predict the completion's trained tokens, and these tokens."""
    ids, start = torch.tensor(line["prompt_ids"] + line["completion_ids"]), len(line["prompt_ids"])
    is_trained = torch.tensor(line.get("completion_mask", [1] * (len(ids) - start))).bool()
    return model(ids[None]).logits[0, start - 1 : -1][is_trained], ids[start:][is_trained]


def log_probabilities(model, line, temperature=1.0, top_k=0, top_p=1.0):
    logits, tokens = logits_of(model, line)
    logits = logits / temperature
    if top_k:
        logits = transformers.TopKLogitsWarper(top_k)(None, logits)
    if top_p < 1:
        logits = transformers.TopPLogitsWarper(top_p)(None, logits)
    return logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def plain_grpo(model, lines, *, beta=0.0, num_iterations=1, reference=None, **sampling):
    """DAPO's loss under SGD. Returns the trained model."""
    reference, temperature = reference or copy.deepcopy(model), sampling.get("temperature", 1.0)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], SGD["learning_rate"])
    for step in by_step(lines):
        rewards = torch.tensor([line["reward"] for line in step], dtype=torch.float64).view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        with torch.no_grad():
            first = [log_probabilities(model, line, **sampling) for line in step]
            uncut = [[log_probabilities(each, line, temperature) for each in (reference, model)] for line in step]
            excesses = [theirs - own for theirs, own in uncut]
        for _ in range(num_iterations):
            for line, advantage, before, excess in zip(
                step, advantages.flatten().tolist(), first, excesses, strict=True
            ):
                now = log_probabilities(model, line, **sampling)
                ratio = (now - before).exp()
                loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                if beta:
                    gap = before + excess - now
                    loss = loss + beta * (gap.exp() - gap - 1) * ratio
                (loss.sum() / sum(map(len, first))).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model
