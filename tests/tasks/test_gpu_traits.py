"""With all that only a GPU switches on, a CPU ends each task and a Trainer script as it does without."""

import dataclasses
import json

import pytest
import safetensors.torch

from tests.hf import scripts
from tests.support.jobs import always_sharded, flags, read_json, read_lines
from tests.support.models import token_rows, write_rows
from tests.support.ranks import run_ranks
from tests.support.reference import OPTIMIZERS, assert_same_weights
from tests.support.rollouts import REWARD, prompt_rows
from tests.support.trees import tree_pairs
from tests.support.words import pairs, save_model, sentences
from tests.trl_scripts import scripts as trl_scripts
from truestep.checkpoint.host_copy import HostCopier
from truestep.cli.main import main
from truestep.engines.device_traits import TRAITS
from truestep.loop.steps.planned import DEFAULT_MICRO_BATCH_TOKENS
from truestep.tasks.registry import task_classes

FEW, LORA = {"per_device_train_batch_size": 2}, {"lora_r": 2, "lora_dropout": 0.2}
LAYOUTS = {
    "classification": FEW | {"gradient_checkpointing": True},
    "token-classification": {"ranks": 2, "engine": "fsdp"},
    "embedding": FEW,
    "causal-lm": LORA | {"ranks": 2, "deepspeed": always_sharded(3)},
    "sft": {"micro_batch_tokens": 50, "dataloader_num_workers": 1},
    "dpo": {},
    "reward": {"ranks": 2, "zero_stage": 2},
    "seq2seq": LORA,
    "grpo": {"reward_funcs": REWARD, "num_generations": 3, "max_completion_length": 9, "top_p": 0.9, "beta": 0.1},
    "kto": {"micro_batch_tokens": 50, "loss_type": "apo_zero_unpaired"},  # TRL's script below has the KL term
    "distill": {"max_completion_length": 9, "micro_batch_tokens": 50},
}


def as_on_a_gpu(function, *args, **kwargs):
    """On a rank of its own, as nothing is put back."""
    for table in (TRAITS, DEFAULT_MICRO_BATCH_TOKENS):
        table["cpu"] = table["cuda"]
    # A save's copy to the host needs CUDA's streams, so a plain copy stands in for it.
    HostCopier.prepare = lambda *_: lambda pieces: [dataclasses.replace(p, tensor=p.tensor.clone()) for p in pieces]
    return function(*args, **kwargs)


def model_and_rows(task, tmp_path, tiny_model):
    """Dropout is on, but not in attention, whose masks a GPU's kernels draw themselves."""
    if task == "seq2seq":
        return save_model(tmp_path / "model", "t5"), pairs(15)
    if task in ("sft", "dpo", "reward", "kto"):  # whose rows share prefixes
        rows = tree_pairs(15)
        answers = [{"prompt": row["prompt"], "completion": " " + row["chosen"]} for row in rows]
        return tiny_model("mistral"), answers if task == "sft" else rows
    if task in ("grpo", "distill"):
        return tiny_model("mistral"), prompt_rows(15)
    if task == "causal-lm":
        return tiny_model("gemma2"), token_rows(15)
    folder = save_model(tmp_path / "model", "bert", dropout=0.2, id2label=dict(enumerate("ABC")))
    config = folder / "config.json"
    config.write_text(json.dumps(read_json(config) | {"attention_probs_dropout_prob": 0}))
    if task == "embedding":
        return folder, [{"anchor": row["source"], "positive": row["target"]} for row in pairs(15)]
    texts = [{"text": row["source"], "label": "ABC"[index % 3]} for index, row in enumerate(pairs(15))]
    return folder, texts if task == "classification" else sentences(15, tags=list("ABC"))


def train_in_turn(settings, *lengths):
    return [main(["train", *flags(**settings, max_steps=steps)]) for steps in lengths]


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("task", task_classes())
def test_a_task_stops_short_of_an_epoch_and_resumes_past_its_end(tmp_path, tiny_model, task):
    folder, rows = model_and_rows(task, tmp_path, tiny_model)
    job = OPTIMIZERS["sgd"] | LAYOUTS[task] | {"model_name_or_path": folder, "task": task, "compile": "off"}
    job |= {"global_batch_size": 4, "learning_rate": 0.01, "eval_steps": 2, "save_steps": 1, "report_to": "none"}
    job["train_file"] = write_rows(tmp_path / "train.jsonl", rows[:11])
    job["validation_file"] = write_rows(tmp_path / "eval.jsonl", rows[11:])
    job["teacher_model_name_or_path"] = tiny_model("llama") if task == "distill" else None
    if "deepspeed" in job:
        job["deepspeed"] = write_rows(tmp_path / "deepspeed.json", [job["deepspeed"]])
    ranks, runs = job.pop("ranks", 1), [tmp_path / "gpu", tmp_path / "cpu"]
    assert run_ranks(ranks, as_on_a_gpu, train_in_turn, job | {"output_dir": runs[0]}, 2, 5)[0] == [0, 0]
    assert run_ranks(ranks, train_in_turn, job | {"output_dir": runs[1]}, 5)[0] == [0]
    for found, expected in zip(*map(read_lines, runs), strict=True):
        names = [name for name in expected if not name.endswith(("seconds", "bytes", "computed_tokens"))]
        assert [found[name] for name in names] == pytest.approx([expected[name] for name in names], rel=1e-5, abs=1e-6)
    assert_same_weights(*(safetensors.torch.load_file(next(run.glob("*model.safetensors"))) for run in runs))
    assert all(read_json(run / "run.json")["packed"] for run in runs)


def scripts_in_turn(folder, name, *lengths):
    results = []
    for script in ("sequences", "causal", "t5", "class weights by hand", "images"):
        for steps in lengths:
            options = {"max_steps": steps, "save_strategy": "steps", "save_steps": 2, "lr_scheduler_type": "constant"}
            options |= {"eval_strategy": "steps", "eval_steps": 2}
            output = folder / f"{name}-{script}"
            trainer, built = scripts.build("truestep", scripts.SCRIPTS[script], folder, output, **options)
            trainer.train(resume_from_checkpoint=steps != lengths[0])
        results.append(scripts.outcome(trainer, built))
    return results


def test_trainer_scripts_do_too(tmp_path):
    found = run_ranks(1, as_on_a_gpu, scripts_in_turn, tmp_path, "gpu", 2, 5)[0]
    scripts.assert_same(found, run_ranks(1, scripts_in_turn, tmp_path, "cpu", 2, 5)[0])


def trl_scripts_in_turn(folder, name):
    return trl_scripts.run("truestep", ["sft, assistant", "dpo, lora", "kto"], folder, folder / name)


def test_trl_scripts_train_alike_with_a_gpus_traits(tmp_path):
    trl_scripts.save_models(tmp_path)
    found = run_ranks(1, as_on_a_gpu, trl_scripts_in_turn, tmp_path, "gpu")[0]
    scripts.assert_same(found, run_ranks(1, trl_scripts_in_turn, tmp_path, "cpu")[0])
