"""A DCGAN on handwritten digits: two DeepSpeed engines in one DeepSpeedTrial."""

import argparse
import gzip
from pathlib import Path

import deepspeed
import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import interpolate, pad, softplus

import truestep

NOISE = 64
GRID = 8
DEEPSPEED = {
    "train_batch_size": 64,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0,
    "optimizer": {"type": "Adam", "params": {"lr": 5e-4, "betas": [0.5, 0.999], "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1_000_000},
}


def generator(width):
    return nn.Sequential(
        nn.Unflatten(1, (NOISE, 1, 1)),
        nn.ConvTranspose2d(NOISE, 2 * width, 7, bias=False),  # 7 x 7
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False),  # 14 x 14
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.ConvTranspose2d(width, 1, 4, 2, 1),  # 28 x 28
        nn.Tanh(),
    )


def discriminator(width):
    return nn.Sequential(
        nn.Conv2d(1, width, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, 2 * width, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(2 * width, 1, 7),
        nn.Flatten(0),
    )


def bundled_digits():
    """scikit-learn's 1,797 digits, enlarged from 8 x 8, framed as MNIST's are, and scaled to [-1, 1]."""
    images = torch.tensor(load_digits().images, dtype=torch.float32)[:, None]  # from 0 to 16
    return pad(interpolate(images, size=20, mode="bilinear"), (4, 4, 4, 4)) / 8 - 1


def read_mnist(folder):
    """The largest of MNIST's image files in `folder`, scaled to [-1, 1]."""
    files = [path for path in Path(folder).glob("*images*ubyte*") if path.is_file()]
    if not files:
        raise SystemExit(f"{folder} holds no MNIST images. Give --data a folder with train-images-idx3-ubyte.gz.")
    path = max(files, key=lambda path: path.stat().st_size)
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return torch.tensor(np.frombuffer(content, np.uint8, offset=16)).view(-1, 1, 28, 28) / 127.5 - 1


class DCGAN(truestep.DeepSpeedTrial):
    def __init__(self, context):
        self.context, width = context, context.get_hparam("width")
        self.generator, self.discriminator = (
            context.wrap_model_engine(deepspeed.initialize(model=build(width), config=DEEPSPEED)[0])
            for build in (generator, discriminator)
        )

    def build_training_data_loader(self):
        folder, size = self.context.get_hparam("data"), self.context.get_train_micro_batch_size_per_gpu()
        images = read_mnist(folder) if folder else bundled_digits()
        return truestep.DataLoader(images, batch_size=size, shuffle=True, drop_last=True)

    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        real = self.context.to_device(next(dataloader_iter))
        fake = self.generator(torch.randn(len(real), NOISE, device=real.device))

        real_scores, fake_scores = self.discriminator(torch.cat([real, fake.detach()])).chunk(2)
        discriminator_loss = softplus(-real_scores).mean() + softplus(fake_scores).mean()
        self.discriminator.backward(discriminator_loss)

        # Frozen, and called as a plain module, so that the generator's loss leaves no gradient in it.
        self.discriminator.requires_grad_(False)
        generator_loss = softplus(-self.discriminator.module(fake)).mean()
        self.generator.backward(generator_loss)
        self.discriminator.requires_grad_(True)

        self.discriminator.step()
        self.generator.step()
        losses = {"generator_loss": generator_loss, "discriminator_loss": discriminator_loss}
        return losses | {"loss": generator_loss + discriminator_loss}

    def build_callbacks(self):
        return {"samples": Samples(self.context, self.generator)}


class Samples(truestep.PyTorchCallback):
    """At each report, draws a grid from the same noise."""

    def __init__(self, context, generator):
        self.context, self.generator = context, generator
        self.noise = torch.randn(GRID**2, NOISE, generator=torch.Generator().manual_seed(0)).to(context.device)

    @torch.no_grad()
    def on_training_workload_end(self, avg_metrics, batch_metrics):
        context = self.context
        self.generator.eval()  # or these images would enter BatchNorm's statistics
        images = self.generator(self.noise).cpu()
        self.generator.train()
        if context.distributed.rank == 0:
            grid = ((images + 1) * 127.5).byte().view(GRID, GRID, 28, 28).transpose(1, 2).reshape(GRID * 28, -1)
            Image.fromarray(grid.numpy()).save(context.output_dir / f"samples-{context.step}.png")
            context.get_tensorboard_writer().add_image("samples", grid, context.step, dataformats="HW")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with MNIST's image files (default: scikit-learn's digits)")
    parser.add_argument("--output_dir", default="runs/dcgan")
    parser.add_argument("--batches", type=int, default=1500, help="in all: raise it to resume")
    parser.add_argument("--width", type=int, default=32)
    args = parser.parse_args(argv)
    with truestep.init(output_dir=args.output_dir, hparams={"data": args.data, "width": args.width}) as context:
        period = truestep.Batch(250)
        trainer = truestep.Trainer(DCGAN(context), context)
        trainer.fit(max_length=truestep.Batch(args.batches), reporting_period=period, checkpoint_period=period)


if __name__ == "__main__":
    main()
