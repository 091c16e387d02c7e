"""From the command line, a YAML file and a launcher's variables to a job."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from truestep import Batch, Epoch
from truestep.cli import train
from truestep.cli.main import COMMANDS, main
from truestep.cli.reference import reference
from truestep.config import hugging_face
from truestep.config.layout import Layout
from truestep.config.recipe import Recipe
from truestep.config.resolve import resolve_for_script
from truestep.config.stated import Stated
from truestep.errors import UsageError

pytestmark = pytest.mark.quick


def settings(job):
    groups = [group for group in dataclasses.asdict(job).values() if isinstance(group, dict)]
    return {name: value for group in groups for name, value in group.items()}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"engine": "torch", "zero_stage": None, "num_processes": 1, "num_train_epochs": 3}),
        ("--max_steps 5", {"num_train_epochs": None, "global_batch_size": None}),
        ("--learning-rate=1e-3 --text-columns a 2", {"learning_rate": 1e-3, "text_columns": ("a", "2")}),
        ("--shuffle FALSE --tf32 --packing=False", {"shuffle": False, "tf32": True, "packing": False}),
        ("--zero_stage 0", {"engine": "deepspeed", "zero_stage": 0}),
        ("--engine deepspeed", {"zero_stage": 2}),
        ("--offload_param_device cpu", {"engine": "deepspeed", "zero_stage": 3}),
        ("--optim_args momentum=0.9,nesterov=True", {"optim_args": {"momentum": 0.9, "nesterov": True}}),
        ('--lr_scheduler_kwargs {"min_lr":1e-6}', {"lr_scheduler_kwargs": {"min_lr": 1e-6}}),
        ("--global_batch_size 10 --per_device_train_batch_size 4 --num_processes 2", {"global_batch_size": 10}),
        ("--bf16 --fp16 False", {"mixed_precision": "bf16"}),
        ("--fp16 --bf16 False", {"mixed_precision": "fp16"}),
        ("--bf16 false", {"mixed_precision": "no"}),
        ("--fp16 false", {"mixed_precision": "no"}),
        ("--fp16 false --mixed_precision auto", {"mixed_precision": "auto"}),
        ("--block_size 64 --evaluation_strategy steps --logging_steps 7", {"max_seq_length": 64}),
        ("--torch_compile", {"compile": "inductor"}),
        ("--torch_compile False", {"compile": "off"}),
        ("--torch_compile --torch_compile_backend eager", {"compile": "eager"}),
        ("--torch_compile_mode max-autotune", {"compile": "inductor", "compile_mode": "max-autotune"}),
        ("--torchdynamo nvfuser", {"compile": "nvfuser"}),
        ("--compile aot_eager_decomp_partition", {"compile": "aot_eager_decomp_partition"}),
        *(
            (f"--optim {name}", {"optim": "adamw_8bit"})
            for name in ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
        ),
        ("--master_weights false", {"master_weights": False, "mixed_precision": "bf16"}),
        ("--optim adamw_torch --max_steps -1 --warmup_steps 0.1", {"max_steps": None, "warmup_ratio": 0.1}),
        ("--fsdp full_shard --local_rank=0 --push_to_hub false", {"engine": "fsdp"}),
        ("--do_eval --validation_file dev.csv", {"do_train": False}),
        ("--do_eval --train_file train.csv", {"do_train": True}),
        ("--report_to wandb,tensorboard", {"report_to": ("wandb", "tensorboard")}),
    ],
)
def test_flags(resolve, flags, expected):
    resolved = settings(resolve(flags))
    assert {name: resolved[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lerning_rate 1", "Unknown flag --lerning_rate. Did you mean --learning_rate?"),
        ("--learning 1", "Unknown flag --learning."),
        ("--learning_rate fast", "--learning_rate cannot be 'fast'"),
        ("--learning_rate", "expected one argument"),
        ("--packing maybe", "'maybe'"),
        ("--zero_stage 4", "less than or equal to 3"),
        ("--compile inducter", "the choices are auto, off, inductor"),
        ("--bf16 --fp16", "bf16 from --bf16 contradicts fp16 from --fp16"),
        ("--block_size 8 --max_seq_length 9", "contradicts"),
        ("--hub_strategy checkpoint", "--hub_strategy is not supported"),
        ("--label_names x", "--label_names is not supported"),
        ("--eval_steps 1.5", "--eval_steps cannot be '1.5'"),
        ("--early_stopping_patience 2 --eval_strategy no", "needs evaluations"),
        ("--master_weights false --bf16 false", "needs --mixed_precision bf16"),
        ("--optim_args momentum", "key=value"),
        ("--engine fsdp --zero_stage 1", "DeepSpeed's"),
        ("--offload_param_device nvme", "needs --nvme_path"),
        ("--global_batch_size 9 --per_device_train_batch_size 2 --gradient_accumulation_steps 4", "multiply out"),
        ("", "--output_dir is missing"),
        ("--model_name_or_path m --output_dir out --train_file absent.csv --num_processes 2", "absent.csv does not"),
    ],
)
def test_a_mistake_exits_2_with_one_message(capsys, flags, words):
    assert main(["train", *flags.split()]) == 2
    captured = capsys.readouterr()
    assert words in captured.err and captured.err.count("Error: ") == 1
    assert captured.out == "" and not Path("out").exists()


def test_a_speed_only_flag_is_set_aside_with_a_notice(resolve):
    assert resolve("--pad_to_max_length --preprocessing_num_workers 4") == resolve("")
    resolve("--pad_to_max_length")
    assert "--pad_to_max_length is ignored" in resolve.notices


def test_every_name_of_trainers_is_known_or_refused_by_name():
    from transformers import TrainingArguments

    stated = Stated(train.build_parser().groups)
    known = {*stated.homes, *hugging_face.other_names(stated)}
    assert {field.name for field in dataclasses.fields(TrainingArguments) if field.init} - known == set()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_yaml_holds_the_same_keys_and_flags_override_it(resolve, encoding):
    text = "learning-rate: 1e-4\nseed: 1\ncompile: off\nsave_strategy: no\nbf16: yes\ntext_columns: résumé\n"
    Path("run.yaml").write_text(text, encoding=encoding, newline="\r\n")
    flags = "--learning_rate 1e-4 --seed 2 --compile off --save_strategy no --text_columns résumé"
    assert resolve("--config run.yaml --seed 2") == resolve(f"{flags} --bf16")
    assert resolve("--config run.yaml --seed 2 --bf16 false") == resolve(f"{flags} --mixed_precision no")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sead: 1", "sead in run.yaml is not a setting. Did you mean seed?"),
        ("seed: 1\nseed: 2", "line 2 is not valid YAML: seed is given twice"),
        ("seed: [1", "not valid YAML"),
        ("seed: true", "seed in run.yaml cannot be True"),
        ("- seed", "holds no settings"),
    ],
)
def test_a_broken_yaml_file_is_refused(resolve, text, words):
    Path("run.yaml").write_text(text)
    with pytest.raises(UsageError, match=re.escape(words)):
        resolve("--config run.yaml")


def test_the_launchers_exports_fill_what_flags_leave(resolve, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "3")
    monkeypatch.setenv("ACCELERATE_GRADIENT_CLIPPING", "0.5")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "AOT_EAGER")
    job = resolve("--zero_stage 1", world_size=4)
    assert (job.layout.zero_stage, job.layout.compile, job.layout.num_processes) == (1, "aot_eager", 4)
    assert "wins over 3 from ACCELERATE_DEEPSPEED_ZERO_STAGE" in resolve.notices

    recipe, layout, notices = resolve_for_script(Recipe(seed=1), Layout(compile="off"), 2)
    assert recipe == Recipe(seed=1, max_grad_norm=0.5)
    assert layout == Layout(compile="off", engine="deepspeed", zero_stage=3, num_processes=2)
    assert len(notices) == 1


def test_what_accelerate_exports_unasked_gives_way_to_a_deepspeed_config(resolve, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    assert resolve().layout.mixed_precision == "no"
    assert resolve(deepspeed={"bf16": {"enabled": True}}).layout.mixed_precision == "bf16"
    assert "wins over no from ACCELERATE_MIXED_PRECISION" in resolve.notices


def test_a_precision_that_is_switched_off_means_fp32(resolve, monkeypatch):
    def precision(flags="", **enabled):
        config = {kind: {"enabled": value} for kind, value in enabled.items()} or None
        return resolve(flags, config).layout.mixed_precision

    assert precision(fp16=False) == precision("--bf16 false", bf16="auto") == "no"
    assert precision(fp16=False, bf16="auto") == "auto"
    assert precision("--bf16", fp16=False) == "bf16"
    assert precision("--bf16 false", fp16=True) == "fp16"
    assert precision("--bf16 false", bf16=True) == "bf16"
    assert "wins over false from --bf16" in resolve.notices
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert precision("--bf16 false") == "no"
    assert precision("--fp16 false") == "bf16"


def test_a_process_count_that_is_not_the_launchers_is_refused(resolve):
    with pytest.raises(UsageError, match="contradicts the 2 that were started"):
        resolve("--num_processes 3", world_size=2)


def test_dry_run_shows_each_setting_and_its_origin(capsys):
    Path("ds.json").write_text('{"gradient_clipping": 0.3}')
    flags = ["train", "--deepspeed", "ds.json", "--seed", "7", "--dry_run"]
    assert main(flags) == 0
    assert re.search(r"max_grad_norm +0.3 +gradient_clipping in ds.json", capsys.readouterr().out)
    assert main([*flags, "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["recipe"]["seed"], shown["origins"]["seed"], shown["origins"]["optim"]) == (
        7,
        "--seed",
        "the default",
    )


def test_help_imports_no_torch():
    code = f"""
import contextlib, sys
from truestep.cli.main import main
main(["--help"])
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert "torch" not in sys.modules, command
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--global_batch_size" in result.stdout


def test_missing_evaluation_data_is_found_before_torch_is_imported(tmp_path):
    (tmp_path / "rows.txt").write_text("a b c\n")
    code = "import sys; from truestep.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    words = ["train", "--model_name_or_path=any", "--train_file=rows.txt", "--output_dir=run", "--eval_steps=9"]
    result = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout == "2 False\n" and "no evaluation data" in result.stderr


def test_the_manuals_page_of_flags_is_in_step():
    page = Path(__file__).parents[2] / "docs" / "flags.md"
    assert page.read_text() == reference(), "run: python -m truestep.cli.reference > docs/flags.md"


@pytest.mark.parametrize(
    ("flags", "evaluation", "save"),
    [
        ("", None, Batch(500)),
        ("--eval_steps 3 --save_strategy no", Batch(3), None),
        ("--evaluation_strategy steps --logging_steps 7", Batch(7), Batch(500)),
        ("--eval_strategy epoch --eval_steps 3", Epoch(1), Batch(500)),
        ("--load_best_model_at_end --save_steps 4", Batch(4), Batch(4)),
    ],
)
def test_periods(resolve, flags, evaluation, save):
    run = resolve(flags).run
    assert (run.validation_period, run.checkpoint_period) == (evaluation, save)
    assert ("--eval_steps is unused" in resolve.notices) == ("epoch" in flags)
