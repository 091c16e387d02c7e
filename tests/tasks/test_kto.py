"""KTO learns what a plain PyTorch loop does on every layout, with its KL term over the whole step."""

import copy
import random

import pytest
import torch
from safetensors.torch import load_file

from tests.support.jobs import always_sharded, flags, read_json, read_steps, train, try_train
from tests.support.models import WORDS, make_tokenizer, write_rows
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights
from tests.support.rollouts import SGD, load
from truestep.cli.main import main

BETA, BAD_WEIGHT = 0.5, 1.5


def judged_rows(count):
    draw = random.Random(0)

    def words(*lengths):
        return " ".join(draw.choices(WORDS, k=draw.choice(lengths)))

    return [{"prompt": words(3, 40) + " ", "completion": words(1, 4, 9), "label": n % 3 > 0} for n in range(count)]


def job_for(folder, model, **changes):
    rows = write_rows(folder / "rows.jsonl", judged_rows(11))
    job = {"task": "kto", "model_name_or_path": model, "train_file": rows, "validation_file": rows, "shuffle": False}
    job |= {"global_batch_size": 4, "num_train_epochs": 2, "beta": BETA, "undesirable_weight": BAD_WEIGHT}
    return job | SGD | {"output_dir": folder / "run"} | changes


def plain_loss(model, reference, rows, back=lambda _: 1):
    def gain(row, other):
        prompt, answer = (make_tokenizer()(text).input_ids for text in (row["prompt"], other["completion"] + " </s>"))
        ids = torch.tensor(prompt + answer)
        own, theirs = (
            each(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]) for each in (model, reference)
        )
        return (own - theirs.detach())[len(prompt) - 1 :].sum()

    kl = torch.stack([gain(row, rows[n - back(n)]) for n, row in enumerate(rows)]).mean().detach().clamp(min=0)
    margins = [(BETA * (gain(row, row) - kl), row["label"]) for row in rows]
    return sum(1 - x.sigmoid() if good else BAD_WEIGHT * x.sigmoid() for x, good in margins) / len(rows), kl.item()


@pytest.fixture(scope="module")
def expected(tiny_model):
    model, rows, kls = load(tiny_model("llama")), judged_rows(11), []
    reference, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), SGD["learning_rate"])
    for start in [0, 4, 8] * 2:
        loss, kl = plain_loss(model, reference, rows[start : start + 4])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        kls.append(kl)
    assert max(kls) > 1e-3
    return model.state_dict(), kls, plain_loss(model, reference, rows)[0].item()


@pytest.mark.gpu
@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("layout", ["alone", "zero 3", "fsdp"])
def test_it_learns_what_plain_pytorch_does_and_resumes_elsewhere(tmp_path, tiny_model, expected, layout):
    zero = {"ranks": 2, "deepspeed": write_rows(tmp_path / "zero.json", [always_sharded(3)])}
    on = {"alone": {}, "zero 3": zero, "fsdp": {"ranks": 3, "engine": "fsdp"}}[layout] | {"micro_batch_tokens": 70}
    job = job_for(tmp_path, tiny_model("llama"))
    if layout == "fsdp":
        train(**job | {"num_train_epochs": 1})
    train(**job, **on)
    found, (weights, kls, loss) = load_file(tmp_path / "run/model.safetensors"), expected
    assert_same_weights(found, {name: weights[name] for name in found})
    assert [step["kl"] for step in read_steps(tmp_path / "run")] == pytest.approx(kls, abs=1e-5)
    assert read_json(tmp_path / "run/eval_results.json")["eval_loss"] == pytest.approx(loss, abs=1e-5)
    if layout == "alone":
        train(**job | {"model_name_or_path": tmp_path / "run", "do_train": False, "output_dir": tmp_path / "scored"})
        assert read_json(tmp_path / "scored/eval_results.json")["eval_loss"] == pytest.approx(loss, abs=1e-5)


def test_a_conversations_label_judges_its_last_answer_and_a_pair_is_two_rows(tmp_path, tiny_model, capsys):
    turns = [{"role": role, "content": f"w{n}"} for n, role in enumerate(["user", "assistant"] * 2)]
    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": turns, "kto_tag": "False"}])
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "w1", "chosen": "w2 w3", "rejected": "w4"}])
    output = train(**job_for(tmp_path, tiny_model("llama"), train_file=[chats, pairs], validation_file=None))
    assert "0 answers are desirable, and 1 are not" in output and "3 training examples" in output
    assert "only --task" not in output


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "w1", "completion": "w2", "label": "maybe"}, "line 1: 'label' holds 'maybe'"),
        ({"prompt": "w1", "completion": "w2"}, "Give --label_column"),
    ],
)
def test_a_row_without_a_verdict_is_refused(tmp_path, tiny_model, row, message):
    code, output = try_train(
        **job_for(tmp_path, tiny_model("llama"), train_file=write_rows(tmp_path / "x.jsonl", [row]))
    )
    assert code == 2 and message in output, output


def test_verify_covers_it(tmp_path, tiny_model):
    job = job_for(tmp_path, tiny_model("llama"), output_dir=None, compile="off")
    assert run_ranks(1, main, ["verify", *flags(**job)]) == [0]


def test_a_pairs_answers_are_held_out_together_and_are_not_each_others_mismatch(tmp_path, tiny_model):
    rows = judged_rows(12)
    rows = [row | {"prompt": rows[n - n % 2]["prompt"], "label": n % 2 == 0} for n, row in enumerate(rows)]
    files = dict.fromkeys(("train_file", "validation_file"), write_rows(tmp_path / "pairs.jsonl", rows))
    train(**job_for(tmp_path, tiny_model("llama"), **files))
    trained, reference = load(tmp_path / "run"), load(tiny_model("llama"))
    loss, kl = plain_loss(trained, reference, rows, lambda n: 1 + n % 2)
    assert kl != plain_loss(trained, reference, rows)[1]
    assert read_json(tmp_path / "run/eval_results.json")["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    split = {"validation_file": None, "validation_split_percentage": 25, "output_dir": tmp_path / "split"}
    train(**job_for(tmp_path, tiny_model("llama"), **files) | split)
    assert read_json(tmp_path / "split/eval_results.json")["eval_samples"] in (2, 4)
