"""The inference commands on forked ranks, and what transformers makes of the same rows."""

import json

import torch
import transformers

from tests.support.jobs import flags
from tests.support.ranks import try_ranks
from truestep.cli.main import main


def try_command(command, ranks=1, entry=main, **settings):
    """The exit code, and all that the ranks printed."""
    outcomes = try_ranks(ranks, entry, [command, *flags(**settings)])
    output = "".join(outcome.output for outcome in outcomes)
    assert not any(outcome.error for outcome in outcomes), output[-8000:]
    return max(outcome.exit_code or outcome.value for outcome in outcomes), output


def run_command(command, ranks=1, **settings):
    """The summary."""
    code, output = try_command(command, ranks, **settings, json=True)
    assert code == 0, output[-8000:]
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def own_completions(folder, prompts, max_new_tokens, model=None):
    """Greedy, and one at a time. The tiny tokenizer puts a space before each word."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = model or transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    completions = []
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens)[0]
        completions.append(tokenizer.decode(tokens, skip_special_tokens=True).removeprefix(prompt))
    return completions
