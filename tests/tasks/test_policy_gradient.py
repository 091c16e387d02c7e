"""A task that generates, scores and trains needs only its own file and a line in the registry, as this one shows."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import truestep
from tests.inference.commands import try_command
from tests.support.jobs import always_sharded, read_steps
from tests.support.models import make_tokenizer, write_rows
from tests.support.ranks import run_ranks
from truestep.cli.main import main
from truestep.config.job import DataSettings
from truestep.data.columns import Schema
from truestep.data.example import IGNORED, Example
from truestep.data.store.token_store import TokenStore, write_store
from truestep.data.text.records import Record
from truestep.models.forward.next_token import NextTokenPath
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.tasks import registry
from truestep.tasks.base import Certainty, Match, Task
from truestep.tasks.inputs import Models, TaskData
from truestep.tasks.trial import ModelTrial, own_logits

SAMPLES, LONGEST = 2, 4
PROMPTS = [[5, 6, 7], [8, 9, 10], [11, 12, 13], [14, 15, 16]]


def roll_out(model, prompts, device="cpu"):
    """`SAMPLES` answers to each prompt. One ends after a multiple of three, so their lengths are not known ahead."""
    ids = torch.tensor(prompts).repeat_interleave(SAMPLES, 0)
    seeds = [100 * prompt[0] + sample for prompt in prompts for sample in range(SAMPLES)]
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    for _ in range(LONGEST):
        chances = model(ids.to(device)).logits[:, -1].cpu().softmax(-1)
        drawn = [torch.multinomial(row, 1, generator=own) for row, own in zip(chances, generators, strict=True)]
        ids = torch.cat([ids, torch.stack(drawn)], 1)
    ends = [next((at + 1 for at in range(3, len(row)) if row[at] % 3 == 0), len(row)) for row in ids]
    return [row[:end].tolist() for row, end in zip(ids, ends, strict=True)]


def advantages(rollouts):
    rewards = np.array([np.mean(ids[3:]) / 100 for ids in rollouts]).reshape(-1, SAMPLES)
    return (rewards - rewards.mean(1, keepdims=True)).flatten().tolist()


class Counting(Task):
    name, needs, trial = "counting", "a column named start", f"{__name__}:CountingTrial"

    def match(self, table):
        return Match(Certainty.SURE, "starts") if "start" in table.columns else Match()

    def schema(self, table, like):
        return Schema("texts", ("start",))

    def records(self, table, schema, tally):
        return (Record(row, (row.values["start"],)) for row in table)

    def examples(self, scan, survey, encoder):
        return encoder.texts(survey.records())

    def weight(self, example):
        return 1 if example.labels is None else int((example.labels != IGNORED).sum())


class CountingTrial(ModelTrial):
    model_kind, path_class = LANGUAGE_MODEL, NextTokenPath

    def longest_sequence(self):
        return super().longest_sequence() + LONGEST

    def prepare(self, examples):
        ranks = self.context.distributed.mesh.data
        with self.path.plain():
            own = roll_out(self.engine, [each.input_ids.tolist() for each in ranks.share(examples)], ranks.device)
        rollouts = sorted((ids for theirs in ranks.allgather(own) for ids in theirs), key=lambda ids: ids[:3])
        return [
            Example(np.array(ids), np.array([IGNORED] * 3 + ids[3:]), target=advantage)
            for ids, advantage in zip(rollouts, advantages(rollouts), strict=True)
        ]

    def collate(self, examples):
        by_token = [example.target or 0.0 for example in examples for _ in range(self.weight(example))]
        return super().collate(examples) | {"advantages": torch.tensor(by_token)}

    def loss(self, model, batch):
        return -(self.path.log_probabilities(batch) * batch["advantages"]).sum()

    def own_loss(self, model, example):
        ids = torch.tensor(example.input_ids)
        return -example.target * own_logits(model, example)[2:-1].log_softmax(-1).gather(1, ids[3:, None]).sum()


def main_with_it(arguments):
    registry.TASKS.append(f"{__name__}:Counting")
    return main(arguments)


@pytest.fixture(scope="module")
def expected(tiny_model):
    """Two steps of REINFORCE in plain PyTorch."""
    model, losses = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama")), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        with torch.no_grad():
            rollouts = roll_out(model, PROMPTS)
        total = 0
        for ids, advantage in zip(map(torch.tensor, rollouts), advantages(rollouts), strict=True):
            chosen = model(ids[None]).logits[0, 2:-1].log_softmax(-1).gather(1, ids[3:, None])
            total = total - advantage * chosen.sum()
        (loss := total / sum(len(ids) - 3 for ids in rollouts)).backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict()


def assert_as_expected(run, expected):
    assert [line["loss"] for line in read_steps(run)] == pytest.approx(expected[0], abs=1e-6)
    assert {line["examples"] for line in read_steps(run)} == {SAMPLES * len(PROMPTS)}
    weights = load_file(run / "model.safetensors")
    torch.testing.assert_close(weights, {name: expected[1][name] for name in weights}, rtol=0, atol=1e-6)


RECIPE = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "lr_scheduler_type": "constant", "max_steps": 2}
PLAIN = {"compile": "off", "report_to": "none", "mixed_precision": "no"}
RECIPE["global_batch_size"] = len(PROMPTS)


@pytest.mark.gpu
def test_it_generates_scores_and_trains_on_zero_3(tmp_path, tiny_model, expected):
    rows = write_rows(tmp_path / "rows.jsonl", [{"start": make_tokenizer().decode(ids)} for ids in PROMPTS])
    layout = {"deepspeed": write_rows(tmp_path / "zero.json", [always_sharded(3)]), "micro_batch_tokens": 12}
    job = {"model_name_or_path": tiny_model("llama"), "train_file": rows, "output_dir": tmp_path / "run"}
    code, output = try_command("train", 2, main_with_it, **job, **RECIPE, **layout, **PLAIN)
    assert code == 0, output
    assert_as_expected(tmp_path / "run", expected)


def train_without_a_job(model_folder, folder):
    recipe, layout = truestep.Recipe(**RECIPE), truestep.Layout(compile="off", micro_batch_tokens=12)
    with truestep.init(output_dir=folder / "run", recipe=recipe, layout=layout, report_to="none") as context:
        context.distributed.arrange(sequence=2)
        task = Counting(DataSettings(), {})
        (tokens := folder / f"tokens-{context.distributed.rank}").mkdir()
        write_store(tokens, [Example(np.array(ids)) for ids in PROMPTS], task.weight)
        models = Models.of(transformers.AutoModelForCausalLM.from_pretrained(model_folder), make_tokenizer())
        data = TaskData(task=task, max_length=3, train=TokenStore(tokens))
        truestep.Trainer(CountingTrial(context, models, data), context).fit()
        return [(each.rank, each.size) for each in context.distributed.mesh]


def test_its_trial_needs_no_job_and_goes_by_the_meshs_data_dimension(tmp_path, tiny_model, expected):
    """Two ranks that have the same examples take the step of one."""
    assert run_ranks(2, train_without_a_job, tiny_model("llama"), tmp_path) == [[(0, 1), (0, 2)], [(0, 1), (1, 2)]]
    assert_as_expected(tmp_path / "run", expected)
