"""The benchmarks' jobs. Every contender gets the same rows in the file's order, so the same batches."""

import csv
import gzip
import importlib.resources
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers

DATA = Path(os.environ.get("TRUESTEP_SHARED", "../shared")) / "data"
MINILM, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"
T5, PREFIX = "google-t5/t5-small", "summarize: "
KINDS = ("corporation", "creative-work", "group", "location", "person", "product")
TAGS = ["O", *(f"{place}-{kind}" for kind in KINDS for place in "BI")]


@dataclass(frozen=True)
class Data:
    rows: Callable  # the peers', from a tokenizer
    auto_class: str
    collator: str
    flags: tuple = ()  # truestep's, from the training file on. Without them it gets the peers' rows
    labels: int | None = None


@dataclass(frozen=True)
class Job:
    model: str
    batch: int
    data: Data
    steps_a_turn: int
    zero3_ranks: int = 0
    layers: int = 0  # only the model's first ones
    most_rows: int | None = None  # the largest micro-batch that a peer's search tries, where a whole one would not fit

    @property
    def is_causal(self):
        return self.data.auto_class == "AutoModelForCausalLM"

    def rows(self, tokenizer):
        return self.data.rows(tokenizer)

    def save_copy(self, folder, **changes):
        getattr(transformers, self.data.auto_class).from_pretrained(self.model, **changes).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(self.model).save_pretrained(folder)


def length(row):
    return len(row["input_ids"]) if "input_ids" in row else 197  # an image's patches, and its class token


def mrpc(name, tokenizer):
    with (DATA / "mrpc" / name).open(encoding="utf-8-sig", newline="") as file:
        return [
            {**tokenizer(row["#1 String"], row["#2 String"], truncation=True, max_length=128)}
            | {"label": int(row["Quality"])}
            for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        ]


def gsm8k(tokenizer):
    rows = []
    for row in map(json.loads, (DATA / "gsm8k/test.jsonl").read_text(encoding="utf-8").splitlines()):
        question, answer = tokenizer([row["question"] + "\n", row["answer"]])["input_ids"]
        answer.append(tokenizer.eos_token_id)
        rows.append({"input_ids": question + answer, "labels": [-100] * len(question) + answer})
    return rows


def agent(tokenizer):
    """Conversations with tools, in Qwen2.5's template: SmolLM2's own would leave the tools out."""
    template = (importlib.resources.files("trl") / "chat_templates/qwen2_5_training.jinja").read_text(encoding="utf-8")
    rows = []
    for row in map(json.loads, (DATA / "chat/agent_tool_use.jsonl").read_text(encoding="utf-8").splitlines()):
        options = {"tools": row["tools"], "chat_template": template, "return_assistant_tokens_mask": True}
        encoded = tokenizer.apply_chat_template(row["messages"], **options)
        tokens = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
        rows.append({"input_ids": encoded["input_ids"], "labels": [n if learned else -100 for n, learned in tokens]})
    return [{name: ids[-256:] for name, ids in row.items()} for row in rows[:8]] + rows  # a short step starts each up


def wnut17(name, tokenizer):
    rows = []
    for sentence in re.split(r"\n\s*\n", (DATA / "wnut17" / name).read_text(encoding="utf-8").strip()):
        words, tags = zip(*(line.split("\t") for line in sentence.split("\n")), strict=True)
        encoded = tokenizer(list(words), is_split_into_words=True)
        owners = encoded.word_ids()
        pieces = zip([None, *owners], owners, strict=False)
        labels = [-100 if word in (None, before) else TAGS.index(tags[word]) for before, word in pieces]
        rows.append({"input_ids": encoded["input_ids"], "labels": labels})
    return rows


def papers(name):
    with (DATA / "scitldr" / name).open(encoding="utf-8") as file:
        return list(map(json.loads, file))


def scitldr(name, tokenizer):
    return [
        {"input_ids": tokenizer(PREFIX + " ".join(row["source"]), truncation=True, max_length=512)["input_ids"]}
        | {"labels": tokenizer(text_target=row["target"][0])["input_ids"]}
        for row in papers(name)
    ]


class Digits:
    """MNIST's, enlarged to a ViT's input."""

    def __init__(self, _):
        images, self.labels = (
            gzip.decompress((DATA / f"mnist/t10k-{name}-ubyte.gz").read_bytes())
            for name in ("images-idx3", "labels-idx1")
        )
        self.images = torch.frombuffer(bytearray(images[16:]), dtype=torch.uint8).view(-1, 1, 28, 28)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        pixels = (self.images[row] / 127.5 - 1).repeat_interleave(8, 1).repeat_interleave(8, 2).expand(3, -1, -1)
        return {"pixel_values": pixels, "label": self.labels[8 + row]}


MNIST = Data(Digits, "AutoModelForImageClassification", "default_data_collator", labels=10)
GSM8K = Data(gsm8k, "AutoModelForCausalLM", "DataCollatorForSeq2Seq")
AGENT = Data(agent, "AutoModelForCausalLM", "DataCollatorForSeq2Seq")
MRPC = Data(
    partial(mrpc, "train.tsv"),
    "AutoModelForSequenceClassification",
    "DataCollatorWithPadding",
    (DATA / "mrpc/train.tsv", "--text_columns", "#1 String", "#2 String", "--label_column", "Quality",
     "--max_seq_length", 128),
)  # fmt: skip
WNUT17 = Data(
    partial(wnut17, "train.conll"),
    "AutoModelForTokenClassification",
    "DataCollatorForTokenClassification",
    (DATA / "wnut17/train.conll",),
    len(TAGS),
)
SCITLDR = Data(
    partial(scitldr, "train.jsonl"),
    "AutoModelForSeq2SeqLM",
    "DataCollatorForSeq2Seq",
    (DATA / "scitldr/train.jsonl", "--source_prefix", PREFIX),
)
JOBS = {
    "smol": Job(SMOL, 8, GSM8K, 1),
    "agent": Job(SMOL, 8, AGENT, 1, layers=4, most_rows=2),
    "minilm": Job(MINILM, 16, MRPC, 5),
    "bert": Job("bert-base-cased", 16, MRPC, 1),
    "zero3": Job(SMOL, 8, GSM8K, 1, zero3_ranks=2),
    "tagging": Job(MINILM, 32, WNUT17, 4),
    "vit": Job("google/vit-base-patch16-224", 4, MNIST, 1),
    "t5": Job(T5, 8, SCITLDR, 1),
}
