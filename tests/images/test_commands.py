"""Images in the commands around training, in Python, and in a script for TRL."""

import io
import json
import sys

import datasets
import pytest
import torch
import transformers

import truestep
from tests.images.test_same_step import ASKED, FEW, THAWED, ImageJob
from tests.inference.commands import read_rows, run_command, try_command
from tests.support.images import as_rows, inputs_of, load_vlm, picture, processor_of, questions, turn
from tests.support.jobs import flags, read_json, try_train
from tests.support.models import write_rows
from tests.support.ranks import run_ranks
from tests.support.reference import OPTIMIZERS
from tests.tasks.test_gpu_traits import as_on_a_gpu
from tests.tools.test_plan import _traced_and_real
from tests.trl_scripts import scripts
from truestep.cli.main import main
from truestep.models.forward.vision import Vision


def own_completion(model, processor, parts, tokens=6):
    inputs = inputs_of(processor, parts)
    new = model.generate(**inputs, max_new_tokens=tokens)[0, inputs["input_ids"].shape[1] :]
    return processor.tokenizer.decode(new, skip_special_tokens=True)


def images_in_tower(words):
    counts, own = [], Vision._through_tower

    def counting(self, features, pixels, device):
        counts.append(len(pixels["pixel_values"]))
        return own(self, features, pixels, device)

    Vision._through_tower = counting
    return main(["train", *words]), counts


@pytest.mark.parametrize(("recipe", "expected"), [({}, 3), (THAWED, 4)])
def test_an_image_passes_the_tower_once_in_a_step(tmp_path, vlm, recipe, expected):
    """Three images are in six rows. A tower that is trained runs again for the one that is not first in two rows."""
    job = ImageJob(tmp_path, vlm("llava"), "llava", **recipe)
    counts = []
    for steps in (1, 4):
        changes = {"max_steps": steps, "validation_file": None, "compile": "off", "output_dir": tmp_path / str(steps)}
        ((code, own),) = run_ranks(1, images_in_tower, flags(**job.flags | FEW | changes, report_to="none"))
        counts.append(sum(own))
    assert code == 0 and counts[1] - counts[0] == expected + 1  # the third step has one image


def test_a_gpus_code_paths_take_the_same_steps(tmp_path, vlm):
    for family in ("gemma3", "qwen3"):
        (tmp_path / family).mkdir()
        job = ImageJob(tmp_path / family, vlm(family), family, **THAWED)
        words = flags(**job.flags | FEW, compile="off", report_to="none", mixed_precision="no")
        assert run_ranks(1, as_on_a_gpu, main, ["train", *words]) == [0]
        job.check()


def test_the_final_folder_keeps_max_pixels_for_the_pipeline_and_samples_see_images(tmp_path, vlm):
    job = ImageJob(tmp_path, vlm("smolvlm"), "smolvlm", max_pixels=24 * 24, lora_r=2)
    job.train(sample_prompts=write_rows(tmp_path / "prompts.jsonl", [{"prompt": "ab", "image": "0.png"}]))
    merged = tmp_path / "merged"
    assert main(["export", str(job.run), "--merge", "--output_dir", str(merged)]) == 0
    pipeline = transformers.pipeline("image-text-to-text", str(merged), device="cpu")
    assert (inputs_of(pipeline.processor, [0])["input_ids"] == pipeline.processor.image_token_id).sum() == 9
    parts = [{"type": "image", "image": picture(0)}, {"type": "text", "text": "ab"}]
    (answer,) = pipeline(text=[{"role": "user", "content": parts}], max_new_tokens=128)
    (sample,) = read_rows(job.run / "samples.jsonl")
    assert sample["completion"].strip() == answer["generated_text"][-1]["content"].strip()
    code, output = try_train(**job.flags | THAWED | {"max_steps": 5})
    assert code == 2 and "vision tower" in output


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma3", "qwen2.5"])
def test_generate_and_chat_equal_transformers(tmp_path, vlm, family):
    asked, model, processor = ASKED[:5], load_vlm(vlm(family)), processor_of(family)
    expected = [own_completion(model, processor, parts) for parts, *_ in asked]
    given = {"model_name_or_path": vlm(family), "max_new_tokens": 6, "dtype": "float32"}
    path = write_rows(tmp_path / "rows.jsonl", rows := as_rows(tmp_path, asked))
    run_command("generate", **given, input_file=path, output_file=tmp_path / "out.jsonl", batch_size=3)
    assert read_rows(tmp_path / "out.jsonl") == [row | {"completion": x} for row, x in zip(rows, expected, strict=True)]
    question, image = asked[0][0][1], str(tmp_path / "0.png")
    assert run_command("generate", **given, prompt=question, image=image)["completion"] == expected[0]
    code, output = try_command("chat", entry=Typing(f"/image {image}\n{question}\nand?\n"), **given, json=True)
    messages = json.loads(next(line for line in output.splitlines() if line.startswith("{")))["messages"]
    assert messages[0] == {"role": "user", "content": f"<image>{question}", "images": [image]}
    assert code == 0 and len(messages) == 4 and messages[1]["content"] == expected[0]


class Typing(str):
    def __call__(self, words):
        sys.stdin = io.StringIO(self)
        return main(words)


def test_data_shows_the_images(tmp_path, vlm, capsys):
    path = str(write_rows(tmp_path / "rows.jsonl", as_rows(tmp_path, ASKED)))
    assert main(["data", path]) == 0 and "'<image>'" in capsys.readouterr().out
    assert main(["data", path, "--model_name_or_path", str(vlm("qwen3"))]) == 0
    shown = capsys.readouterr().out
    assert "<|vision_start|>(36 tokens of an image of 48 x 48)<|vision_end|>" in shown
    assert "7, of which 3 are distinct" in shown


def test_verify_takes_images(tmp_path, vlm, capsys, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))  # or the reference might not be computed at all
    path = write_rows(tmp_path / "rows.jsonl", as_rows(tmp_path, ASKED, pairs=True))
    job = {"model_name_or_path": vlm("gemma3"), "train_file": path, "global_batch_size": 4, "compile": "off"}
    assert main(["verify", *flags(**job | OPTIMIZERS["sgd"] | THAWED)]) == 0, capsys.readouterr().err


@pytest.mark.parametrize(("family", "recipe"), [("smolvlm", THAWED), ("qwen3", THAWED), ("gemma3", {})])
def test_plan_counts_images(tmp_path, vlm, family, recipe):
    path = write_rows(tmp_path / "rows.jsonl", as_rows(tmp_path, [([n, "a"], "b", "c") for n in range(12)]))
    job = {"model_name_or_path": vlm(family), "train_file": path, "global_batch_size": 12, "max_steps": 1} | recipe
    ((traced, real),) = run_ranks(
        1, _traced_and_real, flags(**job, optim="sgd", compile="off", output_dir=tmp_path / "run")
    )
    assert traced == pytest.approx(real, rel=0.1)


def from_python(job):
    rows = [
        row | {"images": [picture(int(name[0])) for name in row["images"]]}
        for row in read_rows(job.flags["train_file"])
    ]
    own = {name: value for name, value in job.flags.items() if name not in ("train_file", "model_name_or_path")}
    given = {"model": load_vlm(job.folder), "tokenizer": processor_of(job.family), "train_data": rows}
    truestep.train(**given, **own, compile="off", report_to="none")


def test_python_takes_a_model_its_processor_and_decoded_images(tmp_path, vlm):
    run_ranks(1, from_python, job := ImageJob(tmp_path, vlm("llava"), "llava"))
    job.check()


def trls_rows(name, count, seed):
    rows = []
    for parts, answer, worse in (questions(13, seed) * 2)[:count]:
        prompt, chosen, rejected = [turn("user", parts)], [turn("assistant", [answer])], [turn("assistant", [worse])]
        spellings = {"messages": {"messages": prompt + chosen}, "completion": {"prompt": prompt, "completion": chosen}}
        own = spellings.get(name, {"prompt": prompt, "chosen": chosen, "rejected": rejected})
        rows.append(own | {"images": [picture(part) for part in parts if isinstance(part, int)]})
    return datasets.Dataset.from_list(rows)


SCRIPTS = [("SFT", "messages", "smolvlm"), ("SFT", "completion", "qwen3"), ("DPO", "pairs", "gemma3")]


def scripts_on_images(library, folders, output, **arguments):
    outcomes = {}
    for trainer, rows, family in SCRIPTS:
        more = {"model": str(folders[family]), "processing_class": processor_of(family)}
        more |= {"train_dataset": trls_rows(rows, 14, 0), "eval_dataset": trls_rows(rows, 5, 1)}
        script = scripts.Script(trainer, scripts.pair, {"num_train_epochs": 1})
        (built := scripts.build(library, script, output, output / rows, more, **arguments)).train()
        outcomes[rows] = scripts.outcome(built)
    return outcomes


@pytest.mark.gpu
def test_a_script_for_trl_gives_trls_result(tmp_path, vlm):
    folders = {family: vlm(family) for *_, family in SCRIPTS}
    expected = run_ranks(1, scripts_on_images, "trl", folders, tmp_path / "trl")[0]
    found = run_ranks(2, scripts_on_images, "truestep", folders, tmp_path, **scripts.LAYOUTS["zero3"])[0]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert all(read_json(tmp_path / rows / "run.json")["shares_prefixes"] for _, rows, _ in SCRIPTS)
