"""SFT on images on the CPU, in fp32: SmolVLM-256M against TRL's SFTTrainer, taking turns on the same batches.

A contender is truestep:off|inductor|auto[:FLAG=VALUE...], or trl, which first searches for its fastest micro-batch
unless it has :micro=N, or script:micro=N, which is trl's script with truestep's import. All freeze the same parts.
Ratios are to the first one named.
"""

import argparse
import json
import runpy
import statistics
import sys
import tempfile
from pathlib import Path

import transformers
from contenders import STEPS, Turns, after_each_log, truesteps_steps
from preference_jobs import TRL_OPTIONS
from search import as_peer, micro_rows
from training import ratio, take_turns

MODEL, BATCH, TILE = "HuggingFaceTB/SmolVLM-256M-Instruct", 8, 512
QUESTIONS = {"one": 1, "four": 4}  # for each image


def write_rows(folder, questions, steps):
    """The example's pictures. Its three questions are answered in a sentence, and the fourth asks for all three."""
    runpy.run_path(str(Path(__file__).parents[1] / "examples/images/shapes.py"))["draw"](
        folder, [("all", steps * BATCH)]
    )
    drawn, rows = list(map(json.loads, (folder / "all.jsonl").read_text().splitlines())), []
    for own in zip(*[iter(drawn)] * 3, strict=True):
        description = "A {} shape with {} sides lies in the {} corner of a white page.".format(
            *(x["answer"] for x in own)
        )
        asked = [("Describe the picture.", description), *((x["question"], f"It is {x['answer']}.") for x in own)]
        for question, answer in asked[:questions]:
            turns = [{"role": "user", "content": question}], [{"role": "assistant", "content": answer}]
            rows.append({"prompt": turns[0], "completion": turns[1], "image": str(folder / own[0]["image"])})
    (folder / "rows.json").write_text(json.dumps(rows[: steps * BATCH]))


def truestep(job, options, folder, turns):
    flags = ["--model_name_or_path", MODEL, "--train_file", folder.parent / "rows.json", "--global_batch_size", BATCH]
    flags += ["--max_pixels", (job["tiles"] * TILE) ** 2, "--freeze_vision_tower", not job["thawed"]]
    for metrics in truesteps_steps(flags, options, folder):
        turns(metrics["loss"])


def for_sft_trainer(job, options, folder):
    import datasets
    from trl import SFTConfig

    model, micro = (
        transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32"),
        micro_rows(options, BATCH),
    )
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(job["thawed"])
    settings = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": BATCH // micro, "max_length": None}
    settings |= TRL_OPTIONS | {"max_steps": STEPS, "logging_steps": 1, "learning_rate": 5e-5}
    rows = datasets.Dataset.from_list(json.loads((folder.parent / "rows.json").read_text()))
    return {
        "model": model,
        "args": SFTConfig(str(folder / "run"), **settings),
        "train_dataset": rows.cast_column("image", datasets.Image()),
        "processing_class": transformers.AutoProcessor.from_pretrained(
            MODEL, size={"longest_edge": job["tiles"] * TILE}
        ),
    }


def trl(job, options, folder, turns):
    from trl import SFTTrainer

    peer = as_peer(
        SFTTrainer, options, turns, batch=BATCH, length=lambda row: len(str(row["completion"])), trial_rows=4
    )
    peer(**for_sft_trainer(job, options, folder), callbacks=after_each_log(turns)).train()


def script(job, options, folder, turns):
    from truestep.trl import SFTTrainer

    SFTTrainer(**for_sft_trainer(job, options, folder), callbacks=after_each_log(turns)).train()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=QUESTIONS, help="Questions for each image.")
    parser.add_argument("contenders", nargs="*", default=["trl", "truestep:inductor"])
    parser.add_argument("--tiles", type=int, default=1, help="Along an image's side. The processor's own default is 4.")
    parser.add_argument("--thawed", action="store_true", help="Train the tower and the projector too.")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--warm_up", type=int, default=1, help="Untimed steps.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        write_rows(Path(root), QUESTIONS[options.job], options.warm_up + options.turns + 1)
        Path(root, "job.json").write_text(json.dumps({"tiles": options.tiles, "thawed": options.thawed}))
        contenders = take_turns(options.job, options, root, Path(__file__).name)
    print(f"| {options.job} | Seconds a step | Ratio (range) | Peak GB | Last loss |\n|---|---|---|---|---|")
    for each in contenders:
        seconds, peak, loss = statistics.median(each.seconds), each.report["peak_bytes"] / 1e9, each.report["loss"]
        print(f"| {each.name} | {seconds:.1f} | {ratio(each, contenders[0])} | {peak:.2f} | {loss:.4f} |")


if __name__ == "__main__":
    if len(sys.argv) == 4 and Path(sys.argv[3], "go").is_fifo():  # as `take_turns` starts a contender
        (name, *chosen), own = sys.argv[2].split(":"), Path(sys.argv[3])
        stated = json.loads((own.parent / "job.json").read_text())
        {"truestep": truestep, "trl": trl, "script": script}[name](stated, chosen, own, Turns(own))
    else:
        main()
