"""A GPT-NeoX model over bytes, in pipeline stages with ZeRO-1."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import deepspeed
import torch
from deepspeed.pipe import LayerSpec, PipelineModule
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import GPTNeoXConfig
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXLayer, GPTNeoXRotaryEmbedding

import truestep

DEEPSPEED = {
    "train_batch_size": 16,
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 2e-3, "eps": 1e-6, "weight_decay": 0.1, "torch_adam": True}},
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 1_000_000},
}


class Block(GPTNeoXLayer):
    """One tensor in and one out, which is what passes between stages."""

    def __init__(self, config, index):
        super().__init__(config, index)
        self.rotary = GPTNeoXRotaryEmbedding(config)

    def forward(self, hidden):  # (batch, length, width)
        positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
        return super().forward(hidden, position_embeddings=self.rotary(hidden, positions))


def model_config(hparams):
    return GPTNeoXConfig(
        vocab_size=256,
        hidden_size=hparams["width"],
        intermediate_size=4 * hparams["width"],
        num_hidden_layers=hparams["layers"],
        num_attention_heads=4,
        hidden_dropout=hparams["dropout"],
        attn_implementation="sdpa",  # which is causal without a mask
    )


def language_reference():
    """The pages that Python's `help()` shows. They overlap, so each paragraph is taken once."""
    return "\n\n".join(dict.fromkeys(part for page in topics.values() for part in page.split("\n\n")))


def next_byte_loss(logits, labels):
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


class GPTNeoX(truestep.DeepSpeedTrial):
    def __init__(self, context):
        self.context, hparams = context, context.get_hparams()
        config, stages = model_config(hparams), hparams["stages"] or (1 if context.distributed.size % 2 else 2)
        layers = [  # specifications, so that each rank builds only its own stage
            LayerSpec(nn.Embedding, config.vocab_size, config.hidden_size),
            *(LayerSpec(Block, config, index) for index in range(config.num_hidden_layers)),
            LayerSpec(nn.LayerNorm, config.hidden_size),
            LayerSpec(nn.Linear, config.hidden_size, config.vocab_size, bias=False),
        ]
        # Each layer has its own seed, so the initial weights do not depend on the number of stages.
        model = PipelineModule(layers, stages, loss_fn=next_byte_loss, seed_layers=True, seed_fn=torch.manual_seed)
        self.engine = context.wrap_model_engine(deepspeed.initialize(model=model, config=DEEPSPEED)[0])
        text = Path(hparams["data"]).read_bytes() if hparams["data"] else language_reference().encode()
        rows = (
            torch.frombuffer(bytearray(text), dtype=torch.uint8)
            .long()
            .unfold(0, hparams["length"] + 1, hparams["length"])
        )
        held_out = DEEPSPEED["train_batch_size"] * min(len(rows) // 160 + 1, 8)
        self.training_rows, self.validation_rows = rows[:-held_out], rows[-held_out:]

    def loader(self, rows, shuffle):
        pairs = torch.utils.data.TensorDataset(rows[:, :-1], rows[:, 1:])  # for the first stage, and for the last
        size = self.context.get_train_micro_batch_size_per_gpu()
        return truestep.DataLoader(pairs, batch_size=size, shuffle=shuffle, drop_last=True)

    def build_training_data_loader(self):
        return self.loader(self.training_rows, shuffle=True)

    def build_validation_data_loader(self):
        return self.loader(self.validation_rows, shuffle=False)

    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        return self.engine.train_batch(dataloader_iter)

    def evaluate_batch(self, dataloader_iter, batch_idx):
        return {"loss": self.engine.eval_batch(dataloader_iter)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a text file (default: Python's language reference)")
    parser.add_argument("--output_dir", default="runs/gpt-neox")
    parser.add_argument("--batches", type=int, default=300, help="in all: raise it to resume")
    parser.add_argument("--stages", type=int, help="default: 2, or 1 on an odd number of ranks")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--dropout", type=float, default=0.1)
    args = parser.parse_args(argv)
    with truestep.init(output_dir=args.output_dir, hparams=vars(args)) as context:
        if args.stages and context.distributed.size % args.stages:
            parser.error(f"{args.stages} stages need as many ranks: truestep launch --num_processes {args.stages} ...")
        period = truestep.Batch(100)
        trainer = truestep.Trainer(GPTNeoX(context), context)
        trainer.fit(max_length=truestep.Batch(args.batches), validation_period=period, checkpoint_period=period)


if __name__ == "__main__":
    main()
