"""DeepSpeed's JSON configs as settings."""

import inspect
import json
import re
from pathlib import Path

import pytest

from truestep.config.deepspeed import keys
from truestep.config.layout import Layout
from truestep.config.resolve import resolve_for_script
from truestep.errors import UsageError

pytestmark = pytest.mark.quick

ALL_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    "zero_optimization": {
        "stage": 3, "reduce_bucket_size": "auto", "max_live_parameters": 1e9, "sub_group_size": "auto"
    },
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping", "train_batch_size"], "auto"),
    "train_micro_batch_size_per_gpu": "auto",
}  # fmt: skip


def test_every_auto_takes_the_flag(resolve):
    flags = "--learning_rate 0.1 --adam_beta2 0.5 --warmup_ratio 0.2 --bf16 --per_device_train_batch_size 3"
    job, plain = resolve(flags, ALL_AUTO), resolve(f"{flags} --lr_scheduler_type WarmupDecayLR")
    assert job.recipe == plain.recipe
    assert (job.layout.zero_stage, job.layout.mixed_precision, job.layout.per_device_train_batch_size) == (3, "bf16", 3)
    assert job.layout.deepspeed == {
        "fp16": {"loss_scale": 0},
        "zero_optimization": {"reduce_bucket_size": "auto", "stage3_max_live_parameters": 10**9},
    }


def test_a_resolved_job_resolves_to_itself(resolve):
    job = resolve("--weight_decay 0.1", ALL_AUTO, world_size=2)
    assert resolve_for_script(job.recipe, job.layout, 2) == (job.recipe, job.layout, [])


@pytest.mark.parametrize("config", [{"wall_clock_breakdown": False}, {"gradient_clipping": "auto"}])
def test_the_clipping_flag_applies_where_the_key_is_absent_or_auto(resolve, config):
    assert resolve("--max_grad_norm 0.3", config).recipe.max_grad_norm == 0.3


def test_literals_apply_where_no_flag_is_given(resolve):
    config = {
        "train_batch_size": 24,
        "train_micro_batch_size_per_gpu": 3,
        "gradient_clipping": 0,
        "fp16": {"enabled": True},
        "optimizer": {"type": "Adam", "params": {"betas": [0.5, 0.9], "bias_correction": False, "weight_decay": 0.1}},
    }
    job = resolve("--num_processes 2", config)
    recipe = job.recipe
    assert (recipe.global_batch_size, recipe.max_grad_norm, recipe.learning_rate) == (24, 0, 1e-3)
    assert (recipe.optim, recipe.adam_beta1, recipe.weight_decay) == ("adamw", 0.5, 0.1)
    assert recipe.optim_args == {"bias_correction": False, "decay_biases_and_norms": True}
    assert (job.layout.engine, job.layout.zero_stage, job.layout.mixed_precision) == ("deepspeed", 0, "fp16")


def test_all_conflicts_are_shown_at_once_with_both_values(resolve):
    config = {
        "gradient_clipping": 0.5,
        "zero_optimization": {"stage": 2},
        "bf16": {"enabled": False},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
    }
    with pytest.raises(UsageError, match="4 problems") as caught:
        resolve("--max_grad_norm 1 --zero_stage 3 --bf16 --learning_rate 0.2", config)
    for both in (
        "1.0 from --max_grad_norm contradicts 0.5 from gradient_clipping in ds.json",
        "3 from --zero_stage contradicts 2 from zero_optimization.stage",
        "bf16 from --bf16 contradicts false from bf16.enabled",
        "0.2 from --learning_rate contradicts 0.1 from optimizer.params.lr",
    ):
        assert both in str(caught.value)


def test_a_literal_must_agree_with_the_launchers_flag_too(resolve, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "3")
    with pytest.raises(UsageError, match="ACCELERATE_DEEPSPEED_ZERO_STAGE contradicts 2"):
        resolve("", {"zero_optimization": {"stage": 2}})


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"gradient_cliping": 1}, "gradient_cliping in ds.json is not a key"),
        ({"gradient_cliping": 1}, "Did you mean gradient_clipping?"),
        ({"max_grad_norm": 1}, "Did you mean gradient_clipping?"),
        ({"stage": 2}, "Did you mean zero_optimization.stage?"),
        ({"overlap_comm": True}, "Did you mean zero_optimization.overlap_comm?"),
        ({"offload_optimizer": {"device": "cpu"}}, "Did you mean zero_optimization.offload_optimizer?"),
        ({"zero_optimisation": {"stage": 2}}, "Did you mean zero_optimization?"),
        ({"zero_optimization": {"gradient_clipping": 1}}, "Did you mean gradient_clipping?"),
        ({"bf16": {"enable": True}}, "Did you mean bf16.enabled?"),
        ({"bf16": True}, "should be a block"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, "reduce_bucket_size in ds.json cannot be 'big'"),
        ({"optimizer": {"type": "AdamW", "params": {"weight_deacy": 0}}}, "Did you mean weight_decay?"),
        ({"optimizer": {"type": "OneBitAdam"}}, "DeepSpeed has removed"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 3}}}, "Did you mean warmup_num_steps?"),
        ({"amp": {"enabled": True}}, "DeepSpeed has removed it"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "exact step"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "contradicts"),
        ({"train_batch_size": 10, "train_micro_batch_size_per_gpu": 4}, "do not multiply out"),
        ({"train_batch_size": 16, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}, "= 8"),
    ],
)  # fmt: skip
def test_refusals(resolve, config, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        resolve("", config)


def test_legacy_keys_are_translated_with_a_notice(resolve):
    zero = {"stage": 3, "cpu_offload": True, "cpu_offload_use_pin_memory": True}
    zero["stage3_gather_fp16_weights_on_model_save"] = True
    compile_block = {"enabled": True, "backend": "eager", "kwargs": {"fullgraph": True}}
    layout = resolve("", {"zero_optimization": zero, "compile": compile_block}).layout
    assert (layout.offload_optimizer_device, layout.compile, layout.compile_fullgraph) == ("cpu", "eager", True)
    assert layout.deepspeed == {"zero_optimization": {"offload_optimizer": {"pin_memory": True}}}
    assert resolve.notices.count(" is an old ") == 4


def test_gradients_may_be_reduced_in_fp32(resolve):
    job = resolve("--bf16", {"communication_data_type": "fp32"})
    assert (job.layout.deepspeed, resolve.notices) == ({"communication_data_type": "fp32"}, "")


def test_what_cannot_apply_is_set_aside_with_a_notice(resolve):
    zero = {"stage": 2, "offload_param": {"device": "cpu", "pin_memory": True}}
    config = {"zero_optimization": zero, "communication_data_type": "fp16", "amp": {"enabled": False}, "my_own_key": 1}
    layout = resolve("", config).layout
    assert (layout.offload_param_device, layout.deepspeed) == ("none", {})
    assert resolve.notices.count("ignored") == 3


def test_the_schedulers_rate_overrules_the_optimizers(resolve):
    optimizer = {"type": "Adam", "params": {"lr": 0.1}}
    recipe = resolve(
        "", {"optimizer": optimizer, "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.2}}}
    ).recipe
    assert (recipe.learning_rate, recipe.warmup_steps) == (0.2, 1000)
    assert "optimizer.params.lr in ds.json is overruled" in resolve.notices


def test_a_config_may_be_inline_a_dict_or_have_comments(resolve):
    config = {"zero_optimization": {"stage": 1, "overlap_comm": False}}
    expected = resolve("", config).layout
    Path("loose.json").write_text('{\n// tuned\n"zero_optimization": {"stage": 1, "overlap_comm": false,},\n}')
    assert resolve("--deepspeed loose.json").layout == expected
    assert resolve(["--deepspeed", json.dumps(config)]).layout == expected
    assert resolve_for_script(None, Layout(deepspeed=config), 1)[1] == expected


@pytest.mark.parametrize(("text", "words"), [('{"a": 1,\n"b" 2}', "line 2"), ('{"a": 1, "a": 2}', "twice"), ("", "no")])
def test_broken_json_is_refused(resolve, text, words):
    Path("broken.json").write_text(text)
    with pytest.raises(UsageError, match=f"broken.json.*{words}"):
        resolve("--deepspeed broken.json")


def test_the_tables_are_in_step_with_deepspeed():
    from deepspeed.comm.config import CommsLoggerConfig
    from deepspeed.compile.config import CompileConfig
    from deepspeed.monitor.config import DeepSpeedMonitorConfig
    from deepspeed.profiling import constants as profiling
    from deepspeed.runtime import config, constants, lr_schedules, precision_config
    from deepspeed.runtime.swap_tensor.aio_config import get_aio_config
    from deepspeed.runtime.zero import config as zero

    models = {
        "": DeepSpeedMonitorConfig,
        "fp16.": precision_config.DeepSpeedFP16Config,
        "bf16.": precision_config.DeepSpeedBF16Config,
        "compile.": CompileConfig,
        "comms_logger.": CommsLoggerConfig,
        keys.ZERO: zero.DeepSpeedZeroConfig,
        keys.ZERO + "offload_param.": zero.DeepSpeedZeroOffloadParamConfig,
        keys.ZERO + "offload_optimizer.": zero.DeepSpeedZeroOffloadOptimizerConfig,
        keys.ZERO + "leaf_module.": zero.DeepSpeedZeroLeafModuleConfig,
    }
    theirs = {
        prefix + spelling
        for prefix, model in models.items()
        for name, field in model.model_fields.items()
        for spelling in (name, field.alias or name)
    }
    theirs |= {f"aio.{name}" for name in get_aio_config({})}
    theirs |= {
        f"flops_profiler.{value}"
        for name, value in vars(profiling).items()
        if name.startswith("FLOPS_PROFILER_") and f"{name}_DEFAULT" in vars(profiling)
    }
    top_level = re.findall(r"get_scalar_param\(param_dict,\s*([A-Z_]+)", inspect.getsource(config))
    theirs |= {getattr(constants, name) for name in top_level if hasattr(constants, name)}
    removed = {*config._REMOVED_TOP_LEVEL_CONFIG_KEYS, *(keys.ZERO + key for key in config._REMOVED_ZERO_CONFIG_KEYS)}

    assert theirs - keys.KEYS - keys.BLOCKS == set()
    assert keys.PASSED_ON.keys() - theirs == set()
    assert removed == {key for key, why in keys.REFUSED.items() if "removed" in why}
    assert {name: set(parameters) for name, parameters in keys.SCHEDULERS.items()} == {
        name: set(inspect.signature(getattr(lr_schedules, name)).parameters) - {"optimizer"}
        for name in lr_schedules.VALID_LR_SCHEDULES
    }
