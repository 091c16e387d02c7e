"""Checks and times the CUDA path on this machine. It needs no network, no data and no installed truestep.

Each stage takes under eight minutes, and a failed one does not stop the rest. DIR gets summary.md, results.jsonl and
log.txt as they come. To run a few stages at a time, give --stages and the same DIR.
"""

import argparse
import collections
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 460
NEEDED = (
    "deepspeed",
    "pydantic",
    "hjson",
    "chardet",
    "lazy_loader",
)  # what `make gpu-wheels` brings, and every stage imports
# The most telling first. A stage is the gpu-marked tests in some files, or a job of benchmarks/gpu.py.
STAGES = {
    "kernels": ["tests/models", "tests/inference/test_graphs.py", "tests/engines/test_device.py"],
    "llama": None,
    "exactness": ["tests/tasks"],
    "decoding": None,
    "agent": None,
    "bert": None,
    "lora": None,
    "engines": ["tests/engines/test_step.py", "tests/checkpoint", "tests/loop"],
    "rest": ["tests"],  # inference, verify, and all that no stage above names
}


class Results:
    """Appends to results.jsonl, and keeps summary.md up to date with each stage's latest attempt."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.path = folder, folder / "results.jsonl"

    def add(self, stage: str, **fields: object) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"stage": stage, **fields}) + "\n")
        (self.folder / "summary.md").write_text("\n\n".join(map(self.section, self.stages())) + "\n")

    def stages(self) -> dict[str, list[dict]]:
        stages: dict[str, list[dict]] = {}
        for line in map(json.loads, self.path.read_text().splitlines()):
            stages[line["stage"]] = [*([] if line.get("status") == "started" else stages.get(line["stage"], [])), line]
        return stages

    def section(self, stage: str) -> str:
        lines = self.stages()[stage]
        status = [line for line in lines if "status" in line][-1]
        text = [f"## {stage}: {status['status']}" + (f" in {status['seconds']} s" if "seconds" in status else ""), ""]
        if tests := [line for line in lines if "test" in line]:
            counts = collections.Counter(line["outcome"] for line in tests)
            text += [", ".join(f"{count} {outcome}" for outcome, count in counts.items())]
            text += [f"- {t['outcome']}: `{t['test']}`: {t['reason']}" for t in tests if t["outcome"] != "passed"]
        for figures in (line["figures"] for line in lines if "figures" in line):
            shown = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in figures.items()}
            text += ["- " + ", ".join(f"{name}: {value}" for name, value in shown.items() if value is not None)]
        return "\n".join(text)


def set_up(options: argparse.Namespace, scratch: Path) -> None:
    """Before anything imports torch."""
    paths = [str(ROOT / "src"), str(ROOT)]
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        if not (wheels := sorted(options.wheels.glob("*.whl"))):
            sys.exit(f"{missing[0]} is missing. Run `make gpu-wheels` where there is a network, and bring its folder.")
        install = ["pip", "install", "--quiet", "--no-index", "--no-deps", "--target", scratch / "site", *wheels]
        subprocess.run([sys.executable, "-m", *install], check=True)
        paths.append(str(scratch / "site"))
    sys.path[:0] = paths
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), HF_HUB_OFFLINE="1", TRUESTEP_TEST_DEVICE=options.device)
    os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", TOKENIZERS_PARALLELISM="false")
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # a padded peer nearly fills 80 GB
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def run_tests(stage: str, options: argparse.Namespace, results: Results, seconds: float) -> bool:
    earlier = [path for paths in STAGES.values() for path in paths or () if stage == "rest" and path != "tests"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
    # The other files may import what this machine lacks.
    unmarked = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" not in path.read_text(encoding="utf-8")]
    command += [*STAGES[stage], *(f"--ignore={path}" for path in (*earlier, *unmarked))]
    command += ["--results", str(results.path), "--stage", stage]
    # A test starts up to three ranks. Each of Inductor's pools would else take all cores.
    command += ["--sample"] if options.small else ["-n", str(min(max(len(os.sched_getaffinity(0)) // 2, 2), 8))]
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with (results.folder / "log.txt").open("a") as log:
        tests = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        return tests.wait(seconds) == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(tests.pid, signal.SIGKILL)


def run_benchmark(stage: str, options: argparse.Namespace, results: Results, seconds: float) -> bool:
    from benchmarks import gpu

    with tempfile.TemporaryDirectory() as folder, (results.folder / "log.txt").open("a", buffering=1) as log:
        for figures in gpu.compare(stage, Path(folder), options.small, seconds, log):
            results.add(stage, figures=figures)
    return "error" not in figures  # the last are the verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="A rehearsal: tiny models, and one test of each file.")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help="Used if the machine lacks a package.")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="For all stages together.")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the tests' processes are ended too
    results, failed = Results(options.out.resolve()), []
    with tempfile.TemporaryDirectory() as scratch:
        set_up(options, Path(scratch))
        from benchmarks import gpu

        machine = gpu.describe_machine()
        if options.device == "cuda" and not machine["gpus"]:
            sys.exit("torch sees no GPU here. To rehearse without one, give --device cpu --small.")
        results.add("machine", status="started")
        results.add("machine", status="rehearsal" if options.small else options.device, figures=machine)
        for stage in options.stages:
            results.add(stage, status="started")
            started = time.monotonic()
            try:
                if (seconds := min(STAGE_SECONDS, deadline - started)) < 30:
                    raise subprocess.TimeoutExpired(stage, seconds)
                run = run_tests if STAGES[stage] else run_benchmark
                status = "passed" if run(stage, options, results, seconds) else "failed"
            except subprocess.TimeoutExpired:
                status = "out of time"
            except Exception:
                traceback.print_exc()
                status = "failed"
            results.add(stage, status=status, seconds=round(time.monotonic() - started))
            print(results.section(stage), end="\n\n", flush=True)
            failed += [stage] * (status != "passed")
    print(f"Failed: {', '.join(failed)}. The log is in {options.out}." if failed else "Every stage passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
