"""The jobs behind the frozen runs. They use released names only, and must never change."""

import csv
import json
from pathlib import Path

import deepspeed
import torch
import transformers
from torch import nn

import truestep
import truestep.hf
from truestep.cli.main import main

COMMON = "--global_batch_size 4 --learning_rate 0.003 --adam_epsilon 1e-4 --weight_decay 0.1 --warmup_steps 2"
COMMON += " --max_steps 8 --compile off --mixed_precision no --report_to none --save_total_limit 1"
COMMANDS = {
    "classifier": "--model_name_or_path bert --train_file reviews.csv --validation_file held-out.csv --zero_stage 2 "
    "--eval_steps 2 --metric_for_best_model loss --load_best_model_at_end",
    "chat-lora": "--model_name_or_path llama --train_file chat.jsonl --validation_file chat.jsonl --lora_r 2",
    "causal-lm": "--model_name_or_path llama --train_file text.txt --max_seq_length 16 --lr_scheduler_type cosine",
    "dpo": "--model_name_or_path llama --train_file pairs.jsonl --validation_file pairs.jsonl --eval_steps 4",
    "tagging": "--model_name_or_path bert --train_file tags.jsonl --validation_file tags.jsonl",
    "embeddings": "--model_name_or_path bert --train_file anchors.jsonl --per_device_train_batch_size 2",
    "qlora": "--model_name_or_path wide-llama --train_file prompts.jsonl --lora_r 1 --load_in_4bit",
    "muon": "--model_name_or_path llama --train_file prompts.jsonl --optim muon --zero_stage 2",
    "shared-prefixes": "--model_name_or_path llama --train_file prompts.jsonl --micro_batch_tokens 48",
    # Its prompts share a prefix too, which dropout keeps from being computed once.
    "dropout": "--model_name_or_path llama --train_file prompts.jsonl --lora_r 2 --lora_dropout 0.3",
}
RANKS = {"classifier": 2, "early-stopping": 2, "chat-lora": 1, "causal-lm": 1, "deepspeed-trial": 2}
RANKS |= {"muon": 2} | dict.fromkeys(["dpo", "tagging", "embeddings", "qlora", "shared-prefixes", "dropout", "trainer-script"], 1)


class Reviews(truestep.Trial):
    def __init__(self, context):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
        model = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
        context.wrap(model, context.recipe_optimizer, context.recipe_scheduler)

    def rows(self, name):
        with Path(name).open(newline="") as file:
            return [(row["text"], ["bad", "fine", "good"].index(row["label"])) for row in csv.DictReader(file)]

    def train_data(self):
        return self.rows("reviews.csv")

    def eval_data(self):
        return self.rows("held-out.csv")

    def collate(self, examples):
        texts, labels = zip(*examples, strict=True)
        return dict(self.tokenizer(list(texts), padding=True, return_tensors="pt")), torch.tensor(labels)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(**batch[0]).logits, batch[1], reduction="sum")


class Batches(truestep.PyTorchCallback):
    seen = 0

    def on_training_workload_end(self, avg_metrics, batch_metrics):
        self.seen += len(batch_metrics)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state_dict):
        self.seen = state_dict["seen"]


class Sines(truestep.DeepSpeedTrial):
    def __init__(self, context):
        self.context, self.batches = context, Batches()
        model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
        config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 1.0}
        config |= {"zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}}
        config |= {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 6, "warmup_max_lr": 0.02}}}
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        self.engine = context.wrap_model_engine(engine)

    def loader(self, count, **options):
        inputs = torch.arange(count * 5.0).view(count, 5).cos()
        return truestep.DataLoader(torch.utils.data.TensorDataset(inputs, inputs[:, :3].sin()), 2, **options)

    def build_training_data_loader(self):
        return self.loader(24, shuffle=True)

    def build_validation_data_loader(self):
        return self.loader(8)

    def build_callbacks(self):
        return {"batches": self.batches}

    def loss(self, batches):
        inputs, targets = self.context.to_device(next(batches))
        return nn.functional.mse_loss(self.engine(inputs), targets)

    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        self.engine.backward(loss := self.loss(dataloader_iter))
        self.engine.step()
        return {"loss": loss, "reported": self.batches.seen}

    def evaluate_batch(self, dataloader_iter, batch_idx):
        return {"loss": self.loss(dataloader_iter)}


def trainer_script(output_dir):
    steps = {"max_steps": 8, "per_device_train_batch_size": 4, "eval_strategy": "steps", "eval_steps": 4}
    recipe = {"learning_rate": 0.003, "adam_epsilon": 1e-4, "weight_decay": 0.1, "warmup_steps": 2}
    args = transformers.TrainingArguments(output_dir, logging_steps=2, save_total_limit=1, use_cpu=True, **steps | recipe)
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
    lines = map(json.loads, Path("anchors.jsonl").read_text().splitlines())
    rows = [dict(tokenizer(line["anchor"]), label=index % 3) for index, line in enumerate(lines)]
    trainer = truestep.hf.Trainer(model, args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=any(Path(output_dir).glob("checkpoint-*")))
    trainer.save_model()
    return 0


def run(name, output_dir):
    """On each rank, in the folder of the inputs."""
    if name == "trainer-script":
        return trainer_script(output_dir)
    if name in COMMANDS:
        return main(["train", *COMMON.split(), *COMMANDS[name].split(), "--output_dir", output_dir])
    options = {"validation_period": truestep.Batch(1), "reporting_period": truestep.Batch(1), "save_total_limit": 1}
    if name == "deepspeed-trial":
        with truestep.init(output_dir=output_dir, report_to="none") as context:
            truestep.Trainer(Sines(context), context).fit(truestep.Batch(8), **options)
        return 0
    recipe = truestep.Recipe(global_batch_size=4, learning_rate=0.003, adam_epsilon=1e-4)
    layout = truestep.Layout(zero_stage=2, compile="off", mixed_precision="no")
    with truestep.init(output_dir=output_dir, recipe=recipe, layout=layout, report_to="none") as context:
        callbacks = [truestep.EarlyStopping(patience=6, min_delta=0.1)]
        truestep.Trainer(Reviews(context), context, callbacks).fit(truestep.Batch(20), **options)
    return 0
