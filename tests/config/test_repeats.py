"""A flag that is given twice loses no value in silence."""

import json
from pathlib import Path

import pytest

from truestep.cli import generate, launch
from truestep.cli.main import main


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(
    ("flags", "name", "value", "notice"),
    [
        ("--learning_rate 1 --learning-rate=2", "learning_rate", 2, "the last is used: 2, not 1."),
        ("--learning_rate fast --learning_rate 2", "learning_rate", 2, "the last is used: 2, not fast."),
        ("--shuffle --shuffle false", "shuffle", False, "the last is used: false, not true."),
        ("--block_size 8 --block-size 9", "max_seq_length", 9, "--block_size is given 2 times"),
        ("--text_columns a --text-columns b", "text_columns", ("a", "b"), "all of these are used: a b."),
        ("--lora_target_modules q k --lora_target_modules k v", "lora_target_modules", ("q", "k", "v"), "q k v."),
        ("--report_to wandb --report_to mlflow", "report_to", ("wandb", "mlflow"), "wandb mlflow."),
        ("--report_to wandb --report_to none", "report_to", ("none",), "the last is used: none, not wandb."),
    ],
)
def test_a_list_gathers_and_an_override_is_announced(resolve, flags, name, value, notice):
    resolve(flags)
    assert resolve.stated[name] == value
    assert notice in resolve.notices


@pytest.mark.parametrize(
    ("once", "again"),
    [
        ("--learning_rate 1e-3", "--learning-rate=0.001"),
        ("--bf16", "--bf16 True"),
        ("--train_file a.csv", "--train_file ./a.csv --train_file a.csv"),
        ("--text_columns a", "--text_columns a"),
        ("--max_seq_length 8", "--block_size 8"),
    ],
)
def test_the_same_value_twice_is_fine(resolve, once, again):
    assert resolve(once) == resolve(f"{once} {again}")
    assert "given" not in resolve.notices


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        *((command, "dataset_name") for command in ("train", "data", "verify", "bench")),
        *(("train", flag) for flag in ("dataset_config_name", "sample_prompts")),
        ("predict", "input_file"),
        ("predict", "sheet_name"),
        ("generate", "prompt"),
    ],
)
def test_data_is_not_overridden(capsys, command, flag):
    assert main([command, f"--{flag}", "A", f"--{flag.replace('_', '-')}=B"]) == 2
    assert f"--{flag} is given 2 times, and takes one value: A would be lost to B" in capsys.readouterr().err


def test_two_spellings_of_a_key_in_yaml_and_two_config_files(resolve):
    Path("a.yaml").write_text("train_file: a\ntrain-file: b\n")
    Path("b.yaml").write_text("learning_rate: 1\nlearning-rate: 2\nlr_scheduler_type: COSINE\n")
    assert resolve("--config a.yaml").data.train_file == ("a", "b")
    data = resolve("--train_file a --mix_weights 1 --train_file b --mix_weights 1").data
    assert (data.train_file, data.mix_weights) == (("a", "b"), (1, 1))
    recipe = resolve("--config a.yaml --config b.yaml").recipe
    assert (recipe.learning_rate, recipe.lr_scheduler_type) == (2, "cosine")
    assert "b.yaml, not a.yaml" in resolve.notices and "learning_rate in b.yaml is given 2 times" in resolve.notices


def test_a_job_reports_it_among_its_notices(capsys):
    assert main(["train", "--dry_run", "--json", "--seed", "1", "--seed", "2"]) == 0
    assert "--seed is given 2 times, so the last is used: 2, not 1." in json.loads(capsys.readouterr().out)["notices"]


def test_a_command_without_notices_prints_it(capsys):
    stated, _ = generate.build_parser().parse(["--stop", "a b", "--stop", "c", "--seed", "1", "--seed", "2"])
    assert (stated["stop"], stated["seed"]) == (("a b", "c"), 2)
    assert "--seed is given 2 times" in capsys.readouterr().err


def test_launch_settles_its_own_flags_and_leaves_the_scripts(monkeypatch, capsys):
    started = []
    monkeypatch.setattr(
        launch, "run_ranks", lambda command, ranks, **options: started.extend([command, options["tee"]])
    )
    own = ["--train_file", "A", "--train-file", "B", "--tee", "3"]
    launch.run(["-t", "1", "--tee", "2", "--cpu", "-m", "script", *own])
    assert (started[0][-7:], started[1]) == (["script", *own], "2")
    assert "--tee is given 2 times, so the last is used: 2, not 1." in capsys.readouterr().err
