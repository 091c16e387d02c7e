"""llama.cpp's programs: where they are, and running them. Imports no torch."""

import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from truestep.errors import TruestepError, UsageError, require_extra

UNQUANTIZED = ("f32", "f16", "bf16")
_CONVERTER = "convert_hf_to_gguf.py"
_SECONDS = 3600  # for loading a model or answering a prompt, which on a CPU can be slow


class Refused(TruestepError):
    """The server has answered a request with an error."""


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    server: str
    quantizer: str | None

    @classmethod
    def find(cls, checkout: str | None, kind: str) -> Self:
        """Finds all that a file of this `kind` needs, before any work is done."""
        checkout = checkout or os.environ.get("TRUESTEP_LLAMA_CPP")
        if not checkout or not Path(checkout, _CONVERTER).is_file():
            raise UsageError(
                f"--format gguf needs llama.cpp's {_CONVERTER}{f', and {checkout} has none' if checkout else ''}. "
                "Run `git clone --depth 1 https://github.com/ggml-org/llama.cpp`, and give --llama_cpp llama.cpp."
            )
        require_extra("gguf", ["sentencepiece"], "llama.cpp's converter")
        places = os.pathsep.join([f"{checkout}/build/bin", f"{checkout}/bin", os.environ.get("PATH", "")])

        def program(name: str) -> str:
            if (found := shutil.which(name, path=places)) is None:
                raise UsageError(
                    f"--format gguf needs {name}, which is neither on the PATH nor built in {checkout}. Install it "
                    "with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`, or build that checkout."
                )
            return found

        quantizer = None if kind in UNQUANTIZED else program("llama-quantize")
        if quantizer:
            usage = subprocess.run([quantizer, "--help"], capture_output=True, text=True, check=False).stdout
            if (known := re.findall(r"^ *\d+ +or +(\w+)", usage.lower(), re.MULTILINE)) and kind not in known:
                raise UsageError(f"--quantize cannot be {kind}. Choose from: {', '.join(known)}.")
        return cls(Path(checkout, _CONVERTER), program("llama-server"), quantizer)

    def convert(self, folder: Path, file: Path, kind: str, name: str) -> None:
        _run([sys.executable, self.converter, folder, "--outfile", file, "--outtype", kind, f"--model-name={name}"])

    def drop_start_token(self, file: Path) -> None:
        """The converter follows the tokenizer, though a chat template may write no start token."""
        script = self.converter.parent / "gguf-py/gguf/scripts/gguf_set_metadata.py"
        _run([sys.executable, script, "--force", file, "tokenizer.ggml.add_bos_token", ""])  # any other text is true

    def quantize(self, source: Path, file: Path, kind: str) -> None:
        _run([str(self.quantizer), source, file, kind], named=0)

    @contextlib.contextmanager
    def serving(self, file: Path, capacity: int, options: Sequence[str] = ()) -> Iterator["Server"]:
        """The server listens on loopback, and takes only this process's key. Its cache does not round."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            server = Server(probe.getsockname()[1], secrets.token_hex())
        command = [self.server, "--model", str(file), "--host", "127.0.0.1", "--port", str(server.port), "--jinja"]
        command += ["--ctx-size", str(capacity), "--parallel", "1", "--flash-attn", "off", "-ctk", "f32", "-ctv", "f32"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        with tempfile.TemporaryFile() as log:
            given: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen([*command, *options], env=environment | {"LLAMA_API_KEY": server.key}, **given)
            try:
                deadline = time.monotonic() + _SECONDS
                while not server.is_ready():
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise Refused(f"llama-server cannot load it:\n{_last_lines(log.read())}")
                    time.sleep(0.05)
                yield server
            finally:
                process.kill()
                process.wait()


@dataclass(frozen=True)
class Server:
    port: int
    key: str

    def ask(self, path: str, **body: Any) -> Any:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        content = json.dumps(body, default=str).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", content, headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_SECONDS) as reply:
                return json.loads(reply.read().decode(errors="replace"))
        except urllib.error.HTTPError as error:
            raise Refused(f"llama-server answers with HTTP {error.code}: {_last_lines(error.read())}") from None
        except OSError as error:
            raise Refused(f"llama-server does not answer: {error}") from None

    def is_ready(self) -> bool:
        with contextlib.suppress(Refused):
            return bool(self.ask("/health"))
        return False


def _run(command: list[Any], named: int = 1) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if done.returncode:
        raise TruestepError(f"llama.cpp's {Path(command[named]).name} failed:\n{_last_lines(done.stdout)}")


def _last_lines(output: bytes) -> str:
    return "\n".join(output.decode(errors="replace").strip().splitlines()[-8:])[-1500:]
