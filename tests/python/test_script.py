"""A script without a main guard, which has imported the Hub's client before it gives a token and a cache."""

import http.server
import json
import os
import re
import subprocess
import sys
import threading

import pytest

from tests.support.jobs import read_steps
from tests.support.models import token_rows
from tests.support.reference import train_reference
from tests.tasks.test_saved_model import Hub

SCRIPT = """
import json, os, sys
import huggingface_hub.constants, truestep
from beside import Fails

print("the script starts")
flags, cache = json.loads(sys.argv[1]), huggingface_hub.constants.HF_HUB_CACHE
flags |= {"model": "team/model", "token": "made-up", "cache_dir": "cache"}
try:
    truestep.train(**flags, num_processes=2, zero_stage=2, save_steps=1, callbacks=[fails := Fails()])
except truestep.TruestepError as error:
    print("caught", error)
fails.is_on = False
result = truestep.train(**flags, callbacks=[fails])
assert huggingface_hub.constants.HF_HUB_CACHE == cache and "HF_TOKEN" not in os.environ
print(type(result.model).__name__, result.metrics["step"])
"""
BESIDE = """
import truestep

class Fails(truestep.Callback):
    is_on = True

    def on_checkpoint(self, context, path):
        if self.is_on:
            raise ZeroDivisionError("in the callback")
"""


class PrivateHub(Hub):
    def do_HEAD(self):
        if self.headers["Authorization"] != "Bearer made-up":
            self.path = "/another/model"
        super().do_HEAD()

    do_GET = do_HEAD


def test_ranks_start_and_fail_and_a_second_call_resumes(tmp_path, tiny_model, flags):
    folder, rows = tiny_model("llama"), token_rows(15)
    (tmp_path / "code").mkdir()
    for name, code in (("script", SCRIPT), ("beside", BESIDE)):
        (tmp_path / "code" / f"{name}.py").write_text(code)
    environment = {name: value for name, value in os.environ.items() if not re.match("hf_|.*_proxy", name.lower())}
    arguments = json.dumps(flags | {"train_data": rows, "max_steps": 4}, default=str)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), PrivateHub) as server:
        server.folders = {"a" * 40: folder}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        command = [sys.executable, "code/script.py", arguments]
        ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        server.shutdown()
    said = ended.stdout + ended.stderr
    assert ended.returncode == 0 and ended.stdout.endswith("LlamaForCausalLM 4\n"), said
    assert said.count("the script starts") == said.count("ZeroDivisionError: in the callback") == 1, said
    assert "caught Error on rank" in said and "Resuming from" in said
    assert (tmp_path / "cache/models--team--model").exists() and not (tmp_path / "home/hub").exists()
    expected = train_reference(folder, rows, rows, batch=7, steps=4, optimizer="sgd")
    assert [line["loss"] for line in read_steps(flags["output_dir"])] == pytest.approx(expected.losses, rel=1e-5)
