"""A user's own Trial, with `truestep.packed_loss`."""

import pytest
import torch
import transformers

import truestep
from tests.support.models import make_tokenizer, token_rows
from tests.support.ranks import run_ranks

ROWS = token_rows(8, longest=30)


def collate(rows):
    return dict(transformers.DataCollatorForSeq2Seq(make_tokenizer())([dict(row) for row in rows]))


class Tuning(truestep.Trial):
    def __init__(self, context, path):
        model = transformers.AutoModelForCausalLM.from_pretrained(path)
        self.engine = context.wrap(model, torch.optim.SGD(model.parameters(), 0.5))
        self.loss = truestep.packed_loss(self.engine, self.loss, collate(ROWS[3:6]))
        self.rows_seen, self.logits_seen = set(), set()
        model.model.layers[0].register_forward_hook(lambda _, inputs, __: self.rows_seen.add(len(inputs[0])))
        model.lm_head.register_forward_hook(lambda _, __, output: self.logits_seen.add(output.dim()))

    def train_data(self):
        return ROWS

    def collate(self, examples):
        return collate(examples)

    def weight(self, example):
        return sum(label != -100 for label in example["labels"][1:])

    def loss(self, model, batch):
        return model(**batch, num_items_in_batch=1).loss


def train(folder, path, layout):
    recipe = truestep.Recipe(global_batch_size=8, max_grad_norm=0)
    with truestep.init(
        output_dir=folder, recipe=recipe, layout=truestep.Layout(mixed_precision="no", **layout)
    ) as context:
        trial = Tuning(context, path)
        truestep.Trainer(trial, context).fit(truestep.Batch(2))
        return trial.engine.state_dict(), trial.rows_seen, trial.logits_seen


@pytest.mark.quick(cases=1)
@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout", [{"compile": "aot_eager"}, {"zero_stage": 3, "gradient_checkpointing": True}], ids=str
)
def test_a_trials_padded_batches_are_packed_and_its_steps_stay(tmp_path, tiny_model, layout):
    weights, rows, logits = run_ranks(2, train, tmp_path, tiny_model("mistral"), layout)[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("mistral"))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        model(**collate(ROWS)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights, model.state_dict(), rtol=1e-5, atol=1e-5)
    assert (rows, logits) == ({1}, {0})
