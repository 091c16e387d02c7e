"""The example notebook on a real kernel, and then that kernel's interrupt."""

import asyncio
import os
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support.jobs import read_json, read_steps
from tests.support.models import make_tokenizer, save_tiny_model

NOTEBOOK = Path(__file__).parents[2] / "examples/notebook.ipynb"
ENDLESS = """
class Announce(truestep.Callback):
    def on_step(self, context, metrics):
        if metrics["step"] in (2, first + 2):
            print("under <way>")

first = {first}
truestep.train(model=MODEL, train_data=tickets, output_dir="endless", max_steps=10**6, global_batch_size=2,
               compile="off", num_processes={ranks}, callbacks=[Announce()])
"""
TRIAL = """
import torch

class Line(truestep.Trial):
    def __init__(self, context):
        context.wrap(torch.nn.Linear(1, 1), context.recipe_optimizer)
    def train_data(self):
        return torch.ones(8, 1)
    def loss(self, model, batch):
        return model(batch).square().sum()

with truestep.init(output_dir="line", layout=truestep.Layout(compile="off"), report_to=[]) as context:
    truestep.Trainer(Line(context), context).fit(truestep.Batch(3))
"""


class Client(nbclient.NotebookClient):
    def process_message(self, message, *arguments):
        if "under <way>" in message["content"].get("text", ""):
            asyncio.ensure_future(self.km.interrupt_kernel())  # noqa: RUF006
        return super().process_message(message, *arguments)


def shown(cell, form):
    return [output["data"][form] for output in cell.outputs if form in output.get("data", {})]


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """What runs a further cell, the notebook's own once they have run, and their folder."""
    folder, notebook = tmp_path_factory.mktemp("notebook"), nbformat.read(NOTEBOOK, 4)
    words = sorted(set(re.findall(r"\w+", notebook.cells[1].source)))
    # A folder wins over the Hub's name.
    tiny = save_tiny_model(folder / "sentence-transformers/all-MiniLM-L6-v2", "bert", head=False, vocab_size=300)
    (tokenizer := make_tokenizer(encoder=True)).add_tokens(words)
    tokenizer.save_pretrained(tiny)
    client = Client(notebook, timeout=600, startup_timeout=300, resources={"metadata": {"path": folder}})
    environment = os.environ | {"ACCELERATE_DYNAMO_BACKEND": "no", "IPYTHONDIR": str(folder / ".ipython")}

    def run(source):
        notebook.cells.append(nbformat.v4.new_code_cell(source, metadata={"tags": ["raises-exception"]}))
        return client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1)

    client.reset_execution_trackers()
    with client.setup_kernel(env=environment):
        cells = [client.execute_cell(cell, index) for index, cell in enumerate(notebook.cells)]
        yield run, [cell for cell in cells if cell.cell_type == "code"], folder


def test_the_notebook_runs_with_a_bar_on_one_process_and_on_two(kernel):
    run, (_, alone, _, on_two), folder = kernel
    for cell, name, ranks in ((alone, "tickets", "1 rank on"), (on_two, "tickets-frozen", "2 ranks on")):
        steps = read_steps(folder / "runs" / name)
        (bar,) = [form for form in shown(cell, "text/html") if "<progress" in form]
        assert f'value="{len(steps)}" max="{len(steps)}"' in bar
        assert ranks in printed(cell) and "eval_f1_micro" in printed(cell) and "\x1b[?" not in printed(cell)
    assert shown(run("list(losses.by_step.values())[-1]"), "text/plain") == [repr(steps[-1]["loss"])]


def test_an_interrupt_saves_and_the_cell_resumes_on_other_processes(kernel):
    run, _, folder = kernel
    step = 0
    for ranks in (1, 2):
        cell = run(ENDLESS.format(first=step, ranks=ranks))
        assert not step or f"checkpoint-{step}" in printed(cell)
        step, error = read_steps(folder / "endless")[-1]["step"], cell.outputs[-1]
        assert error["ename"] == "KeyboardInterrupt" and f"at step {step}, and saved" in error["evalue"]
        assert read_json(folder / "endless/run.json")["status"] == "stopped"
    assert [line["step"] for line in read_steps(folder / "endless")] == list(range(1, step + 1))


def test_a_script_in_a_cell_has_the_bar_too(kernel):
    (bar,) = shown(kernel[0](TRIAL), "text/html")
    assert 'value="3" max="3"' in bar
