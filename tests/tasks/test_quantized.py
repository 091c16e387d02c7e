"""LoRA over 4-bit weights, against a plain loop of peft and bitsandbytes."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import truestep
from tests.support.jobs import flags, read_json, read_steps, train, try_train
from tests.support.models import text_rows, token_rows, write_rows
from tests.support.ranks import ON_CUDA, run_ranks, try_ranks
from tests.support.reference import OPTIMIZERS, assert_same_weights, load, train_reference
from tests.support.toy import plain_sgd
from tests.tools.test_verify import verified
from truestep.cli.main import main
from truestep.data.batching.window import UNNAMED, MicroBatch, Window
from truestep.models import loading
from truestep.models.kinds import LANGUAGE_MODEL

pytestmark = pytest.mark.gpu
if ON_CUDA:  # a GPU machine may have no network to install it from
    pytest.importorskip("bitsandbytes")
WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16}


def in_4bit(folder, dtype=torch.float32, device="cpu", **settings):
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    options = {"quantization_config": nf4, "dtype": dtype, "attn_implementation": "eager", "device_map": {"": device}}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel rounds to bf16
    return model


def adapter_of(model):
    return peft.get_peft_model_state_dict(model)


def job_for(base, tmp_path, rows):
    job = {"model_name_or_path": base, "train_file": write_rows(tmp_path / "rows.jsonl", rows), "lora_r": 3}
    job |= {"validation_file": job["train_file"], "eval_steps": 1}
    return job | OPTIMIZERS["sgd"] | {"global_batch_size": 5, "shuffle": False, "per_device_train_batch_size": 2}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    """The base, the job, its run of four steps on one process, and the reference with its model."""
    base, root, rows = tiny_model("llama", **WIDE), tmp_path_factory.mktemp("quantized"), token_rows(9)
    job = job_for(base, root, rows) | {"load_in_4bit": True}
    train(**job | {"learning_rate": 0}, max_steps=1, output_dir=root / "start")  # the adapter as it begins
    train(**job, max_steps=4, output_dir=root / "run")
    model = peft.PeftModel.from_pretrained(in_4bit(base), root / "start", is_trainable=True)
    return (
        base,
        job,
        root / "run",
        train_reference(base, rows, rows, batch=5, steps=4, optimizer="sgd", model=model),
        model,
    )


def assert_as_reference(run, expected, model):
    assert [line["loss"] for line in read_steps(run)] == pytest.approx(expected.losses, rel=1e-5)
    assert [line["grad_norm"] for line in read_steps(run)] == pytest.approx(expected.norms, rel=1e-5)
    assert read_json(run / "eval_results.json")["eval_loss"] == pytest.approx(expected.eval_loss, rel=1e-5)
    assert_same_weights(load_file(run / "adapter_model.safetensors"), adapter_of(model))
    assert read_json(run / "run.json")["packed"]


def test_one_process_equals_peft_and_bitsandbytes(trained):
    assert_as_reference(*trained[2:])


def test_two_ranks_do_too_across_a_resume_on_another_engine(tmp_path, trained):
    _, job, _, expected, model = trained
    output = train(2, **job, max_steps=2, output_dir=tmp_path, gradient_checkpointing=True)
    assert "full logits" not in output
    code, output = try_train(**job | {"load_in_4bit": None}, max_steps=4, output_dir=tmp_path)
    assert code == 2 and "load_in_4bit was True" in output
    train(2, **job, max_steps=3, output_dir=tmp_path, engine="fsdp", gradient_checkpointing=True, compile="aot_eager")
    train(2, **job, max_steps=4, output_dir=tmp_path, zero_stage=2)
    assert_as_reference(tmp_path, expected, model)


def test_fsdp_does_too(tmp_path, trained):
    _, job, _, expected, model = trained
    output = train(3, **job, max_steps=4, output_dir=tmp_path, engine="fsdp")  # 3: uneven shards
    assert "whole before sharding" not in output
    assert_as_reference(tmp_path, expected, model)


def _step_of_a_script(folder, precision, options):
    """The share of the 4-bit weights and scales that the rank holds, and the adapter after a step: ours and peft's."""
    dtype, ids = torch.bfloat16 if precision == "bf16" else torch.float32, torch.arange(4, 20)[None]

    def build(device):
        base = in_4bit(folder, dtype, device, bnb_4bit_compute_dtype=dtype, **options.get("bitsandbytes", {}))
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options.get("peft", {}))
        return peft.get_peft_model(base, config)

    def loss(model, batch):
        return model(batch, labels=batch).loss * 1.0

    layout = truestep.Layout(engine="fsdp", mixed_precision=precision, compile="off")
    with truestep.init(recipe=truestep.Recipe(max_grad_norm=0), layout=layout, report_to=()) as context:
        model, plain, ids = build(device := context.device), build(device).train(), ids.to(device)
        packed = {name: each for name, each in plain.named_parameters() if hasattr(each, "quant_state")}
        engine = context.wrap(model, plain_sgd)
        engine.update(Window(1, 0, [MicroBatch(ids, 1)], {UNNAMED: 2}, 2, 32), loss)
        held = sum(each.to_local().nbytes for name, each in model.named_parameters() if "base_layer" in name)
        ours = {name: each for name, each in engine.state_dict().items() if "lora_" in name}
    with torch.autocast(device.type, dtype, enabled=precision == "bf16"):
        own = loss(plain, ids)
    own.backward()
    plain_sgd(plain).step()
    whole = sum(each.nbytes + each.quant_state.absmax.nbytes for each in packed.values())
    return held / whole, ours, {name: each.cpu() for name, each in plain.state_dict().items() if "lora_" in name}


def _steps_of_scripts(folder):
    nested = {"bitsandbytes": {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.bfloat16}}
    return [_step_of_a_script(folder, "bf16", nested), _step_of_a_script(folder, "no", {"peft": {"use_dora": True}})]


def test_fsdp_shards_a_scripts_model_in_bf16_with_double_quantization_or_with_dora(trained):
    for share, ours, theirs in run_ranks(2, _steps_of_scripts, trained[0])[-1]:
        assert share == 1 / 2
        assert_same_weights(ours, theirs)


def test_a_rank_loads_only_its_own_share(tmp_path, trained):
    (whole := in_4bit(trained[0])).save_pretrained(tmp_path)
    for folder in (str(trained[0]), str(tmp_path)):
        config = loading.load_config(folder)
        model, _ = loading.load_model(folder, config, LANGUAGE_MODEL, own_rows=(1, 2), in_4bit=True)
        own, expected = (each.model.layers[1].mlp.up_proj.weight for each in (model, whole))
        for found, full in ((own.data, expected.data), (own.quant_state.absmax, expected.quant_state.absmax)):
            assert not found.chunk(2)[0].any() and torch.equal(found.chunk(2)[1], full.chunk(2)[1])


def test_a_model_that_is_quantized_already_trains_alike(tmp_path, trained):
    base, job, _, expected, model = trained
    in_4bit(base).save_pretrained(folder := tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    job = job | {"model_name_or_path": folder, "load_in_4bit": None, "max_steps": 4, "output_dir": tmp_path / "run"}
    code, output = try_train(**job | {"lora_r": 0})
    assert code == 2 and "is quantized, which needs adapters" in output
    train(2, **job | {"max_steps": 2}, engine="fsdp")
    train(**job)
    assert_as_reference(tmp_path / "run", expected, model)
    assert run_ranks(1, main, ["export", str(tmp_path / "run"), "--merge", "--output_dir", str(tmp_path / "m")]) == [0]
    ids = torch.arange(4, 20)[None]
    torch.testing.assert_close(load(tmp_path / "m", classifier=False)(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def test_generate_runs_the_model_as_it_was_trained(trained):
    base, _, run, _, model = trained
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(base), "w5 w17 w2 w40"
    ids = model.eval().generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, do_sample=False)
    words = flags(model_name_or_path=run, prompt=prompt, max_new_tokens=12, dtype="float32")
    (outcome,) = try_ranks(1, main, ["generate", *words])
    assert outcome.value == 0, outcome.output
    assert tokenizer.decode(ids[0, 4:], skip_special_tokens=True) in outcome.output


def test_an_adapter_is_trained_further_in_4_bits(tmp_path, trained):
    _, job, run, expected, _ = trained
    job = job | {"model_name_or_path": run, "load_in_4bit": None, "learning_rate": 0}
    assert "loaded in 4 bits, as the adapter was trained" in train(**job, max_steps=1, output_dir=tmp_path)
    assert read_json(tmp_path / "eval_results.json")["eval_loss"] == pytest.approx(expected.eval_loss, rel=1e-5)


def test_layers_that_the_files_lack_are_trained_whole(tmp_path, tiny_model):
    base = tiny_model("distilbert", head=False, dim=64, hidden_dim=128, n_heads=4)
    job = job_for(base, tmp_path, text_rows(9)) | {"text_columns": ["first", "second"], "load_in_4bit": True}
    assert "could not be estimated" not in train(**job, max_steps=2, output_dir=tmp_path / "run")
    saved = load_file(tmp_path / "run/adapter_model.safetensors")
    assert saved["base_model.model.pre_classifier.weight"].shape == (64, 64)


def test_verify_covers_it(tmp_path, trained):
    job = {name: trained[1][name] for name in ("model_name_or_path", "train_file", "lora_r", "load_in_4bit")}
    assert verified(tmp_path, **job, num_processes=2, learning_rate=1e-3) == ([], None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_r": 0}, "needs adapters"),
        ({"zero_stage": 3}, "does not work on ZeRO-3. Use --engine fsdp"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, trained, changes, message):
    code, output = try_train(**trained[1] | changes, max_steps=1, output_dir=tmp_path)
    assert code == 2 and f"--load_in_4bit {message}" in output
