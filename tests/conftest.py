import os
import tempfile
from pathlib import Path

import pytest

# Set before torch is imported, here or in a rank.
if os.environ.get("TRUESTEP_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRUESTEP_CACHE", str(Path(tempfile.gettempdir(), f"truestep-tests-{os.getuid()}")))
# The ranks' fork server imports `tests`, also after a test has changed directory.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("llama")` is the folder of a tiny random model with its tokenizer."""
    from tests.support.models import save_tiny_model

    root = tmp_path_factory.mktemp("models")

    def folder(architecture, *, labels=None, **changes):
        path = root / "-".join(map(str, [architecture, labels, *changes.items()])).translate(
            str.maketrans("", "", " '(),")
        )
        if not path.exists():
            save_tiny_model(path, architecture, labels=labels, **changes)
        return path

    return folder


def pytest_runtest_setup(item):
    if os.environ.get("TRUESTEP_TEST_DEVICE") == "cuda":
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
