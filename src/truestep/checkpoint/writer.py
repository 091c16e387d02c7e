"""Saves a checkpoint: every rank writes its share aside, and the chief commits the whole with one rename."""

import json
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from truestep.checkpoint import engine_state, format
from truestep.checkpoint.disks import Disks
from truestep.checkpoint.engine_state import Saveable
from truestep.checkpoint.files import fingerprint, flush, write_json
from truestep.checkpoint.host_copy import Copy, HostCopier
from truestep.engines.agreement import failing_together
from truestep.engines.ranks import Ranks
from truestep.engines.state import Piece
from truestep.errors import CheckpointError

FILE_BYTES = 2**28


class Writer:
    """Writes in a thread, from the live tensors: they do not change until the next optimizer step, which waits."""

    def __init__(self, ranks: Ranks, disks: Disks) -> None:
        self._ranks, self._background_ranks, self._disks = ranks, ranks.fork(), disks
        self._copier = HostCopier()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._tensors_free = threading.Event()
        self._tensors_free.set()

    def save(
        self,
        path: Path,
        state: dict[str, Any],
        engines: Mapping[str, Saveable],
        write_extras: Callable[[Path], None],
        when_whole: Callable[[], None] | None = None,
    ) -> None:
        """`write_extras(folder)` runs now, on every rank."""
        self.wait()
        save = _Save(path, self._ranks.rank, state)
        if self._ranks.rank in self._disks.keepers:
            save.attempt(lambda: save.make_folders(engines))
        save.agree(self._ranks)
        save.attempt(lambda: write_extras(save.aside))
        for name, engine in engines.items():
            save.descriptions[name] = engine_state.describe(engine)
            shards = engine_state.collect(engine, save.descriptions[name])
            if engine.shards_stay_valid:
                save.pending[name] = [piece for pieces in shards for piece in pieces]
            else:
                for pieces in shards:
                    save.write(name, pieces)
        copy = self._copier.prepare([piece for pieces in save.pending.values() for piece in pieces])
        self._tensors_free.clear()
        self._thread = threading.Thread(
            target=self._finish, args=(save, copy, when_whole), name="checkpoint", daemon=True
        )
        self._thread.start()

    def wait_for_tensors(self) -> None:
        self._tensors_free.wait()

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        """Returns once the last save is committed, or raises its error."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        error, self._error = self._error, None
        if error is not None:
            raise error

    def close(self) -> None:
        self.wait()
        self._background_ranks.close()

    def _finish(self, save: "_Save", copy: Copy | None, when_whole: Callable[[], None] | None) -> None:
        ranks = self._background_ranks
        try:
            if copy:
                save.pending = {name: copy(pieces) for name, pieces in save.pending.items()}
                self._tensors_free.set()
            while save.pending:
                save.write(*save.pending.popitem())
            self._tensors_free.set()
            save.attempt(lambda: save.seal(save.written))
            save.agree(ranks)
            if len(self._disks.keepers) > 1:
                save.attempt(lambda: self._disks.collect(save.aside, ranks))
                save.agree(ranks)
            shares = ranks.gather((save.files, save.descriptions))
            if shares is not None:
                save.attempt(lambda: save.commit(shares))
            save.agree(ranks)
            if when_whole:
                when_whole()
        except BaseException as error:
            self._error = error
        finally:
            self._tensors_free.set()


class _Save:
    """One rank's part in one save. A failed write is kept until the ranks compare notes, so none is left waiting."""

    def __init__(self, path: Path, rank: int, state: dict[str, Any]) -> None:
        self.path, self.rank, self.state = path, rank, state
        self.aside = path.with_name(f".{path.name}.partial")
        self.descriptions: dict[str, dict[str, Any]] = {}
        self.pending: dict[str, list[Piece]] = {}
        self.written: list[Path] = []
        self.files: dict[str, dict[str, Any]] = {}
        self.failure: CheckpointError | None = None

    def attempt(self, action: Callable[[], object]) -> None:
        if self.failure is None:
            try:
                action()
            except (OSError, SafetensorError) as error:
                self.failure = CheckpointError(
                    f"Could not write {self.path}: on rank {self.rank}, {error}. Earlier checkpoints are intact. "
                    "If the disk is full, free some space and run the same command again."
                )

    def agree(self, ranks: Ranks) -> None:
        try:
            with failing_together(ranks):
                if self.failure:
                    raise self.failure
        except CheckpointError:
            shutil.rmtree(self.aside, ignore_errors=True)
            raise

    def make_folders(self, engines: Iterable[str]) -> None:
        shutil.rmtree(self.aside, ignore_errors=True)
        self.aside.mkdir()
        for name in engines:
            (self.aside / format.ENGINES / name).mkdir(parents=True)

    def write(self, engine: str, pieces: list[Piece]) -> None:
        for batch in _in_files(pieces):
            file = self.aside / format.ENGINES / engine / f"rank{self.rank}-{len(self.written)}.safetensors"
            tensors = {format.piece_key(piece.name, piece.kind, piece.start): piece.tensor for piece in batch}
            self.attempt(lambda: save_file(tensors, file))  # noqa: B023  # called at once
            self.written.append(file)

    def seal(self, files: Iterable[Path]) -> None:
        for file in files:
            file.chmod(self.aside.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
            self.files[file.relative_to(self.aside).as_posix()] = fingerprint(file)
            flush(file)

    def commit(self, shares: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        engines = {name: engine_state.merge([own[name] for _, own in shares]) for name in self.descriptions}
        write_json(self.aside / format.STATE, self.state | {"engines": engines})
        self.files = {name: entry for files, _ in shares for name, entry in files.items()}
        paths = list(self.aside.rglob("*"))
        self.seal(p for p in paths if p.is_file() and p.relative_to(self.aside).as_posix() not in self.files)
        manifest = {"format": format.FORMAT, "version": format.VERSION, "files": dict(sorted(self.files.items()))}
        write_json(self.aside / format.MANIFEST, manifest)
        for folder in (*filter(Path.is_dir, paths), self.aside):
            flush(folder)
        self.aside.rename(self.path)
        flush(self.path.parent)


def claim_files(checkpoint: Path) -> None:
    """Has what was added to a whole checkpoint removed with it. A resume neither reads nor checks that."""
    manifest = json.loads((checkpoint / format.MANIFEST).read_bytes())
    names = {path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*") if path.is_file()}
    write_json(
        checkpoint / format.MANIFEST, manifest | {"extras": sorted(names - {format.MANIFEST, *manifest["files"]})}
    )


def _in_files(pieces: list[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        if batch and size + piece.tensor.nbytes > FILE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += piece.tensor.nbytes
    if batch:
        yield batch
