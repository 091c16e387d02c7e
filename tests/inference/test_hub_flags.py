"""`--token` and `--cache_dir` reach the Hub's client, which reads them on import."""

import os
import subprocess
import sys

import pytest

# Ends the command where it would start to use the client, so that nothing is looked up.
UNTIL_THE_IMPORT = """
import os, sys
stdout = os.dup(1)
def watch(event, arguments):
    if event == "import" and arguments[0] in ("torch", "huggingface_hub"):
        os.write(stdout, f"{os.environ.get('HF_TOKEN')} {os.environ.get('HF_HUB_CACHE')}".encode())
        os._exit(0)
sys.addaudithook(watch)
from truestep.cli.main import main
main(sys.argv[1:])
"""


@pytest.mark.parametrize(
    "command",
    [
        "chat ./model",
        "generate --model_name_or_path ./model --prompt a",
        "predict --model_name_or_path ./model --input_file in.jsonl --output_file out.jsonl",
        "export ./model --output_dir new",
    ],
    ids=lambda command: command.split()[0],
)
def test_they_are_set_before_it_is_imported(tmp_path, command):
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n')
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    words = [sys.executable, "-c", UNTIL_THE_IMPORT, *command.split(), "--token", "made-up", "--cache_dir", "mine"]
    ended = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.stdout + ended.stderr == "made-up mine"
