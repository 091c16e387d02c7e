"""The losses on pairs against TRL's, and the commands around a run."""

import types

import pytest
import torch
import transformers

from tests.inference.commands import own_completions, read_rows, run_command
from tests.support.jobs import flags, read_json, read_steps, train, try_train
from tests.support.models import write_rows
from tests.support.pairs import pair_rows, score
from tests.support.ranks import run_ranks
from tests.support.reference import load, with_gradients
from truestep.cli.main import main
from truestep.cli.verify import build_parser
from truestep.config.resolve import resolve_job
from truestep.kernels import lm_head
from truestep.tasks.dpo.losses import PairLoss
from truestep.tools import worker
from truestep.tools.verify.compare import verify
from truestep.tools.verify.plan import make_plan

ROWS = pair_rows(6)


@pytest.mark.quick(cases=1)
@pytest.mark.gpu
@pytest.mark.parametrize("rule", [lm_head.LogitRule(), lm_head.LogitRule(0.5, 1.5)])
@pytest.mark.parametrize(("tokens", "dtype"), [(0, None), (11, None), (11, torch.bfloat16), (11, torch.float16)])
def test_the_chunked_head_gives_each_tokens_log_probability(monkeypatch, rule, tokens, dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setitem(lm_head._CHUNK_LOGITS, device, 4 * 13)
    torch.manual_seed(0)
    head, targets = lm_head.ChunkedHead(5, 13, device=device), torch.randint(13, (tokens,), device=device)
    logits = head(hidden := torch.randn(tokens, 5, requires_grad=True, device=device)) * rule.scale
    expected = (1.5 * (logits / 1.5).tanh() if rule.softcap else logits).log_softmax(1)[range(tokens), targets]
    with torch.autocast(device, dtype, enabled=dtype is not None):
        found = head(hidden, targets, rule, by_token=True)
    inputs, limits = [hidden, head.weight, head.bias], {"atol": 2e-2, "rtol": 2e-2} if dtype else {}
    torch.testing.assert_close(with_gradients(found, inputs), with_gradients(expected, inputs), **limits)


def with_margins(rows):
    return [row | {"margin": number / 2} for number, row in enumerate(rows)]


def trls_steps(folder, output_dir, loss_type):
    import datasets
    import trl
    from trl.experimental import cpo

    trainer, config, options = trl.DPOTrainer, trl.DPOConfig, {"loss_type": loss_type, "beta": 0.2}
    if loss_type == "simpo":
        trainer, config, options = cpo.CPOTrainer, cpo.CPOConfig, options | {"cpo_alpha": 0}
    elif loss_type == "reward":
        trainer, config, options = trl.RewardTrainer, trl.RewardConfig, {}
    options |= {"optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    options |= {"per_device_train_batch_size": 6, "max_steps": 3, "logging_steps": 1, "save_strategy": "no"}
    options |= {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "report_to": "none"}
    rows = [{name: text if name == "prompt" else f" {text} " for name, text in row.items()} for row in ROWS]
    rows = with_margins(rows) if loss_type == "reward" else rows
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if loss_type == "simpo":  # which would put one before each prompt
        tokenizer.bos_token = None
    built = trainer(
        str(folder), args=config(str(output_dir), **options), processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_list(rows),
    )  # fmt: skip
    built.train()
    return built.state.log_history[:3]


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo", "hinge", "simpo", "reward"])
def test_a_run_takes_trls_steps(tmp_path, tiny_model, loss_type):
    pytest.importorskip("trl")
    folder = tiny_model("llama", labels=1 if loss_type == "reward" else None)
    (expected,) = run_ranks(1, trls_steps, folder, tmp_path / "trl", loss_type)
    job = {"task": "reward"} if loss_type == "reward" else {"loss_type": loss_type, "beta": 0.2}
    job |= {"optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    rows = with_margins(ROWS) if loss_type == "reward" else ROWS
    job |= {"train_file": write_rows(tmp_path / "rows.jsonl", rows), "global_batch_size": 6, "max_steps": 3}
    train(**job, model_name_or_path=folder, per_device_train_batch_size=4, output_dir=tmp_path / "run")
    margin = ("margin", "margin") if loss_type == "reward" else ("reward_margin", "rewards/margins")
    for ours, theirs in [("loss", "loss"), ("grad_norm", "grad_norm"), margin]:
        found = [line[ours] for line in read_steps(tmp_path / "run")]
        assert found == pytest.approx([line[theirs] for line in expected], rel=1e-5, abs=1e-5)


def test_orpos_odds_ratio_is_trls():
    """TRL's other term is a mean over a micro-batch's tokens, prompts and all, so it has no equal here."""
    orpo = pytest.importorskip("trl.experimental.orpo")
    means, lengths = torch.tensor([[-0.1, -3.0], [-2.0, -0.01], [-9.0, -9.0]]), torch.tensor([[1, 5], [7, 2], [3, 3]])
    trainer = types.SimpleNamespace(beta=0.2, accelerator=types.SimpleNamespace(device="cpu"))
    ratios, *rewards = orpo.ORPOTrainer.odds_ratio_loss(trainer, *means.T)[:3]
    for pair in (slice(start, start + 1) for start in range(3)):
        terms, found = PairLoss("orpo", 0.2)((means * lengths)[pair], None, lengths[pair])
        expected = (-means[:, 0] - ratios)[pair].sum(), torch.stack(rewards, 1)[pair]
        torch.testing.assert_close((terms[""], found), expected)
    sure = torch.tensor([[0.0, -1.0], [-1.0, 0.0]], dtype=torch.float64, requires_grad=True)
    assert all(
        each.isfinite().all() for each in with_gradients(PairLoss("orpo", 0.2)(sure, None, lengths[:2])[0][""], sure)
    )


@pytest.fixture
def job(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", ROWS)
    return {
        "train_file": path,
        "validation_file": path,
        "max_steps": 2,
        "learning_rate": 0.01,
        "output_dir": tmp_path / "run",
    }


def test_a_dpo_run_is_reported_and_generates_and_keeps_its_loss(tmp_path, tiny_model, job):
    job |= {"model_name_or_path": tiny_model("llama"), "metric_for_best_model": "reward_margin"}
    prompts, run = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "w1 w2"}]), job["output_dir"]
    train(**job, sample_prompts=prompts, lora_r=2, lora_dropout=0.5)
    train(**job | {"output_dir": tmp_path / "without"}, lora_r=2)
    assert read_steps(run)[1]["loss"] != pytest.approx(read_steps(tmp_path / "without")[1]["loss"], rel=1e-4)
    assert "`loss_type`: `sigmoid`" in (card := (run / "README.md").read_text()) and "eval_reward_accuracy" in card
    assert run_ranks(1, main, ["report", str(run)]) == [0] and "reward_margin" in (run / "report.html").read_text()
    run_command(
        "generate", model_name_or_path=run, input_file=prompts, output_file=tmp_path / "out.jsonl", max_new_tokens=4
    )
    (expected,) = own_completions(run, ["w1 w2"], 4)
    assert read_rows(tmp_path / "out.jsonl")[0]["completion"] == expected
    pipeline = transformers.pipeline("text-generation", str(run), device="cpu")
    (found,) = pipeline("w1 w2", max_new_tokens=4, do_sample=False, return_full_text=False)
    assert found["generated_text"].split() == expected.split()
    code, output = try_train(**job | {"max_steps": 3}, lora_r=2, lora_dropout=0.5, beta=0.2)
    assert code == 2 and "beta was 0.1, and is 0.2" in output


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_a_reward_model_predicts_as_the_pipeline_does(tmp_path, tiny_model, job, architecture):
    train(**job, task="reward", model_name_or_path=tiny_model(architecture, head=False))
    run, singles = job["output_dir"], [{"prompt": row["prompt"], "response": row["chosen"]} for row in ROWS]
    model, tokenizer = load(run, classifier=True), transformers.AutoTokenizer.from_pretrained(run)
    expected = {
        name: [score(model, tokenizer, row["prompt"], row[name]).item() for row in ROWS]
        for name in ("chosen", "rejected")
    }
    summary = run_command(
        "predict", model_name_or_path=run, input_file=job["train_file"], output_file=tmp_path / "pairs.jsonl"
    )
    for name, rewards in expected.items():
        assert [row[f"{name}_reward"] for row in read_rows(tmp_path / "pairs.jsonl")] == pytest.approx(
            rewards, abs=1e-5
        )
    results = read_json(run / "eval_results.json")
    assert summary["metrics"] == pytest.approx({name: results[f"eval_{name}"] for name in summary["metrics"]}, abs=1e-5)
    files = {"input_file": write_rows(tmp_path / "singles.jsonl", singles), "output_file": tmp_path / "out.jsonl"}
    run_command("predict", model_name_or_path=run, **files)
    assert [row["reward"] for row in read_rows(files["output_file"])] == pytest.approx(expected["chosen"], abs=1e-5)
    prompt, answer = singles[0].values()
    text = {"text": prompt, "text_pair": answer} if architecture == "bert" else f"{prompt}\n{answer}</s>"
    (found,) = transformers.pipeline("text-classification", str(run), device="cpu")([text])
    assert found == {"label": "reward", "score": pytest.approx(expected["chosen"][0], abs=1e-5)}


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_verify_checks_it(tmp_path, tiny_model, job, task):
    def start(ranks, *arguments):
        return run_ranks(ranks, worker.call, *arguments)[0]

    own = {"task": task, "train_file": job["train_file"], "model_name_or_path": tiny_model("llama")}
    stated, _ = build_parser().parse(flags(**own, compile="off", global_batch_size=4, learning_rate=0.001))
    rows, cause = verify(make_plan(resolve_job(stated, None), None, tmp_path), start, print)
    assert cause is None and all(row.difference is not None and row.agrees for row in rows), list(map(str, rows))
