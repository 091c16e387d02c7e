"""The YAML files of TRL's command line and of the alignment handbook."""

import pytest
import yaml

from tests.support.models import write_rows
from truestep.data.readers.files import open_table
from truestep.errors import UsageError
from truestep.tasks.registry import Candidates

pytestmark = pytest.mark.quick


@pytest.fixture
def read(resolve, tmp_path):
    def read(flags="", world_size=None, **settings):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
        return resolve(f"config.yaml {flags}", world_size=world_size)

    return read


def test_trls_names_and_lora_defaults(read):
    job = read("--lora_r 4", use_peft=True, max_length=77, dataset_name="a/b", dataset_config="c", packing=False)
    assert (job.model.lora_r, job.model.lora_alpha, job.model.lora_dropout) == (4, 32, 0.05)
    assert (job.data.max_seq_length, job.data.dataset_config_name, job.layout.packing) == (77, "c", True)
    assert read(use_peft=False, lora_r=16, lora_dropout=0.1).model.lora_r == 0
    assert read(use_peft=True, lora_task_type="SEQ_CLS").task_flags["task"] == "reward"
    losses = read(max_length=9, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.5]).task_flags
    assert (losses["loss_type"], losses["loss_weights"]) == (("sigmoid", "sft"), (1, 0.5))


def test_a_handbook_recipe_does_not_wipe_its_run(read, resolve):
    job = read(
        dataset_mixer={"a/one": 1.0, "a/two": 0.5},
        dataset_splits=["train_prefs", "test_prefs"],
        overwrite_output_dir=True,
        attn_implementation="flash_attention_2",
        hub_strategy="every_save",
        max_prompt_length=512,
        torch_dtype="bfloat16",
    )
    assert [part["path"] for part in job.data.datasets] == ["a/one", "a/two"] and job.data.mix_weights == (1, 0.5)
    assert (job.data.dataset_train_split, job.data.dataset_test_split) == ("train_prefs", "test_prefs")
    assert not job.run.overwrite_output_dir and job.layout.attn_implementation is None
    assert "overwrite_output_dir in config.yaml is ignored" in resolve.notices
    assert read(overwrite_output_dir=True).run.overwrite_output_dir  # in a file that is not TRL's


def test_the_handbooks_mixture(read):
    parts = [{"id": "a/one", "config": "x", "split": "s", "columns": ["messages"], "weight": 0.25}, {"id": "a/two"}]
    data = read(dataset_mixture={"datasets": parts, "test_split_size": 0.1, "seed": 0}).data
    assert data.datasets == ({"path": "a/one", "name": "x", "split": "s", "columns": ["messages"]}, {"path": "a/two"})
    assert (data.mix_weights, data.validation_split_percentage) == ((0.25, 1), 10)


def test_grpos_batch_counts_completions_there(read):
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 3, "num_generations": 4}
    job = read(world_size=2, reward_funcs=["accuracy_reward"], use_vllm=True, vllm_mode="colocate", **sizes)
    assert (job.recipe.global_batch_size, job.task_flags["reward_funcs"]) == (12, ("trl.rewards.accuracy_reward",))
    zero = {"train_batch_size": 16, "zero_optimization": {"stage": 2}}
    assert read(reward_funcs=["accuracy_reward"], deepspeed=zero, num_generations=4).recipe.global_batch_size == 4


def test_pairs_suit_two_of_trls_commands_and_need_a_task(read, tmp_path):
    row = {"chosen": "a", "rejected": "b"}

    def chosen(**settings):
        job = read(
            max_length=9, train_file=str(write_rows(tmp_path / "rows.jsonl", [{"prompt": "p"} | row])), **settings
        )
        candidates = Candidates(job.data, job.task_flags, is_trls=job.is_trls)
        return candidates.choose(open_table(job.data.train_file[0], candidates.reading))[0].name

    with pytest.raises(UsageError, match="Give --task dpo or reward"):
        chosen()
    assert chosen(beta=0.2) == "dpo"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"assistant_only_loss": False}, "assistant_only_loss in config.yaml cannot be False"),
        ({"max_length": 8, "lora_r": 4}, "lora_r in config.yaml has no effect in TRL without use_peft"),
        ({"load_in_8bit": True}, "load_in_8bit in config.yaml cannot be True"),
        ({"max_length": 8, "max_seq_length": 9}, "max_length in config.yaml contradicts max_seq_length"),
        ({"max_length": 8, "sync_ref_model": True}, "sync_ref_model in config.yaml is not a setting"),
        ({"dataset_mixer": ["a/one"]}, "dataset_mixer in config.yaml is not a mixture"),
        ({"datasets": [{"path": "a/one", "weight": 2}]}, "datasets in config.yaml cannot be"),
        ({"datasets": [{"path": "a/one"}], "dataset_name": "a/two"}, "takes the place of"),
    ],
)
def test_what_has_no_counterpart_is_refused_by_name(read, settings, message):
    with pytest.raises(UsageError, match=message):
        read(**settings)
