"""What real Trainer scripts do besides training: their ways to save, sample, search and go back to transformers."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import DataLoader, DistributedSampler

import truestep.hf
from tests.hf.scripts import EXAMPLES, LAYOUTS, assert_same, build, causal, lora, make_models, outcome, run
from tests.support.ranks import run_ranks
from tests.trl_scripts.scripts import HALVES, STOCK_ZERO_3
from truestep.cli.main import main
from truestep.errors import UsageError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_ranks(1, make_models, folder := tmp_path_factory.mktemp("models"))
    return folder


def saved_three_ways(folder, output):
    """Without use_cpu, transformers does not see CPU ranks."""
    options = HALVES | {"deepspeed": STOCK_ZERO_3, "use_cpu": False, "eval_strategy": "no"}
    (trainer := build("truestep", causal, folder, output / "run", **options)[0]).train()
    assert trainer.is_deepspeed_enabled and transformers.integrations.is_deepspeed_zero3_enabled()
    trainer.save_model(output / "branch")
    state = trainer.model_wrapped._zero3_consolidated_16bit_state_dict()
    if trainer.args.should_save:
        trainer._save(output / "consolidated", state_dict=state)
    state = trainer.accelerator.get_state_dict(trainer.deepspeed)
    if trainer.args.should_save:
        trainer.accelerator.unwrap_model(trainer.deepspeed).save_pretrained(output / "accelerator", state_dict=state)
    (trainer := build("truestep", lora, folder, output / "run-2", **options)[0]).train()
    state = trainer.model_wrapped._zero3_consolidated_16bit_state_dict()
    if trainer.args.should_save:
        trainer.model.save_pretrained(output / "adapter", state_dict=state)


@pytest.mark.gpu
def test_scripts_save_through_deepspeeds_engine_under_a_stock_config(tmp_path, folder):
    run_ranks(2, saved_three_ways, folder, tmp_path)
    whole, adapter = (
        run_ranks(1, run, "transformers", n, folder, tmp_path / n)[0]["weights"] for n in ("causal", "lora")
    )
    for name in ("branch", "consolidated", "accelerator"):
        found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict()
        assert_same({key: found[key] for key in whole}, whole, name)
    assert_same(
        peft.get_peft_model_state_dict(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")), adapter
    )


ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "weight_decay": 0.1, "warmup_steps": 3}


def continued_by_transformers(name, folder, output, checkpoint):
    trainer, script = build("transformers", name, folder, output, **ADAM)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    return outcome(trainer, script)


def with_added_adapter(folder):
    script = causal(folder)
    torch.manual_seed(0)
    script.model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    return script


@pytest.mark.parametrize(("script", "layout"), [(causal, "zero3"), (lora, "ddp")])
def test_transformers_continues_an_exported_checkpoint_and_no_other(tmp_path, folder, script, layout):
    expected = run_ranks(1, run, "transformers", script, folder, tmp_path / "theirs", **ADAM)[0]
    options = ADAM | HALVES | LAYOUTS[layout] | {"save_strategy": "steps", "save_steps": 2}
    assert_same(run_ranks(2, run, "truestep", script, folder, tmp_path / "ours", **options)[0], expected)
    with pytest.raises(RuntimeError, match="truestep export CHECKPOINT --format trainer"):
        run_ranks(1, continued_by_transformers, script, folder, tmp_path / "not", tmp_path / "ours/checkpoint-2")
    words = f"export {tmp_path}/ours/checkpoint-2 --format trainer --output_dir {tmp_path}/checkpoint-2"
    assert run_ranks(1, main, words.split()) == [0]
    found = run_ranks(1, continued_by_transformers, script, folder, tmp_path / "back", tmp_path / "checkpoint-2")[0]
    assert_same(found["weights"], expected["weights"])


def resumed(script, folder, output, **arguments):
    trainer, made = build("truestep", script, folder, output, **arguments)
    trainer.train(resume_from_checkpoint=str(output / "checkpoint-2"))
    return outcome(trainer, made)


def test_an_adapter_from_add_adapter_trains_and_resumes(tmp_path, folder):
    expected = run_ranks(1, run, "transformers", with_added_adapter, folder, tmp_path / "theirs")[0]
    saving = {"save_strategy": "steps", "save_steps": 2}
    assert_same(run_ranks(1, run, "truestep", with_added_adapter, folder, tmp_path, **saving)[0], expected)
    assert_same(load_file(tmp_path / "checkpoint-6/adapter_model.safetensors"), expected["weights"])
    found = run_ranks(2, resumed, with_added_adapter, folder, tmp_path, **HALVES, **LAYOUTS["zero3"])[0]
    assert_same(found["weights"], expected["weights"])


def backwards(self, dataset=None):
    return [*range(EXAMPLES - 1, 2, -1), 5]


def distributed(self):
    ranks = {"num_replicas": self.args.world_size, "rank": self.args.process_index}
    sampler = DistributedSampler(self.train_dataset, shuffle=False, **ranks)
    return DataLoader(self.train_dataset, self.args.train_batch_size, sampler=sampler, collate_fn=self.data_collator)


def sampling(folder):
    return causal(folder, overrides={"_get_train_sampler": backwards})


def loading(folder):
    return causal(folder, overrides={"get_train_dataloader": distributed})


@pytest.mark.parametrize("script", [sampling, loading])
def test_a_scripts_own_sampler_gives_the_order(tmp_path, folder, script):
    expected = run_ranks(1, run, "transformers", script, folder, tmp_path / "theirs")[0]
    assert_same(run_ranks(2, run, "truestep", script, folder, tmp_path / "ours", **HALVES)[0], expected)


def searched(library, folder, output):
    import optuna

    made, script = build("transformers", causal, folder, output)
    data = (script.collator, made.train_dataset, made.eval_dataset)
    kind = truestep.hf.Trainer if library == "truestep" else transformers.Trainer
    made.args.per_device_eval_batch_size, made.args.save_strategy = 7, "epoch"
    trainer = kind(None, made.args, *data, model_init=lambda: causal(folder).model)
    if library == "truestep":
        with pytest.raises(UsageError, match="optuna"):
            trainer.hyperparameter_search(backend="wandb")
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.5)},
        n_trials=2,
        sampler=optuna.samplers.RandomSampler(0),
    )
    return best.run_id, best.objective, best.hyperparameters


def test_a_hyperparameter_search_finds_what_transformers_does(tmp_path, folder):
    theirs, ours = (run_ranks(1, searched, name, folder, tmp_path / name)[0] for name in ("transformers", "truestep"))
    assert ours == (theirs[0], pytest.approx(theirs[1], abs=1e-5), theirs[2])
    assert all((tmp_path / f"truestep/run-{number}/checkpoint-6").is_dir() for number in (0, 1))


def in_bf16(folder):
    script = causal(folder)
    script.model.to(torch.bfloat16)
    return script


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_model_in_bf16_is_saved_in_bf16(tmp_path, folder, layout):
    options = HALVES | LAYOUTS[layout] | {"save_strategy": "epoch", "bf16": True}
    found = run_ranks(2, run, "truestep", in_bf16, folder, tmp_path, **options)[0]["weights"]
    assert {each.dtype for each in found.values()} == {torch.bfloat16}
    torch.testing.assert_close(load_file(tmp_path / "checkpoint-6/model.safetensors"), found, rtol=0, atol=0)
    assert transformers.AutoConfig.from_pretrained(tmp_path).dtype == torch.bfloat16


def test_neftunes_noise_is_the_same_on_every_layout(tmp_path, folder):
    alone, plain = (
        run_ranks(1, run, "truestep", causal, folder, tmp_path / str(alpha), neftune_noise_alpha=alpha)[0]
        for alpha in (5, None)
    )
    assert_same(run_ranks(2, run, "truestep", causal, folder, tmp_path, neftune_noise_alpha=5, **HALVES)[0], alone)
    assert abs(alone["history"][0]["loss"] - plain["history"][0]["loss"]) > 1e-3


@pytest.mark.quick
def test_neftunes_noise_is_uniform_within_each_examples_own_bound(tiny_model):
    from truestep.models.forward.neftune import noisy_embeddings

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama"))
    ids, lengths = torch.full((2, 200), 5), torch.tensor([[200], [50]])
    given = {"input_ids": ids, "attention_mask": torch.arange(200) < lengths, "output_hidden_states": True}
    with noisy_embeddings(model, 5):
        noisy, plain = (model.train(trains)(**given).hidden_states[0] for trains in (True, False))
    shares = ((noisy - plain) * (24 * lengths[..., None]).sqrt() / 5).flatten(1)
    assert shares.abs().amax(1).tolist() == pytest.approx([1, 1], abs=0.01)
    assert shares.std(1).tolist() == pytest.approx([3**-0.5] * 2, abs=0.02) and shares.mean().abs() < 0.03
