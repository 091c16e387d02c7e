"""Checks and times the CUDA path on this machine. It needs no network, no data and no installed truestep.

A call ends within nine minutes. The first gives a verdict on correctness, and the 1B Llama's speed and memory. Each
further call with the same DIR goes on where the last one stopped. DIR gets summary.md, results.jsonl and log.txt.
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
NEEDED = ("deepspeed", "pydantic", "hjson", "chardet", "lazy_loader", "bitsandbytes")  # `make gpu-wheels` brings them
# The most telling first. `sample` and `tests` are the tests marked gpu, and the others jobs of benchmarks/gpu.py.
STAGES = ("sample", "llama", "8b", "tests", "decoding", "agent", "bert", "lora")
SAMPLE = 2  # tests of each file
SAMPLE_SECONDS = 240  # so that the first call has time left for the Llama
UNFINISHED = "unfinished"


class Results:
    """Appends to results.jsonl, and keeps summary.md up to date."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.path = folder, folder / "results.jsonl"
        self.path.touch()

    def add(self, stage: str, **fields: object) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"stage": stage, **fields}) + "\n")
        stages = dict.fromkeys(line["stage"] for line in self.lines())
        (self.folder / "summary.md").write_text("\n\n".join(map(self.section, stages)) + "\n")

    def lines(self, stage: str | None = None) -> list[dict]:
        return [line for line in map(json.loads, self.path.read_text().splitlines()) if stage in (None, line["stage"])]

    def forget_failures(self) -> None:
        def failed(line: dict) -> bool:
            return "failed" in (line.get("outcome"), line.get("status")) or "error" in line.get("figures", {})

        self.path.write_text("".join(json.dumps(line) + "\n" for line in self.lines() if not failed(line)))

    def status(self, stage: str) -> str:
        return [UNFINISHED, *(line["status"] for line in self.lines(stage) if "status" in line)][-1]

    def figures(self, stage: str) -> dict[str, dict]:
        """The latest of each name."""
        return {line["name"]: line["figures"] for line in self.lines(stage) if "figures" in line}

    def failed_tests(self, stage: str) -> bool:
        return any(line.get("outcome") == "failed" for line in self.lines(stage))

    def section(self, stage: str) -> str:
        lines = self.lines(stage)
        text = [f"## {stage}: {self.status(stage)} after {sum(line.get('seconds', 0) for line in lines)} s", ""]
        if tests := [line for line in lines if "test" in line]:
            counts = collections.Counter(line["outcome"] for line in tests)
            text += [", ".join(f"{count} {outcome}" for outcome, count in counts.items())]
            text += [f"- {t['outcome']}: `{t['test']}`: {t['reason']}" for t in tests if t["outcome"] != "passed"]
        for name, figures in self.figures(stage).items():
            shown = {key: f"{value:.4g}" if isinstance(value, float) else value for key, value in figures.items()}
            text += [
                f"- **{name}**: " + ", ".join(f"{key} {value}" for key, value in shown.items() if value is not None)
            ]
        return "\n".join(text)


def set_up(options: argparse.Namespace, scratch: Path) -> None:
    """Before anything imports torch."""
    paths = [str(ROOT / "src"), str(ROOT)]
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        if not (wheels := sorted(options.wheels.glob("*.whl"))):
            sys.exit(f"{missing[0]} is missing. Run `make gpu-wheels` where there is a network, and bring its folder.")
        install = ["pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", scratch / "site"]
        subprocess.run([sys.executable, "-m", *install, *wheels], check=True)
        paths.append(str(scratch / "site"))
    sys.path[:0] = paths
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), HF_HUB_OFFLINE="1", TRUESTEP_TEST_DEVICE=options.device)
    os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", TOKENIZERS_PARALLELISM="false")
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # a padded peer nearly fills 80 GB
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def run_tests(stage: str, options: argparse.Namespace, results: Results, seconds: float) -> str:
    """Those that have no result yet."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
    # The other files may import what this machine lacks.
    command += [str(path) for path in sorted(ROOT.glob("tests/*/test_*.py")) if "mark.gpu" in path.read_text("utf-8")]
    command += ["--results", str(results.path), "--stage", stage]
    if options.small or stage == "sample":
        command += ["--sample", "1" if options.small else str(SAMPLE)]
    if not options.small:  # a test starts up to three ranks, which mostly wait
        command += ["-n", str(min(max(len(os.sched_getaffinity(0)) * 3 // 4, 2), 12)), "--maxschedchunk", "1"]
        seconds = min(seconds, SAMPLE_SECONDS) if stage == "sample" else seconds
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # each of its pools would take all cores
    with (results.folder / "log.txt").open("a") as log:
        tests = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        has_broken = tests.wait(seconds) not in (0, 5)  # 5 says that none was left
    except subprocess.TimeoutExpired:
        if stage == "tests" or not results.lines(stage):
            return UNFINISHED
        has_broken = False  # the sample is smaller then, and `tests` runs the others
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(tests.pid, signal.SIGKILL)
    return "failed" if has_broken or results.failed_tests(stage) else "passed"


def run_benchmark(stage: str, options: argparse.Namespace, results: Results, seconds: float) -> str:
    """The contenders that have no figures yet."""
    from benchmarks import gpu

    with tempfile.TemporaryDirectory() as folder, (results.folder / "log.txt").open("a", buffering=1) as log:
        for name, figures in gpu.compare(stage, Path(folder), options.small, seconds, log, results.figures(stage)):
            results.add(stage, name=name, figures=figures)
    found = results.figures(stage)
    if any(name not in found for name in gpu.CONTENDERS[stage]):
        return UNFINISHED
    return "failed" if gpu.has_failed(found) else "passed"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu-check", metavar="DIR")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--seconds", type=float, default=530, help="For this call. inf runs everything.")
    parser.add_argument("--retry", action="store_true", help="Also run again what has failed.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="A rehearsal: tiny models, and one test of each file.")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help="Used if the machine lacks a package.")
    return parser.parse_args()


def main() -> int:
    options = parse()
    deadline = time.monotonic() + options.seconds
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the tests' processes are ended too
    results = Results(options.out.resolve())
    if options.retry:
        results.forget_failures()
    with tempfile.TemporaryDirectory() as scratch:
        set_up(options, Path(scratch))
        from benchmarks import gpu

        machine = gpu.describe_machine()
        if options.device == "cuda" and not machine["gpus"]:
            sys.exit("torch sees no GPU here. To rehearse without one, give --device cpu --small.")
        kind = "rehearsal" if options.small else options.device
        if results.status("machine") not in (UNFINISHED, kind) or results.figures("machine") not in (
            {},
            {kind: machine},
        ):
            sys.exit(f"{options.out} holds the results of another machine, or of a rehearsal. Give another --out.")
        results.add("machine", status=kind, name=kind, figures=machine)
        for stage in options.stages:
            if results.status(stage) != UNFINISHED or (started := time.monotonic()) > deadline - 45:
                continue
            try:
                run = run_tests if stage in ("sample", "tests") else run_benchmark
                status = run(stage, options, results, min(deadline - started, 10**6))
            except Exception:
                traceback.print_exc()
                status = "failed"
            results.add(stage, status=status, seconds=round(time.monotonic() - started))
            print(results.section(stage), end="\n\n", flush=True)
    failed = [stage for stage in options.stages if results.status(stage) == "failed" or results.failed_tests(stage)]
    left = [stage for stage in options.stages if results.status(stage) == UNFINISHED]
    print(f"Failed: {', '.join(failed)}. The log is in {options.out}." if failed else "Nothing has failed.")
    print(f"To go on with {', '.join(left)}, run this again." if left else "Every stage has run.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
