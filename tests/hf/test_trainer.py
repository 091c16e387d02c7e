"""The rest of transformers' Trainer: callbacks, files, arguments, data sets, and what is refused."""

import copy
import dataclasses
import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import truestep.hf
from tests.hf import scripts
from tests.hf.scripts import LAYOUTS, assert_same, build, causal, outcome, sequences
from tests.support.ranks import keep_the_chief_eager, run_ranks
from truestep.cli.main import main
from truestep.errors import UsageError
from truestep.hf import arguments

LIBRARIES = ("truestep", "transformers")
EVENTS = [name for name in vars(transformers.TrainerCallback) if name.startswith("on_")]


def in_both(function, folder, *more):
    def one(library):
        return run_ranks(1, function, library, folder, *more)[0]

    return map(one, LIBRARIES)


def recorder(events):
    def method(name):
        def record(self, args, state, control, model=None, **others):
            gradient = next(model.parameters()).grad
            seen = float(gradient.norm()) if name == "on_pre_optimizer_step" else None
            files = Path(args.output_dir, f"checkpoint-{state.global_step}/model.safetensors")
            events.append(
                (name, state.global_step, state.epoch, state.best_metric, seen, name == "on_save" and files.exists())
            )

        return record

    return type("Recorder", (transformers.TrainerCallback,), {name: method(name) for name in EVENTS})()


def with_metrics(folder):
    script = sequences(folder)
    script.more["preprocess_logits_for_metrics"] = lambda logits, labels: logits.softmax(-1)
    script.more["compute_metrics"] = lambda found: {
        "doubt": found.predictions.min(-1).mean(),
        "rows": len(found.inputs),
    }
    return script


def everything(library, folder):
    events, output = [], folder / library
    stopping = transformers.EarlyStoppingCallback(2, 0.5)
    options = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 1e-2, "weight_decay": 0.1, "data_seed": 3}
    options |= {"max_grad_norm": 0.5, "warmup_steps": 0.2, "lr_scheduler_type": "cosine", "num_train_epochs": 5}
    options |= {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "steps",
        "save_steps": 2,
        "logging_steps": 3,
    }
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "a_doubt", "save_total_limit": 2}
    options |= {
        "logging_first_step": True,
        "eval_on_start": True,
        "include_for_metrics": ["inputs"],
        "report_to": "tensorboard",
    }
    trainer, script = build(library, with_metrics, folder, output, [recorder(events), stopping], **options)
    trainer.args.per_device_eval_batch_size = 3
    trainer.eval_dataset = {"a": trainer.eval_dataset, "b": trainer.train_dataset.select(range(6))}
    metrics = trainer.train().metrics
    trainer.save_metrics("train", metrics)
    trainer.save_state()
    trainer.create_model_card()
    history = [
        {k: v for k, v in line.items() if not k.endswith(("runtime", "second", "flos"))}
        for line in trainer.state.log_history
    ]
    trainer.eval_dataset = trainer.eval_dataset["a"]
    state = json.loads((output / "trainer_state.json").read_text())
    state = {k: v for k, v in state.items() if k not in ("log_history", "total_flos", "best_model_checkpoint")}
    curves = EventAccumulator(str(next(output.glob("runs/*")))).Reload().Tags()["scalars"]
    best = Path(trainer.state.best_model_checkpoint).name
    return outcome(trainer, script), history, events, state, (best, sorted(curves), list(metrics))


@pytest.mark.quick
def test_callbacks_state_logs_and_files_are_transformers(tmp_path):
    ours, theirs = in_both(everything, tmp_path)
    assert_same(ours[:2], theirs[:2])
    assert ours[2] == [pytest.approx(event, abs=1e-5) for event in theirs[2]]
    assert ours[3].pop("stateful_callbacks") == theirs[3].pop("stateful_callbacks")
    assert ours[3] == pytest.approx(theirs[3]) and 2 < ours[3]["global_step"] < 15 and ours[4] == theirs[4]
    own, their = ({path.name for path in (tmp_path / library).iterdir()} for library in LIBRARIES)
    assert own >= their and not [name for name in own - their if "checkpoint" in name]
    for checkpoint in (tmp_path / "truestep").glob("checkpoint-*"):
        pair = (tmp_path / library / checkpoint.name for library in LIBRARIES)
        assert_same(
            *(transformers.AutoModelForSequenceClassification.from_pretrained(each).state_dict() for each in pair)
        )
    assert main(["report", str(tmp_path / "truestep")]) == 0
    assert "eval_a_doubt" in (tmp_path / "truestep/report.html").read_text()


class SkipsToTheNextEpoch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 1
        control.should_evaluate |= state.global_step == 3


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def variant(library, folder, kind):
    options = {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 2} if "stream" in kind else {}
    options |= {"dataloader_drop_last": kind == "drop last", "dataloader_num_workers": int(kind == "workers")}
    if kind == "workers":  # a worker that starts afresh would import every library again
        options["dataloader_multiprocessing_context"] = "fork"
    trainer, script = build(library, causal, folder, folder / library, **options)
    if kind == "drop last":
        trainer.eval_dataset = trainer.train_dataset[:7] * 3
        trainer.args.eval_strategy = "no"
    elif kind == "torch stream":
        trainer.train_dataset, trainer.eval_dataset = Stream(trainer.train_dataset), Stream(trainer.eval_dataset)
    elif kind == "datasets stream":
        trainer.train_dataset = datasets.Dataset.from_list(trainer.train_dataset).to_iterable_dataset(3).shuffle(seed=1)
    elif kind == "ended epoch":
        trainer.add_callback(SkipsToTheNextEpoch)
    elif kind == "optimizers":
        trainer.optimizer = torch.optim.SGD(script.model.model.layers.parameters(), 0.1, momentum=0.9)
        trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 2, 0.5)
        script.model.model.embed_tokens.requires_grad_(False), script.model.model.norm.requires_grad_(False)
    elif kind == "create_optimizer":

        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD([{"params": self.model.parameters(), "lr": 0.03}], momentum=0.5)
            return self.optimizer

        type(trainer).create_optimizer = create_optimizer
    elif kind == "model_init":
        first = copy.deepcopy(script.model)
        trainer.model_init = lambda: copy.deepcopy(first)
    if kind in ("model_init", "twice"):
        trainer.evaluate()
        trainer.train()
    trainer.train()
    return outcome(trainer, script)


@pytest.mark.parametrize(
    "kind",
    [
        *("drop last", "workers", "torch stream", "datasets stream", "ended epoch"),
        *("optimizers", "create_optimizer", "model_init", "twice"),
    ],
)
def test_a_script_ends_as_with_transformers(tmp_path, kind):
    assert_same(*in_both(variant, tmp_path, kind))


def scored_by_batch(library, folder):
    trainer, _ = build(library, sequences, folder, folder / library, batch_eval_metrics=True)
    trainer.args.per_device_eval_batch_size, seen = 3, []

    def compute_metrics(prediction, compute_result):
        seen.append((prediction.predictions.cpu(), prediction.label_ids.cpu(), compute_result))
        return {"batches": len(seen)}

    trainer.compute_metrics = compute_metrics
    metrics = trainer.evaluate(metric_key_prefix="dev")
    unlabelled = trainer.predict(trainer.eval_dataset.remove_columns("label"))
    assert unlabelled.label_ids is None and "test_loss" not in unlabelled.metrics
    assert all(parameter.requires_grad for parameter in trainer.model.parameters())
    return seen, metrics["dev_batches"], metrics["dev_loss"], unlabelled.predictions


def test_evaluation_alone_by_batch_and_without_labels(tmp_path):
    assert_same(*in_both(scored_by_batch, tmp_path))


def used_around_training(library, folder, layout):
    split = {"per_device_train_batch_size": 4, **LAYOUTS[layout]} if library == "truestep" else {}
    if split and layout == "zero3":  # what keeps the ranks' gradients in order has to outlast the first call
        split["torch_compile_backend"] = "aot_eager"
        keep_the_chief_eager()
    trainer, script = build(library, causal, folder, folder / library, **split)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    with torch.no_grad():
        prompt = torch.tensor([[5, 6, 7]], device=trainer.args.device)
        logits = script.model(prompt).logits.cpu()
        text = script.model.generate(prompt, max_new_tokens=3, min_new_tokens=3).cpu()
    trainer.train()
    return before, logits, text, outcome(trainer, script)


@pytest.mark.parametrize("layout", ["zero3", "fsdp"])
def test_a_sharded_model_is_evaluated_first_called_directly_and_trained_again(tmp_path, layout):
    theirs = run_ranks(1, used_around_training, "transformers", tmp_path, layout)[0]
    assert_same(run_ranks(2, used_around_training, "truestep", tmp_path, layout)[0], theirs)


def test_every_field_of_the_arguments_has_one_meaning():
    tables = [arguments.SETTINGS, arguments.HONOURED, *arguments.HARMLESS.values(), " ".join(arguments.REFUSED)]
    known = " ".join(tables).split()
    fields = [field.name for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments)]
    assert [name for name in fields if known.count(name) != 1] == []
    package = Path(truestep.hf.__file__).parent
    readers = [*package.glob("*.py"), *(Path(transformers.__file__).parent / name for name in READERS)]
    source = "".join(
        path.read_text().partition("_ACCELERATOR_KEYS = ")[0 if path.name != "arguments.py" else 2] for path in readers
    )
    for_scripts = {"do_train", "do_predict", "resume_from_checkpoint", "local_rank"}
    unread = {
        name
        for name in arguments.HONOURED.split()
        if not any(f"{owner}.{name}" in source for owner in ("args", "self")) and f'"{name}"' not in source
    }
    assert unread <= for_scripts


READERS = [
    "trainer.py",
    "trainer_callback.py",
    "trainer_seq2seq.py",
    "trainer_optimizer.py",
    "training_args.py",
    "integrations/integration_utils.py",
]


def resolved(**given):
    args = transformers.TrainingArguments("unused", use_cpu=True)
    vars(args).update(given)
    return arguments.resolve(args, 2)


def test_arguments_select_the_layout_and_the_recipe():
    assert resolved().notices == [] and (resolved().layout.mixed_precision, resolved().layout.compile) == ("no", "auto")
    found = resolved(bf16=True, fsdp=True, fsdp_config={"activation_checkpointing": True}, torch_compile=True)
    layout = found.layout
    assert (layout.engine, layout.mixed_precision, layout.compile, layout.gradient_checkpointing) == (
        "fsdp",
        "bf16",
        "inductor",
        True,
    )
    config = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    found = resolved(deepspeed=config | {"train_batch_size": 12}, learning_rate=0.1, max_grad_norm=None)
    assert (found.layout.zero_stage, found.has_recipe_optimizer, found.has_recipe_schedule) == (2, True, False)
    assert (found.recipe.learning_rate, found.recipe.global_batch_size, found.recipe.max_grad_norm) == (0.1, 12, 0)


@pytest.mark.parametrize("name", " ".join(arguments.HARMLESS.values()).split())
def test_a_harmless_argument_is_announced(name):
    default = getattr(transformers.Seq2SeqTrainingArguments, name)
    notices = resolved(**{name: not default, "use_cpu": False}).notices
    assert [notice for notice in notices if name in notice and "is ignored" in notice]


@pytest.mark.parametrize(
    "given",
    [
        *({name: True} for name in arguments.REFUSED),
        {"optim": "schedule_free_adamw"},
        {"lr_scheduler_type": "greedy"},
        {"fsdp_config": {"cpu_offload": True}, "fsdp": True},
        {"accelerator_config": transformers.trainer_pt_utils.AcceleratorConfig(split_batches=True)},
        {"bf16": True, "deepspeed": {"bf16": {"enabled": False}}},
    ],
    ids=lambda given: next(iter(given)),
)
def test_an_argument_that_cannot_take_effect_is_refused_by_name(given):
    with pytest.raises(UsageError, match=next(iter(given))):
        resolved(**given)


@pytest.mark.parametrize("method", ["training_step", "get_eval_dataloader", "_save_checkpoint"])
def test_an_override_that_would_never_run_is_refused(method):
    mixin = type("Mixin", (), {method: lambda self: None})
    with pytest.raises(UsageError, match=f"overrides {method}, which truestep does not use"):
        type("Own", (mixin, truestep.hf.Seq2SeqTrainer), {"helper": lambda self: None})()


def overriding_all(folder):
    called = set()

    def noting(name):
        def method(self, *args, **kwargs):
            called.add(name)
            return getattr(super(type(self), self), name)(*args, **kwargs)

        return method

    names = "compute_loss create_optimizer create_scheduler evaluate evaluation_loop get_decay_parameter_names log "
    names += "prediction_step _get_num_items_in_batch _pad_tensors_to_max_len _prepare_inputs _save"

    def make(folder):
        return dataclasses.replace(scripts.t5(folder), overrides={name: noting(name) for name in names.split()})

    scripts.run("truestep", make, folder, folder / "out", num_train_epochs=1)
    return set(names.split()) - called


def test_an_allowed_override_is_called(tmp_path):
    assert run_ranks(1, overriding_all, tmp_path) == [set()]


def like_a_language_modelling_script(folder, layout, **more):
    def make(folder):
        script = causal(folder)
        script.more |= more
        script.more["preprocess_logits_for_metrics"] = lambda logits, labels: logits.argmax(-1)
        script.more["compute_metrics"] = lambda found: {"rows": len(found.predictions)}
        return script

    options = {"optim": "adamw_torch", "learning_rate": 0.01, "warmup_steps": 1, "save_strategy": "epoch"}
    trainer, _ = build(
        "truestep", make, folder, folder / "out", **options | {"per_device_train_batch_size": 4} | layout
    )
    trainer.train()
    trainer.save_model()
    return [line for line in trainer.state.log_history if "eval_loss" in line]


AUTO_CONFIG = scripts.ZERO_3 | {
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {"type": "WarmupLR", "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps"], "auto")},
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [{"deepspeed": AUTO_CONFIG, "bf16": True}, {"fsdp": True, "bf16": True, "torch_compile_backend": "aot_eager"}],
    ids=["zero3", "fsdp"],
)
def test_a_script_trains_in_bf16_on_shards(tmp_path, layout):
    run_ranks(1, scripts.make_models, tmp_path)
    evaluations = run_ranks(2, like_a_language_modelling_script, tmp_path, layout)[0]
    assert [line["eval_rows"] for line in evaluations] == [scripts.EVALUATED] * 2
    saved, rows = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), scripts.completions()
    expected = saved(**scripts.padding("ForSeq2Seq")(rows[scripts.EXAMPLES :])).loss.item()
    assert evaluations[-1]["eval_loss"] == pytest.approx(expected, rel=0.02)
    assert evaluations[-1]["eval_loss"] != evaluations[0]["eval_loss"]
    assert json.loads((tmp_path / "out/compile.json").read_text())["used"] == ("torch_compile_backend" in layout)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [{"optim": "adamw_8bit"}, {"fsdp": True}], ids=["8 bits", "fsdp"])
def test_a_script_trains_without_master_weights(tmp_path, layout):
    run_ranks(1, scripts.make_models, tmp_path)
    expected = run_ranks(1, like_a_language_modelling_script, tmp_path, {"per_device_train_batch_size": 8})[0]
    found = run_ranks(2, like_a_language_modelling_script, tmp_path, layout, master_weights=False)[0]
    assert expected[-1]["eval_loss"] != pytest.approx(expected[0]["eval_loss"], rel=0.002)
    assert [line["eval_loss"] for line in found] == pytest.approx([line["eval_loss"] for line in expected], rel=0.02)
    assert all((each == each.bfloat16()).all() for each in load_file(tmp_path / "out/model.safetensors").values())
