"""Distils a frozen language model into its own first layers, with both sharded by ZeRO-3."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import truestep


def language_reference():
    """The pages that Python's `help()` shows. They overlap, so each paragraph is taken once."""
    return "\n\n".join(dict.fromkeys(part for page in topics.values() for part in page.split("\n\n")))


def load(name, layers=None):
    config = AutoConfig.from_pretrained(name, use_cache=False)
    if layers is not None:
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    return AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)


class Distillation(truestep.Trial):
    def __init__(self, context, args):
        # Factories, so that each model is loaded straight into shards. Without an optimizer, a model is frozen.
        context.wrap(lambda: load(args.teacher, args.layers), context.recipe_optimizer, context.recipe_scheduler)
        self.teacher = context.wrap(lambda: load(args.teacher), name="teacher")
        self.tokenizer = AutoTokenizer.from_pretrained(args.teacher)
        text = Path(args.data).read_text(encoding="utf-8") if args.data else language_reference()
        tokens = torch.tensor(self.tokenizer(text, verbose=False).input_ids)
        self.rows = tokens.unfold(0, args.length + 1, args.length)

    def train_data(self):
        return self.rows[:-16]

    def eval_data(self):
        return self.rows[-16:]

    def weight(self, example):
        return len(example) - 1  # so each term is a mean over the global batch's tokens

    def loss(self, model, batch):
        inputs, labels = batch[:, :-1], batch[:, 1:].flatten()
        with torch.no_grad():
            teacher = self.teacher(inputs).logits.flatten(0, 1).float().log_softmax(-1)
        student = model(inputs).logits.flatten(0, 1).float()
        return {
            "teacher": kl_div(student.log_softmax(-1), teacher, log_target=True, reduction="sum"),
            "text": 0.5 * cross_entropy(student, labels, reduction="sum"),
        }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", help="a text file (default: Python's language reference)")
    parser.add_argument("--output_dir", default="runs/distillation")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--layers", type=int, default=6, help="the student's")
    parser.add_argument("--length", type=int, default=64)
    args = parser.parse_args(argv)
    recipe = truestep.Recipe(global_batch_size=8, learning_rate=5e-4, max_steps=args.steps)
    layout = truestep.Layout(zero_stage=3, per_device_train_batch_size=4)
    with truestep.init(output_dir=args.output_dir, recipe=recipe, layout=layout) as context:
        trial = Distillation(context, args)
        truestep.Trainer(trial, context).fit(step_zero_validation=True, reporting_period=truestep.Batch(20))
        if context.distributed.rank == 0:
            trial.tokenizer.save_pretrained(context.output_dir)


if __name__ == "__main__":
    main()
