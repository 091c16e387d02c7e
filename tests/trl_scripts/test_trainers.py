"""Every setting takes effect or is refused, and TRL's own scripts run with one import changed."""

import copy
import dataclasses
import inspect
import re
import runpy
import sys
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
import trl
from trl.rewards import think_format_reward

import truestep.trl
from tests.support.jobs import read_json
from tests.support.models import write_rows
from tests.support.ranks import run_ranks
from tests.trl_scripts.scripts import ACCUMULATING, Script, build, loaded, outcome, pair, row_for, rows_of, save_models
from truestep.errors import UsageError
from truestep.trl import arguments

TRAINERS = ("SFT", "DPO", "Reward", "KTO", "GRPO")
REFUSED = {
    "SFT": "",
    "Reward": "",
    "KTO": "ref_model_mixup_alpha ref_model_sync_steps sync_ref_model",
    "DPO": "f_alpha_divergence_coef f_divergence_type ld_alpha ref_model_mixup_alpha ref_model_sync_steps "
    "sync_ref_model use_weighting",
    "GRPO": "cast_lm_head_to_fp32 delta entropy_coef entropy_coef_delta entropy_coef_max entropy_coef_min "
    "entropy_target generation_kwargs log_completions_hub_repo min_p multi_objective_aggregation "
    "off_policy_mask_threshold ref_model_mixup_alpha ref_model_sync_steps repetition_penalty sapo_temperature_neg "
    "sapo_temperature_pos sync_ref_model top_entropy_quantile use_adaptive_entropy use_bias_correction_kl vespo_k_neg "
    "vespo_k_pos vespo_lambda_neg vespo_lambda_pos vllm_importance_sampling_clip_min vllm_structured_outputs_regex",
}
# Where a field that is no task's setting is read: by these methods of TRL's, which are inherited, or by truestep.
INHERITED = ("__init__", "_prepare_dataset", "log")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"))


@pytest.mark.quick
@pytest.mark.parametrize("name", TRAINERS)
def test_every_field_is_honoured_ignored_with_a_notice_or_refused_by_name(name):
    usual, ours = getattr(trl, f"{name}Config")("unused", use_cpu=True), getattr(truestep.trl, f"{name}Trainer")
    readers = [inspect.getsource(each) for method in INHERITED if (each := getattr(ours.__mro__[3], method, None))]
    readers += [inspect.getsource(ours), inspect.getsource(type(usual).__post_init__)]
    refused = []
    for field in dataclasses.fields(usual):
        if field.name not in transformers.TrainingArguments.__dataclass_fields__:
            changed, notices = copy.copy(usual), []
            setattr(changed, field.name, "another value")
            try:
                arguments.screen(changed, notices.append)
            except UsageError as error:
                assert field.name in str(error)
                refused.append(field.name)
            else:
                is_read = re.search(rf"\.{field.name}\b", "".join(readers))
                is_setting = field.name in vars(ours.task_class.settings_class())
                assert is_read or is_setting or any(field.name in notice for notice in notices), field.name
    assert sorted(refused) == REFUSED[name].split()


def refusals(folder, output):
    def refusal(script, more=None, **config):
        with pytest.raises(UsageError) as caught:
            build("truestep", script, folder, output, more, **config)
        return str(caught.value)

    grpo = Script("GRPO", row_for("GRPO"), {"eval_strategy": "no"}, lambda _: {"reward_funcs": think_format_reward})
    return [
        refusal("dpo", loss_type=["aot"]),
        refusal("dpo", label_smoothing=0.1),
        refusal("dpo", {"data_collator": list}),
        refusal("dpo", {"model": str(folder / "mixtral")}),
        refusal(Script("DPO", pair, overrides={"_compute_loss": lambda *_: 0})),
        refusal(Script("DPO", pair, overrides={"compute_loss": lambda *_: 0})),
        refusal(grpo, steps_per_generation=4),
        refusal(grpo, loss_type="cispo"),
    ]


def test_what_cannot_work_is_refused_before_training(tmp_path, folder):
    causes = ["loss_type", "label_smoothing needs", "data_collator", "router_aux_loss_coef=0", "_compute_loss"]
    causes += ["compute_loss of your own", "steps_per_generation", "loss_type"]
    for cause, message in zip(causes, run_ranks(1, refusals, folder, tmp_path)[0], strict=True):
        assert cause in message and "--" not in message


def with_a_later_collator(library, folder, output):
    trainer = build(library, "sft", folder, output, eval_strategy="no")
    collate = trainer.data_collator

    def without_the_first_labels(rows):
        (batch := collate(rows))["labels"][:, :3] = -100
        return batch

    trainer.data_collator = without_the_first_labels
    trainer.train()
    return outcome(trainer)["weights"]


def test_a_collator_that_is_set_on_the_finished_trainer_is_used(tmp_path, folder):
    theirs, ours = (run_ranks(1, with_a_later_collator, x, folder, tmp_path / x)[0] for x in ("trl", "truestep"))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def own_script(name, folder, output, words):
    """Runs the script that TRL installs, with the one line changed."""
    source = Path(trl.__file__).with_name("scripts").joinpath(f"{name.lower()}.py").read_text()
    line = re.search(rf"    from trl import (.*\b{name}Trainer\b.*)\n", source)
    (script := output / "script.py").write_text(
        source.replace(line[0], f"{line[0]}    from truestep.trl import {name}Trainer\n")
    )
    (output / "data").mkdir()
    for split in ("train", "test"):
        write_rows(output / "data" / f"{split}.jsonl", rows_of(row_for(name), 8, 0))
    words = f"--model_name_or_path {folder}/llama --dataset_name {output}/data --output_dir {output}/run {words}"
    sys.argv = [str(script), *words.split(), "--use_cpu", "--max_steps", "2", "--eval_strategy", "epoch"]
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("SFT", "--use_peft --packing"),
        ("DPO", ""),
        ("Reward", "--use_peft --lora_task_type SEQ_CLS"),
        ("KTO", "--use_peft --load_in_4bit"),
        ("GRPO", "--reward_funcs think_format_reward --max_completion_length 5 --use_vllm"),
    ],
)
def test_trls_own_scripts_run_with_their_defaults(tmp_path, folder, monkeypatch, name, words):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    run_ranks(1, own_script, name, folder, tmp_path, words)
    record = read_json(tmp_path / "run/run.json")
    assert (record["status"], record["identity"]["task"]) == ("finished", name.lower())
    assert record["layout"]["mixed_precision"] == "bf16" and record["layout"]["gradient_checkpointing"]
    kind = "SequenceClassification" if name == "Reward" else "CausalLM"
    auto = getattr(peft, f"AutoPeftModelFor{kind}") if "peft" in words else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(tmp_path / "run", **{"num_labels": 1} if name == "Reward" else {})
    assert all(each.isfinite().all() for each in model.parameters())


def evaluations_around_training(library, folder, output):
    seen = []

    class Writes(transformers.TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            seen.append(model.generate(torch.tensor([[5, 6, 7]], device=model.device), max_new_tokens=4).tolist())

    trainer = build(library, "dpo", folder, output, {"callbacks": [Writes()]}, eval_strategy="no")
    losses = [trainer.evaluate()["eval_loss"]]
    trainer.train()
    others = trainer.evaluate({"old": rows_of(pair, 5, 1), "new": rows_of(pair, 5, 2)})
    return [*losses, others["eval_old_loss"], others["eval_new_loss"]], seen


def test_evaluate_has_the_first_model_as_its_reference_and_a_callback_can_generate(tmp_path, folder):
    theirs, ours = (
        run_ranks(1, evaluations_around_training, name, folder, tmp_path)[0] for name in ("trl", "truestep")
    )
    assert ours[0] == pytest.approx(theirs[0], abs=1e-5) and ours[1] == theirs[1]


def with_a_reference_of_its_own(name, folder, output):
    reference, dtypes = loaded(folder), set()
    hook = reference.model.layers[0].mlp.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    trainer = build("truestep", name, folder, output, {"ref_model": reference}, bf16=True, max_steps=1)
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    hook.remove()
    ids = torch.tensor([[5, 6, 7]], device=reference.device)
    return dtypes, torch.equal(reference(ids).logits, loaded(folder).to(ids.device)(ids).logits)


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_a_scripts_reference_has_the_policys_precision_and_is_left_as_it_was(tmp_path, folder, name):
    assert run_ranks(1, with_a_reference_of_its_own, name, folder, tmp_path)[0] == ({torch.bfloat16}, True)


def first_loss_of_a_changed_model(library, folder, output):
    (model := loaded(folder)).lm_head.weight.data *= 1.5
    return build(library, "dpo", folder, output, {"model": model}, max_steps=1).train().training_loss


def test_the_reference_of_a_model_that_was_changed_in_memory_is_the_one_in_its_files(tmp_path, folder):
    theirs, ours = (run_ranks(1, first_loss_of_a_changed_model, x, folder, tmp_path)[0] for x in ("trl", "truestep"))
    assert ours == pytest.approx(theirs, abs=1e-5)


def on_long_rows(library, name, folder, output, more=None, **arguments):
    (trainer := build(library, name, folder, output, more, **arguments)).train()
    return outcome(trainer)


@pytest.mark.parametrize("name", ["sft", "kto"])
def test_a_script_splits_its_rows_and_has_trls_weights_and_logs(tmp_path, folder, name):
    expected = run_ranks(1, on_long_rows, "trl", name, folder, tmp_path / "trl", max_steps=2)[0]
    own = {"mlp_tile_tokens": 50} | ({"sequence_parallel_size": 2, "shard_size": 2} if name == "kto" else {})
    layout = ACCUMULATING | {"activation_offloading": True, "max_steps": 2}
    layout |= {"parallelism_config": accelerate.ParallelismConfig(cp_size=2)} if name == "sft" else {}
    found = run_ranks(2, on_long_rows, "truestep", name, folder, tmp_path / "run", own, **layout)[0]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    record = read_json(tmp_path / "run/run.json")["layout"]
    assert record["sequence_parallel_size"] == 2 and record["activation_offloading"]


def test_a_loss_of_the_scripts_own_cannot_be_split(tmp_path, folder):
    with pytest.raises(UsageError, match="sequence_parallel_size needs a built-in task's loss"):
        run_ranks(2, on_long_rows, "truestep", "sft, dft", folder, tmp_path, {"sequence_parallel_size": 2})
