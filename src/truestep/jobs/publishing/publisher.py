"""What `truestep train` does with its final model: writes its card, and uploads both if asked to."""

import json
import os
import re
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

from truestep.checkpoint.files import replace_text
from truestep.config.job import RunSettings
from truestep.engines.agreement import on_chief
from truestep.errors import Interrupted, UsageError
from truestep.jobs.publishing import hub
from truestep.jobs.publishing.card import CARD, facts_of, is_card, is_unedited, model_card, scores_on_test_file
from truestep.loop import signals
from truestep.loop.state import LoopState
from truestep.models.adapters import adapter_in


class Publisher:
    """Every rank makes this before training, so that a repository which cannot be written costs no run."""

    def __init__(self, run: RunSettings, state: LoopState) -> None:
        self._state, self._folder, self._path = state, state.folder, state.folder.path / CARD
        again = "the same command again" + (", without --overwrite_output_dir," if run.overwrite_output_dir else "")
        self._retry = f"The model is safe in {state.folder.path}. Run {again} to upload it."
        self._repository: str | None = None
        if run.push_to_hub and not run.do_train:
            raise UsageError("--push_to_hub uploads what a run has trained. Add it to the command that trained.")
        if run.push_to_hub:
            name = run.hub_model_id or state.folder.path.resolve().name
            is_private = run.hub_private_repo is not False
            self._repository = self._folder.on_chief(lambda: hub.open_repository(name, is_private))
        self._has_begun = False
        self._folder.on_begin.append(self._on_begin)

    def _on_begin(self) -> None:
        self._has_begun = True
        self._folder.on_chief(self._remove_outdated_card)

    def publish(self, results: Mapping[str, Any]) -> None:
        card, record = self._folder.on_chief(lambda: self._write_card(results)), self._folder.record
        if (name := self._repository) is None:
            return
        if self._is_adapter and Path(base := self._state.description["base_model"]).is_dir() and not _on_the_hub(base):
            self._state.notice(
                f"Warning: the adapter's base model is the folder {base}, so the upload names none. "
                "For a model that loads anywhere, use `truestep export --merge`."
            )
        message = f"Upload the model of step {record['final_step']}"
        with self._state.display.waiting(f"uploading to {name}"):
            notices = self._wait_for(lambda: hub.upload(name, self._model_files(), card, message, self._retry))
        for notice in notices or ():
            self._state.notice(notice)

    @property
    def _is_adapter(self) -> bool:
        return adapter_in(self._folder.path) is not None

    def _present(self) -> bytes:
        return self._path.read_bytes() if self._path.is_file() and not self._path.is_symlink() else b""

    def _remove_outdated_card(self) -> None:
        if not self._folder.files.model and is_unedited(self._present()):  # its model has been removed
            self._path.unlink()

    def _write_card(self, results: Mapping[str, Any]) -> bytes:
        """Returns the card to upload, with the user's edits. Any other README.md is not the model's."""
        record, present = self._folder.record, self._present()
        scores = {**results, **scores_on_test_file(self._folder.path, record)}
        card = model_card(record, record["final_step"], scores, is_adapter=self._is_adapter)
        if os.path.lexists(self._path) and not is_unedited(present):
            whose = "has been edited" if is_card(present) else "is not truestep's"
            self._state.notice(f"{self._path} {whose}, so it is kept. For a new model card, move it and run again.")
            return present if is_card(present) else card
        # A run that an earlier release finished stays as it is, unless it has new scores.
        if "command" in record and (self._has_begun or facts_of(card) != facts_of(present)):
            replace_text(self._path, card.decode())
        return card

    def _model_files(self) -> dict[str, Path | bytes]:
        files = self._folder.files
        paths = (path for top in files.find(files.model) for path in (top, *top.rglob("*")))
        return {path.relative_to(self._folder.path).as_posix(): _for_others(path) for path in paths if path.is_file()}

    def _wait_for(self, work: Callable[[], list[str]]) -> list[str] | None:
        """The chief works in a thread while the ranks keep meeting, so none times out, and a signal is heeded."""
        ranks, outcome = self._state.ranks, futures.Future[list[str]]()

        def attempt() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        if ranks.is_chief:
            threading.Thread(target=attempt, daemon=True).start()  # an executor's thread would hold up the exit
        while True:
            futures.wait([outcome], timeout=0.2)
            is_done, number = ranks.max([outcome.done(), signals.received()])
            if is_done:
                return on_chief(ranks, outcome.result)
            if number:
                raise Interrupted(f"The upload was stopped. {self._retry}", int(number))


def _for_others(path: Path) -> Path | bytes:
    """An adapter's config names a local base model by its path, whose end may be a stranger's on the Hub."""
    config = json.loads(path.read_bytes()) if path.name == "adapter_config.json" else {}
    if not Path(base := config.get("base_model_name_or_path") or "").is_absolute():
        return path
    return json.dumps(config | {"base_model_name_or_path": None} | _on_the_hub(base), indent=2).encode()


def _on_the_hub(folder: str) -> dict[str, str]:
    """The origin of a folder in the Hub's cache, as an adapter's config names it."""
    found = re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", Path(folder).resolve().as_posix())
    return {"base_model_name_or_path": found[1].replace("--", "/"), "revision": found[2]} if found else {}
