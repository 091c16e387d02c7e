"""On-policy distillation learns from its rollouts what plain PyTorch and TRL's divergence do."""

import pytest
import torch
import transformers

from tests.support.jobs import read_lines, read_steps, train, try_train
from tests.support.models import make_tokenizer, save_tiny_model, write_rows
from tests.support.rollouts import SGD, by_step, job_for, load, logits_of, prompt_rows, read_rollouts, with_many_ends
from tests.tasks.test_grpo import FSDP, ZERO_3, assert_trained_as, drawn, on


def divergence(own, teacher, beta):
    own, teacher = (torch.distributions.Categorical(logits=each) for each in (own, teacher))
    kl = torch.distributions.kl_divergence
    if beta in (0, 1):
        return (kl(own, teacher) if beta else kl(teacher, own)).sum()
    mixture = torch.distributions.Categorical((1 - beta) * own.probs + beta * teacher.probs)
    return (beta * kl(teacher, mixture) + (1 - beta) * kl(own, mixture)).sum()


def plain_distillation(model, teacher, lines, beta=1.0, temperature=1.0):
    optimizer, losses = torch.optim.SGD(model.parameters(), SGD["learning_rate"]), []
    for step in by_step(lines):
        pairs = [(logits_of(model, line)[0], logits_of(teacher, line)[0].detach()[:, :97]) for line in step]
        total = sum(divergence(own / temperature, theirs / temperature, beta) for own, theirs in pairs)
        (loss := total / sum(len(own) for own, _ in pairs)).backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return model, losses


@pytest.mark.gpu
@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(
    ("student", "teacher", "recipe", "layout"),
    [
        ("llama", "qwen2", {}, {"micro_batch_tokens": 50}),
        ("gemma2", "granite", {"beta": 0, "temperature": 0.7}, ZERO_3 | {"micro_batch_tokens": 50}),
        ("llama", "gemma2", {"beta": 0.3, "temperature": 1.5}, FSDP),
        ("llama", "bloom", {"beta": 0.5}, {"ranks": 2}),
    ],
)
def test_it_learns_what_plain_pytorch_does(tmp_path, student, teacher, recipe, layout):
    """The teacher's head has spare rows, as a larger model of one family often does."""
    student = with_many_ends(save_tiny_model(tmp_path / "student", student))
    teacher = save_tiny_model(tmp_path / "teacher", teacher, vocab_size=104, hidden_size=48)
    job = job_for(tmp_path, student, teacher_model_name_or_path=teacher, global_batch_size=6, **recipe)
    job["validation_file"] = write_rows(tmp_path / "eval.jsonl", prompt_rows(5, seed=1))
    train(**job | {"output_dir": tmp_path / "whole"})
    train(**job | {"max_steps": 2})
    train(**job, **on(tmp_path, layout))
    run, whole = tmp_path / "run", tmp_path / "whole"
    expected, losses = plain_distillation(load(student), load(teacher), read_rollouts(whole), **recipe)
    assert drawn(run) == drawn(whole)
    assert [step["loss"] for step in read_steps(run)] == pytest.approx(losses, rel=1e-4)
    assert read_lines(run)[-1]["eval_loss"] == pytest.approx(read_lines(whole)[-1]["eval_loss"], rel=1e-4)
    assert_trained_as(run, expected)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_the_tests_divergence_is_trls(beta):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    torch.manual_seed(0)
    own, teacher, identity = torch.randn(1, 5, 9), torch.randn(1, 5, 9), torch.eye(9)
    found = _chunked_divergence_loss(own, teacher, identity, identity, torch.ones(1, 5), beta, num_items_in_batch=1)[0]
    assert found.item() == pytest.approx(divergence(own[0], teacher[0], beta).item(), rel=1e-5)


def test_another_vocabulary_is_refused(tmp_path, tiny_model):
    teacher, tokenizer = save_tiny_model(tmp_path / "teacher", "llama", vocab_size=98), make_tokenizer()
    tokenizer.add_tokens([transformers.AddedToken("more")])
    tokenizer.save_pretrained(teacher)
    code, output = try_train(**job_for(tmp_path, tiny_model("llama"), teacher_model_name_or_path=teacher))
    assert code == 2 and "another vocabulary" in output
    code, output = try_train(**job_for(tmp_path, tiny_model("llama"), task="distill"))
    assert code == 2 and "needs --teacher_model_name_or_path" in output
