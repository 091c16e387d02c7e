"""Where curves go: `--report_to`. Only the chief has trackers."""

import contextlib
import importlib.util
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Protocol

from truestep.config.record import flattened, settings_in
from truestep.config.urls import without_secrets
from truestep.errors import UsageError
from truestep.loop.record.folder import RunFolder
from truestep.loop.record.own_files import TENSORBOARD
from truestep.patching import patched


class Tracker(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: RunFolder, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        before = folder.files.find([f"{TENSORBOARD}/*"])
        # Hides the points that a stopped run drew after its checkpoint.
        self._writer = SummaryWriter(str(folder.path / TENSORBOARD), purge_step=step + 1 if step else None)
        made = [f"{TENSORBOARD}/{path.name}" for path in folder.files.find([f"{TENSORBOARD}/*"]) if path not in before]
        folder.update_record(files=[*folder.record["files"], *made])

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(_tag(name), value, step)

    def close(self) -> None:
        self._writer.close()


class WandB:
    remedy = "Run `wandb login`, set WANDB_MODE=offline"
    _STEP = "train/global_step"

    def __init__(self, folder: RunFolder, earlier_id: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._folder, self._is_own = folder, wandb.run is None
        self._run: Any = wandb.run or wandb.init(
            id=os.environ.get("WANDB_RUN_ID") or earlier_id,
            resume=os.environ.get("WANDB_RESUME") or ("allow" if earlier_id else None),  # type: ignore[arg-type]
            name=os.environ.get("WANDB_NAME") or folder.path.resolve().name,
            project=os.environ.get("WANDB_PROJECT") or "truestep",
            dir=os.environ.get("WANDB_DIR") or folder.path,
            # Capturing the terminal would garble the progress bar, and upload it.
            settings={"console": os.environ.get("WANDB_CONSOLE", "off"), "quiet": True},
        )
        self.id = self._run.id
        self.place = f"offline, in {self._run.settings.sync_dir}" if self._run.offline else f"at {self._run.url}"
        self._run.config.update(settings_in(folder.record), allow_val_change=True)
        # wandb's own step cannot go back, as that of a killed run does when it resumes.
        for section in ("train/*", "eval/*"):
            self._run.define_metric(section, step_metric=self._STEP)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({_tag(name): value for name, value in values.items()} | {self._STEP: step})

    def close(self) -> None:
        if self._is_own:
            self._run.finish(exit_code=int(self._folder.record["status"] in ("running", "failed")))


class MLflow:
    remedy = "Check MLFLOW_TRACKING_URI"

    def __init__(self, folder: RunFolder, earlier_id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._folder, self._client, active = folder, mlflow.MlflowClient(), mlflow.active_run()
        self._is_own = active is None
        asked = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        run = self._client.get_run(asked) if asked else self._find(earlier_id) or self._create()
        self.id = run.info.run_id
        self.place = f"as run {self.id} of experiment {run.info.experiment_id}"
        self._client.update_run(self.id, status="RUNNING")
        # A parameter cannot change, so what a resume has changed becomes a tag.
        known, entities = run.data.params, mlflow.entities
        settings = {_mlflow_name(name): text[:6000] for name, text in flattened(settings_in(folder.record))}
        params = [entities.Param(name, text) for name, text in settings.items() if name not in known]
        changed = [name for name, text in settings.items() if known.get(name, text) != text]
        tags = [entities.RunTag(f"resumed.{name}", settings[name]) for name in changed]
        self._client.log_batch(self.id, params=params, tags=tags)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        self._client.log_batch(self.id, [Metric(_mlflow_name(_tag(name)), values[name], now, step) for name in values])

    def close(self) -> None:
        if self._is_own:
            status = {"finished": "FINISHED", "stopped": "KILLED"}.get(self._folder.record["status"], "FAILED")
            self._client.set_terminated(self.id, status)

    def _find(self, run_id: str | None) -> Any:
        """The earlier run, or None if it was deleted or is in another store."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _create(self) -> Any:
        if not (experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "truestep"
            experiment = self._client.get_experiment_by_name(name)
            experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name)
        return self._client.create_run(experiment_id, run_name=self._folder.path.resolve().name)


_SERVICES: dict[str, type[WandB | MLflow]] = {"wandb": WandB, "mlflow": MLflow}


class Service:
    """A tracker from an extra. A failure at the start refuses the run, and a later one never ends it."""

    def __init__(self, name: str, folder: RunFolder, notify: Callable[[str], None]) -> None:
        self._name, self._notify, self._has_failed = name, notify, False
        kind, ids = _SERVICES[name], folder.record["trackers"]
        try:
            # wandb copies the command line into a run as it starts one, and has no setting to stop that.
            with patched(sys, "argv", without_secrets(sys.argv)):
                self._tracker = kind(folder, ids.get(name))
        except Exception as error:
            raise UsageError(
                f"{name} could not start: {str(error).rstrip('.')}. {kind.remedy}, or drop it from --report_to."
            ) from error
        folder.update_record(trackers=ids | {name: self._tracker.id})
        notify(f"{name} tracks this run {self._tracker.place}.")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if not self._has_failed:  # each try at a lost server would hold up the ranks for minutes
            with self._surviving():
                self._tracker.log(step, values)

    def close(self) -> None:
        with self._surviving():
            self._tracker.close()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                self._notify(f"Warning: {self._name} failed, and gets no more points. metrics.jsonl has all. {error}")
            self._has_failed = True


def chosen_trackers(names: Collection[str]) -> list[str]:
    """The trackers to open. `all` stands for those that are installed."""
    choices = ("none", "all", "tensorboard", *_SERVICES)
    for name in names:
        if name not in choices:
            raise UsageError(f"--report_to cannot be {name!r}. Choose from: {', '.join(choices)}.")
        if name in _SERVICES and not _is_installed(name):
            raise UsageError(f"--report_to {name} needs an extra. In truestep's folder, run: pip install '.[{name}]'")
    return ["tensorboard", *filter(_is_installed, _SERVICES)] if "all" in names else list(names)


def _is_installed(name: str) -> bool:
    """A folder of wandb's logs passes for a package, but has no origin."""
    return bool(getattr(importlib.util.find_spec(name), "origin", None))


def open_trackers(names: Iterable[str], folder: RunFolder, step: int, notify: Callable[[str], None]) -> list[Tracker]:
    """Opens the trackers on the chief. Every rank calls this, to learn of a refusal. The run resumes from `step`."""
    trackers: list[Tracker] = []

    def open_all() -> None:
        with contextlib.ExitStack() as opened:
            for name in dict.fromkeys(name for name in names if name != "none"):
                trackers.append(Service(name, folder, notify) if name in _SERVICES else TensorBoard(folder, step))
                opened.callback(trackers[-1].close)
            opened.pop_all()

    folder.on_chief(open_all)
    return trackers


def _tag(name: str) -> str:
    return name.replace("eval_", "eval/", 1) if name.startswith("eval_") else f"train/{name}"


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)[:240]
