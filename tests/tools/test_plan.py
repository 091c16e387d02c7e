"""`truestep plan`, against real tensors, real runs and known sizes."""

import json

import pytest
import transformers

from tests.support.jobs import flags, read_steps, train
from tests.support.models import make_tokenizer, text_rows, token_rows, write_rows
from tests.support.ranks import run_ranks, try_ranks
from truestep.cli.main import main

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
PARTS = ("weights", "gradients", "optimizer_state", "activations", "other")


def try_plan(*words, **settings):
    (outcome,) = try_ranks(1, main, ["plan", *flags(**settings), *words])
    return outcome.value, outcome.output


def plan(*words, **settings):
    code, output = try_plan("--json", *words, **settings)
    assert code == 0, output
    return json.loads(output[output.index("{") : output.rindex("}") + 1])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """An 8B model's config and tokenizer, and rows for it."""
    folder = tmp_path_factory.mktemp("large")
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    rows = write_rows(folder / "rows.jsonl", token_rows(64, longest=1000))
    return {"model_name_or_path": folder, "train_file": rows, "global_batch_size": 32}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """7B parameters in a few blocks of a 70B model, and short rows, which are quick to trace."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes, num_hidden_layers=8, vocab_size=128).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    rows = write_rows(folder / "rows.jsonl", token_rows(8))
    return {"model_name_or_path": folder, "train_file": rows, "global_batch_size": 2}


@pytest.mark.quick
def test_steps_tokens_and_the_checkpoint_are_the_runs(tmp_path, tiny_model):
    job = {"model_name_or_path": tiny_model("llama", hidden_size=192), "global_batch_size": 4, "num_train_epochs": 1.5}
    job["train_file"] = write_rows(tmp_path / "rows.jsonl", token_rows(13))
    planned = plan(**job)
    train(**job, output_dir=tmp_path / "run")
    steps = read_steps(tmp_path / "run")
    assert (planned["steps"], planned["tokens"]) == (len(steps), sum(line["tokens"] for line in steps))
    stored = sum(path.stat().st_size for path in (tmp_path / "run").rglob("rank*.safetensors"))
    assert planned["checkpoint_bytes"] == pytest.approx(stored, rel=0.02)
    parameters = transformers.AutoModelForCausalLM.from_pretrained(job["model_name_or_path"]).num_parameters()
    assert planned["weights_bytes"] == planned["gradients_bytes"] == 4 * parameters
    assert planned["peak_bytes"] == sum(planned[f"{name}_bytes"] for name in PARTS)


def _traced_and_real(argv):
    """A step's activations and gradients at their peak: traced, and as torch's profiler sees a real step's."""
    import datetime

    import torch

    from truestep.cli.train import build_parser
    from truestep.config.resolve import resolve_job
    from truestep.jobs.data import prepare_data
    from truestep.jobs.memory.trace import Trace
    from truestep.jobs.run import build_trial, open_job_context
    from truestep.loop.context import state_of
    from truestep.loop.steps.planned import step_source
    from truestep.models.starting_point import starting_point

    job = resolve_job(build_parser().parse(argv)[0], None)
    with open_job_context(job) as context:
        start, state = starting_point(job.model), state_of(context)
        data = prepare_data(job, start, datetime.date.today().isoformat(), None, state.display)
        (traced,) = Trace(job, start, data, context.layout, "cpu", casts=False).steps_of(1024)
        (source := step_source(build_trial(job, context), context)).start(None)
        with torch.profiler.profile(profile_memory=True) as profile:
            source.train_step(1)
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    sizes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())])
    return traced.with_gradients, int(sizes.cumsum(0).max())


@pytest.mark.parametrize(
    ("architecture", "layers", "more"),
    [
        ("llama", "num_hidden_layers", {}),
        ("llama", "num_hidden_layers", {"lora_r": 4, "mixed_precision": "bf16"}),
        ("gpt2", "n_layer", {"gradient_checkpointing": True}),
        (
            "llama",
            "num_hidden_layers",
            {"gradient_checkpointing": True, "activation_offloading": True, "mlp_tile_tokens": 512},
        ),
        ("bert", "num_hidden_layers", {"text_columns": ["first", "second"]}),
    ],
)
def test_a_traced_step_holds_what_a_real_one_does(tmp_path, tiny_model, architecture, layers, more):
    is_classifier = architecture == "bert"
    wide = {"intermediate_size": 1024} if "mlp_tile_tokens" in more else {}  # so that tiles matter
    model = tiny_model(architecture, labels=3 if is_classifier else None, **{layers: 12}, **wide)
    rows = write_rows(tmp_path / "rows.jsonl", text_rows(60) if is_classifier else token_rows(60))
    job = {"model_name_or_path": model, "train_file": rows, "global_batch_size": 60, "max_steps": 1, "optim": "sgd"}
    ((traced, real),) = run_ranks(1, _traced_and_real, flags(**job | more, compile="off", output_dir=tmp_path / "run"))
    assert traced == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize(
    ("architecture", "row", "more"),
    [
        ("mixtral", {"text": "w1 w2 w3 w4"}, {"router_aux_loss_coef": 0.1, "optim": "muon"}),
        ("bloom", {"text": "w1 w2 w3 w4"}, {"optim": "adafactor"}),
        ("gemma2", {"prompt": "w7 " * 40, "chosen": "w1 w2", "rejected": "w3"}, {"lora_r": 2}),
        ("llama", {"prompt": "w7 " * 40, "chosen": "w1 w2", "rejected": "w3"}, {"task": "reward"}),
        ("bert", {"anchor": "w1 w2", "positive": "w3"}, {"task": "embedding"}),
        ("bert", {"tokens": ["w1", "w2"], "ner_tags": ["B-X", "O"]}, {}),
    ],
)
def test_other_tasks_and_architectures_are_traced(tmp_path, tiny_model, architecture, row, more):
    model = tiny_model(architecture, **{"labels": 3, "dropout": 0.1} if architecture == "bert" else {})
    planned = plan(model_name_or_path=model, train_file=write_rows(tmp_path / "rows.jsonl", [row] * 9), **more)
    assert planned["optimizer_state_bytes"] > 0 and planned["gradients_bytes"] == 4 * planned["trained_parameters"]


@pytest.mark.slow
def test_an_8b_model_needs_adapters_on_one_card_and_shards_on_eight(large):
    one = plan(**large, device_memory="24GB", host_memory="32GB")
    assert one["parameters"] == 8_030_261_248 and one["peak_bytes"] > 16 * one["parameters"]
    assert (one["fits"], one["flags"]) == (False, None) and one["suggestion"].startswith("--lora_r 16 --")
    suggested = plan(*one["suggestion"].split(), **large, device_memory="24GB")
    assert suggested["fits_as_given"] and suggested["weights_bytes"] == pytest.approx(16.2e9, rel=0.01)

    eight = plan(**large, device_memory="40GB", num_processes=8)
    assert eight["fits"] and not eight["fits_as_given"] and not eight["changes_rounding"]
    followed = plan(*eight["flags"].split(), **large, device_memory="40GB", num_processes=8)
    assert followed["fits_as_given"]
    # Only a process's first trace makes the few small tensors that are then cached.
    assert followed["peak_bytes"] == pytest.approx(eight["peak_bytes_with_flags"], abs=1000)


def test_an_8b_model_goes_on_one_large_card_with_lean_settings_and_no_offload(large):
    found = plan(**large, device_memory="80GB")
    assert "--master_weights false --optim adamw_8bit" in found["flags"] and found["changes_rounding"]
    assert found["offloaded_bytes_with_flags"] == 0 and found["peak_bytes_with_flags"] <= 80e9
    held = [found[f"{name}_bytes_with_flags"] / found["parameters"] for name in PARTS[:3]]
    assert held == pytest.approx([2, 2, 2 + 2 * 4 / 256], rel=0.001)


def test_a_long_row_is_split_and_the_longest_that_fits_is_told(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 6}
    transformers.LlamaConfig(**sizes, vocab_size=128, max_position_embeddings=2**18).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)

    def planned(tokens, *words):
        rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5 + row] * tokens} for row in range(4)])
        job = {"model_name_or_path": tmp_path, "train_file": rows, "max_seq_length": 2**18, "num_processes": 4}
        return plan(*words, **job, per_device_train_batch_size=1, device_memory="4GB")

    found = planned(60_000)
    assert not found["fits_as_given"] and "--sequence_parallel_size" in found["flags"]
    assert found["longest_row"] < 60_000 <= found["longest_row_with_flags"]
    followed = planned(found["longest_row_with_flags"], *found["flags"].split())
    assert followed["peak_bytes"] == pytest.approx(4e9, rel=0.01) and followed["steps"] == found["steps"]


def test_a_small_card_is_told_of_4_bits(wide):
    code, output = try_plan(**wide, device_memory="12 GiB", host_memory="32GB")
    assert code == 0 and "No layout does" in output and "--lora_r 16 --load_in_4bit true" in output


def test_4_bits_are_sharded_where_one_card_cannot_hold_them(wide):
    found = plan(**wide, lora_r=16, load_in_4bit=True, num_processes=8, device_memory="4.5GB")
    packed, others = 8 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672), 8192 * (2 * 128 + 17)  # two tables, and the norms
    whole = packed // 2 + 4 * packed // 64 + 2 * others + 4 * found["trained_parameters"]
    assert found["weights_bytes"] == whole and not found["fits_as_given"]
    assert "--engine fsdp" in found["flags"] and found["weights_bytes_with_flags"] == whole / 8


def _held_after_a_step(argv):
    """The bytes of a real run's weights, with the scales of those in 4 bits, and of its optimizer's state."""
    from truestep.cli.train import build_parser
    from truestep.config.resolve import resolve_job
    from truestep.jobs.run import build_trial, open_job_context
    from truestep.loop.trainer import Trainer

    job = resolve_job(build_parser().parse(argv)[0], None)
    with open_job_context(job) as context:
        Trainer(trial := build_trial(job, context), context).fit()
        weights = list(trial.engine.model.parameters())
        weights += [each.quant_state.absmax for each in weights if hasattr(each, "quant_state")]
        state = [each for own in trial.engine.optimizer.state.values() for each in own.values() if each.dim()]
        return sum(each.nbytes for each in weights), sum(each.nbytes for each in state)


@pytest.mark.parametrize(
    "more", [{"lora_r": 4, "load_in_4bit": True}, {"master_weights": False, "optim": "adamw_8bit"}]
)
def test_narrow_weights_and_state_are_a_real_runs(tmp_path, tiny_model, more):
    job = {"model_name_or_path": tiny_model("llama", hidden_size=192), "mixed_precision": "bf16", "max_steps": 1} | more
    job |= {"train_file": write_rows(tmp_path / "rows.jsonl", token_rows(8)), "compile": "off"}
    planned = plan(**job)
    ((weights, state),) = run_ranks(1, _held_after_a_step, flags(**job, output_dir=tmp_path / "run"))
    assert planned["weights_bytes"] == weights
    assert planned["optimizer_state_bytes"] == pytest.approx(state, rel=0.01)  # the steps' counters are left out
    stored = sum(path.stat().st_size for path in (tmp_path / "run").rglob("rank*.safetensors"))
    assert planned["checkpoint_bytes"] == pytest.approx(stored, rel=0.02, abs=20_000)  # the files' headers


@pytest.mark.parametrize("size", ["24", "much", "-1GB"])
def test_a_size_needs_its_unit(large, size):
    code, output = try_plan(f"--device_memory={size}", **large)
    assert code == 2 and "such as 24GB" in output


def _train_with_free_memory(free, argv):
    from truestep.jobs.memory import estimate, start

    start.free_host_memory = lambda: free + estimate._FIRST_USE
    return main(["train", *argv])


def test_train_fits_its_micro_batches_to_the_free_memory_and_warns_without_hope(tmp_path, tiny_model):
    job = {"model_name_or_path": tiny_model("llama", intermediate_size=8192), "global_batch_size": 40, "max_steps": 1}
    job |= {"train_file": write_rows(tmp_path / "rows.jsonl", token_rows(40)), "compile": "off", "report_to": "none"}
    planned = plan(**job)
    half = sum(planned[f"{name}_bytes"] for name in PARTS[:3]) + planned["activations_bytes"] // 2
    for name, free, message in (("half", half, "Micro-batches hold at most"), ("none", 0, "Warning: a rank needs")):
        (outcome,) = try_ranks(1, _train_with_free_memory, free, flags(**job, output_dir=tmp_path / name))
        assert outcome.value == 0 and message in outcome.output, outcome.output
    assert read_steps(tmp_path / "half")[0]["loss"] == pytest.approx(read_steps(tmp_path / "none")[0]["loss"], rel=1e-5)


def test_train_refuses_a_model_that_no_host_holds_before_it_looks_for_the_weights(tmp_path, wide):
    sizes = {"hidden_size": 2**17, "intermediate_size": 2**21, "num_hidden_layers": 1, "num_attention_heads": 1024}
    transformers.LlamaConfig(**sizes, vocab_size=128).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    job = wide | {"model_name_or_path": tmp_path / "model", "output_dir": tmp_path / "run"}
    outcomes = try_ranks(2, main, ["train", *flags(**job)])
    assert [each.value for each in outcomes] == [2, 2]
    output = "".join(each.output for each in outcomes)  # whichever rank is first shows the error
    assert "A rank needs at least" in output and "No layout fits" in output


def _train_on_a_small_device(capacity, argv):
    """The process itself takes none of that memory."""
    from truestep.jobs.memory import start

    start.capacity_of_rank = start.memory_of_rank = lambda *_: capacity
    construct = start.Estimator.__init__
    start.Estimator.__init__ = lambda self, *given: construct(self, *given) or vars(self).update(_idle=0)
    return main(["train", *argv])


def test_train_refuses_only_what_cannot_fit_and_names_flags_that_do(tmp_path, tiny_model):
    job = {"model_name_or_path": tiny_model("llama", hidden_size=192, intermediate_size=1024, num_hidden_layers=6)}
    job |= {
        "train_file": write_rows(tmp_path / "rows.jsonl", token_rows(2, longest=8)),
        "max_steps": 1,
        "compile": "off",
    }
    parameters = transformers.AutoModelForCausalLM.from_pretrained(job["model_name_or_path"]).num_parameters()

    def attempt(bytes_a_parameter, name, *words):
        argv = [*flags(**job, report_to="none", output_dir=tmp_path / name), *words]
        return try_ranks(1, _train_on_a_small_device, bytes_a_parameter * parameters, argv)[0]

    refused = attempt(15.9, "run")
    assert refused.value == 2 and "A rank needs at least" in refused.output, refused.output
    followed = attempt(15.9, "run", *refused.output[refused.output.index("--engine") :].splitlines()[0].split())
    assert followed.value == 0 and "rank needs" not in followed.output, followed.output
    tight = attempt(16.01, "tight")  # AdamW's 16 bytes fit, so only the estimate says that the job does not
    assert tight.value == 0 and "Warning: a rank needs" in tight.output and "--engine torch" in tight.output
    assert attempt(1, "tight").value == 0  # a finished run takes no step
