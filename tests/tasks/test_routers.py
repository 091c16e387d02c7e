"""A mixture of experts' balancing loss, against transformers' own formula on all of a step's tokens."""

import functools

import pytest
import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.support.jobs import always_sharded, flags, read_steps, train, try_train
from tests.support.models import ARCHITECTURES, token_rows, write_rows
from tests.support.ranks import ON_CUDA, run_ranks
from tests.support.reference import OPTIMIZERS, assert_same_weights
from tests.tools.test_verify import verified
from truestep.cli.main import main

# So many experts that a rank's short rows leave some unused.
EXPERTS = ARCHITECTURES["mixtral"] | {"num_local_experts": 12, "num_experts_per_tok": 2}
QWEN = {"num_experts": 12, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
ROWS, BATCH, STEPS, WEIGHT = token_rows(9, longest=12), 4, 3, 0.5
COMPILED_BF16 = {
    "mixed_precision": "bf16",
    "compile": "inductor" if ON_CUDA else "aot_eager",
    "gradient_checkpointing": True,
}


def reference(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    optimizer, lines = torch.optim.SGD(model.parameters(), OPTIMIZERS["sgd"]["learning_rate"]), []
    for step in range(STEPS):
        rows = ROWS[step * BATCH :][:BATCH]
        outputs = [model(torch.tensor([row["input_ids"]]), output_router_logits=True) for row in rows]
        logits = torch.cat([output.logits[0, :-1] for output in outputs])
        by_layer = tuple(map(torch.cat, zip(*(output.router_logits for output in outputs), strict=True)))
        balance = WEIGHT * load_balancing_loss_func(by_layer, 12, 2)
        labels = torch.tensor([label for row in rows for label in row["labels"][1:]])
        (loss := torch.nn.functional.cross_entropy(logits, labels) + balance).backward()
        lines.append({"loss": loss.item(), "loss_router": balance.item()})
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), lines


@pytest.fixture
def job(tmp_path):
    recipe = OPTIMIZERS["sgd"] | {"global_batch_size": BATCH, "max_steps": STEPS, "shuffle": False}
    return recipe | {"train_file": write_rows(tmp_path / "rows.jsonl", ROWS), "output_dir": tmp_path / "run"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "ranks", "layout"),
    [
        ("mixtral", 1, {"per_device_train_batch_size": 2, "compile": "aot_eager", "gradient_checkpointing": True}),
        ("mixtral", 2, {"deepspeed": always_sharded(3), "per_device_train_batch_size": 1}),
        ("qwen2_moe", 2, {"engine": "fsdp", "packing": False}),
        ("qwen2_moe", 2, {"zero_stage": 3}),
        ("gpt_oss", 2, {"engine": "fsdp", "per_device_train_batch_size": 1}),
        ("gpt_oss", 2, {"zero_stage": 3}),
    ],
)
def test_the_step_has_the_whole_windows_balance(job, tiny_model, monkeypatch, architecture, ranks, layout):
    monkeypatch.setitem(ARCHITECTURES, architecture, EXPERTS | (QWEN if architecture == "qwen2_moe" else {}))
    by_config = {"output_router_logits": True, "router_aux_loss_coef": WEIGHT} if "engine" in layout else {}
    folder, stated = tiny_model(architecture, num_experts_per_tok=2, **by_config), None if by_config else WEIGHT
    layout = {"compile": "off", "mixed_precision": "no"} | layout | ({"router_aux_loss_coef": stated} if stated else {})
    train(ranks, **job, **layout, model_name_or_path=folder)
    weights, lines = reference(folder)
    steps = [{name: step[name] for name in lines[0]} for step in read_steps(job["output_dir"])]
    assert steps == [pytest.approx(line, rel=1e-5) for line in lines]
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(job["output_dir"]).state_dict(), weights)


def test_verify_takes_the_balance_too(tmp_path, job, tiny_model):
    settings = {"train_file": job["train_file"], "router_aux_loss_coef": WEIGHT, "micro_batch_tokens": 16}
    assert verified(tmp_path, **settings, model_name_or_path=tiny_model("mixtral"), global_batch_size=4) == ([], None)


def test_the_flag_is_refused_for_a_model_without_routers(job, tiny_model):
    code, output = try_train(**job, model_name_or_path=tiny_model("llama"), router_aux_loss_coef=WEIGHT)
    assert code == 2 and "LlamaForCausalLM has no routers" in output


def products_of_experts(argv, folder):
    """The types that the experts compute in, under the command and under a script."""
    from tests.hf import scripts

    own, seen = torch.nn.functional.grouped_mm, []

    def noting(input, weight, **options):
        seen[-1].add(weight.dtype)
        return own(input, weight, **options)

    torch.nn.functional.grouped_mm = noting
    seen.append(set())
    assert main(["train", *argv]) == 0
    seen.append(set())
    make = functools.partial(scripts.causal, architecture="mixtral")
    trainer, script = scripts.build("truestep", make, folder, folder / "script", bf16=True, max_steps=1)
    trainer.train()
    seen.append(set())
    with torch.autocast(script.model.device.type, torch.bfloat16):  # afterwards, transformers is as it was
        script.model(torch.ones(1, 99, dtype=torch.long, device=script.model.device))
    return seen


@pytest.mark.gpu
def test_experts_with_fp32_weights_compute_in_the_runs_precision(tmp_path, tiny_model, job):
    folder = tiny_model("mixtral", num_local_experts=12, output_router_logits=True, router_aux_loss_coef=WEIGHT)
    argv = flags(**job, model_name_or_path=folder, mixed_precision="bf16", compile="off", report_to="none")
    assert run_ranks(1, products_of_experts, argv, tmp_path) == [[{torch.bfloat16}, {torch.bfloat16}, {torch.float32}]]
    expected = [line["loss"] for line in reference(folder)[1]]
    assert [line["loss"] for line in read_steps(job["output_dir"])] == pytest.approx(expected, rel=2e-2)
    train(**job | {"output_dir": tmp_path / "compiled"}, model_name_or_path=folder, **COMPILED_BF16)
    assert [line["loss"] for line in read_steps(tmp_path / "compiled")] == pytest.approx(expected, rel=2e-2)
