"""Each example, at a tiny size."""

import contextlib
import gzip
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.determined.trials import logged, weights
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *runs, cwd="."):
    for flags in runs:
        sys.argv = [name, *(f"--{flag}={value}" for flag, value in flags.items())]
        with contextlib.chdir(cwd):
            runpy.run_path(str(EXAMPLES / name / "train.py"), run_name="__main__")


def whole_and_in_parts(name, folder, flags):
    lengths = [("whole", 6), ("parts", 4), ("parts", 6)]
    runs = [flags | {"output_dir": run, "batches": batches} for run, batches in lengths]
    run_ranks(2, run_example, name, *runs, cwd=folder)
    assert_same_weights(weights(folder / "parts"), weights(folder / "whole"), tolerance=0)
    assert logged(folder / "parts", "loss") == logged(folder / "whole", "loss")


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(" ".join(f"the {n} is a word" for n in range(200)))
    return path


def test_minimal(tmp_path):
    assert len((EXAMPLES / "minimal" / "train.py").read_text().splitlines()) <= 20
    run_ranks(1, run_example, "minimal", {}, cwd=tmp_path)
    losses = list(logged(tmp_path / "runs" / "minimal", "loss").values())
    assert np.mean(losses[-20:]) < np.mean(losses[:20]) / 2


def test_dcgan_resumes_on_its_default_data(tmp_path):
    whole_and_in_parts("dcgan", tmp_path, {"width": 2})
    assert_same_weights(*(weights(tmp_path / run / "model-model_2") for run in ("parts", "whole")), tolerance=0)
    with Image.open(tmp_path / "parts" / "samples-6.png") as grid:
        assert grid.size == (224, 224)
    events = EventAccumulator(str(tmp_path / "whole" / "tensorboard" / "rank-0")).Reload()
    assert [image.step for image in events.Images("samples")] == [6]


def test_dcgan_learns_from_a_folder_as_from_the_same_bundled_digits(tmp_path):
    from examples.dcgan.train import bundled_digits, read_mnist

    digits = bundled_digits()
    assert digits.shape == (1797, 1, 28, 28) and (digits.min(), digits.max()) == (-1, 1)
    pixels = ((digits + 1) * 127.5).round().byte()
    for name, images in {"same": pixels, "inverted": 255 - pixels}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "train-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16) + images.numpy().tobytes())
        )
    torch.testing.assert_close(read_mnist(tmp_path / "same"), digits, rtol=0, atol=1 / 250)
    runs = {"default": {}, "same": {"data": "same"}, "inverted": {"data": "inverted"}}
    flags = [data | {"output_dir": f"runs/{name}", "width": 2, "batches": 1} for name, data in runs.items()]
    run_ranks(1, run_example, "dcgan", *flags, cwd=tmp_path)
    default, same, inverted = (logged(tmp_path / "runs" / name, "loss")[1] for name in runs)
    assert default == pytest.approx(same, rel=1e-4) and default != pytest.approx(inverted, rel=1e-3)


TINY_NEOX = {"layers": 2, "width": 16, "length": 8}


def test_gpt_neox_resumes_on_its_default_data(tmp_path):
    whole_and_in_parts("gpt_neox", tmp_path, TINY_NEOX)


def test_gpt_neox_needs_no_launcher_and_goes_on_in_two_stages(tmp_path):
    for ranks, batches in [(1, 10), (2, 20)]:
        run_ranks(ranks, run_example, "gpt_neox", TINY_NEOX | {"batches": batches}, cwd=tmp_path)
    losses = logged(tmp_path / "runs" / "gpt-neox", "eval_loss")
    assert losses[20] < losses[10] < np.log(256)


def test_gpt_neox_equals_transformers_model_in_one_process(tmp_path, text):
    from examples.gpt_neox.train import Block, model_config
    from truestep import DataLoader
    from truestep.determined.loader import one_pass

    flags = TINY_NEOX | {"data": text, "dropout": 0, "output_dir": tmp_path / "run", "batches": 4}
    run_ranks(2, run_example, "gpt_neox", flags)
    model = transformers.GPTNeoXForCausalLM(config := model_config(flags))
    layers = [model.get_input_embeddings(), *model.gpt_neox.layers, model.gpt_neox.final_layer_norm]
    layers = torch.nn.ModuleList([*layers, model.get_output_embeddings()])
    for index, layer in enumerate(layers):  # as the pipeline seeds its layers
        torch.manual_seed(1234 + index)
        layer.load_state_dict(Block(config, index - 1).state_dict()) if index in (1, 2) else layer.reset_parameters()
    rows = torch.tensor(list(text.read_bytes())).unfold(0, 9, 8)[:-48]
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-3, eps=1e-6, weight_decay=0.1), []
    for ticket in one_pass(DataLoader(rows, 16, shuffle=True), seed=42)[:4]:
        batch = rows[ticket.indices]
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert list(logged(tmp_path / "run", "loss").values()) == pytest.approx(losses, rel=1e-5)
    assert_same_weights(weights(tmp_path / "run"), layers.state_dict(), tolerance=1e-4)


def test_distillation_on_a_file(tmp_path, text, tiny_model):
    """The ranks have not imported this architecture yet, so its classes are defined during the sharded build."""
    folder = tmp_path / "run"
    flags = {"teacher": tiny_model("mistral"), "data": text, "output_dir": folder, "steps": 4, "layers": 1, "length": 8}
    run_ranks(2, run_example, "distillation", flags)
    teacher = transformers.AutoModelForCausalLM.from_pretrained(flags["teacher"])
    student = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert student.config.num_hidden_layers == 1 < teacher.config.num_hidden_layers
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder)(text.read_text()).input_ids)
    inputs = tokens.unfold(0, 9, 8)[-16:, :-1]
    theirs, own = (model(inputs).logits.log_softmax(-1) for model in (teacher, student))
    divergence = (theirs.exp() * (theirs - own)).sum(-1).mean().item()
    assert logged(folder, "eval_teacher")[4] == pytest.approx(divergence, rel=1e-4)
    assert logged(folder, "eval_loss")[4] < logged(folder, "eval_loss")[0]


def test_distillation_needs_no_launcher_and_no_file(tmp_path, tiny_model):
    run_ranks(1, run_example, "distillation", {"teacher": tiny_model("llama"), "steps": 4, "layers": 1}, cwd=tmp_path)
    losses = logged(tmp_path / "runs" / "distillation", "eval_loss")
    assert losses[4] < losses[0]
