"""Draws docs/five-layouts.png: one job's loss on five layouts. The job is a tiny Llama learning Python's manual."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import tokenizers
import torch
import transformers

LAYOUTS = {
    "1 process, padded": "--packing false",
    "DDP x 2, accumulation 4": "--num_processes 2 --gradient_accumulation_steps 4",
    "FSDP x 2, recomputed": "--num_processes 2 --engine fsdp --gradient_checkpointing",
    "ZeRO-2 x 3, offloaded": "--num_processes 3 --zero_stage 2 --offload_optimizer_device cpu",
    "ZeRO-3 x 2, compiled": "--num_processes 2 --zero_stage 3 --compile inductor",
}
RECIPE = "--global_batch_size 16 --max_seq_length 64 --max_steps 60 --learning_rate 3e-3 --warmup_steps 5"


def make_job(folder):
    paragraphs = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(paragraphs, vocab_size=1000, special_tokens=["<end>"], show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, **sizes)).save_pretrained(folder)


def losses(folder, index, layout):
    flags = f"--model_name_or_path {folder} --train_file {folder}/rows.jsonl --output_dir {folder}/run{index}"
    flags += f" --use_cpu --compile off {RECIPE} {layout}"
    subprocess.run([sys.executable, "-m", "truestep", "train", *flags.split()], check=True, stdout=subprocess.DEVNULL)
    return [json.loads(line)["loss"] for line in (folder / f"run{index}/metrics.jsonl").read_text().splitlines()]


def main():
    with tempfile.TemporaryDirectory() as name:
        make_job(Path(name))
        curves = torch.tensor(
            [losses(Path(name), *entry) for entry in enumerate(LAYOUTS.values())], dtype=torch.float64
        )
    steps, gap = torch.arange(1, curves.shape[1] + 1), ((curves - curves[0]).abs() / curves[0]).max()
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for index, (label, marker) in enumerate(zip(LAYOUTS, "os^Dv", strict=True)):
        axes.plot(steps, curves[index], marker=marker, markevery=(index, 5), linewidth=1, markersize=5, label=label)
    axes.set(xlabel="step", ylabel="loss", title=f"One job on five layouts. Largest relative difference: {gap:.0e}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs/five-layouts.png", dpi=110)


if __name__ == "__main__":
    main()
