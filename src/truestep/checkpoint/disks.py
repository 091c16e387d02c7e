"""Hosts that share no filesystem. A checkpoint is whole on the chief's disk, and travels between the ranks."""

import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from truestep.checkpoint.files import flush
from truestep.engines.agreement import failing_together
from truestep.engines.ranks import Ranks
from truestep.errors import CheckpointError

_CHUNK_BYTES = 2**26


@dataclass(frozen=True)
class Disks:
    keepers: tuple[int, ...] = (0,)  # for each disk, the first rank that sees it
    is_with_chief: bool = True  # this rank's is the chief's

    @classmethod
    def of(cls, folder: Path, ranks: Ranks) -> Self:
        """Each rank in turn that has seen no marker yet leaves one."""
        keepers, has_seen, is_with_chief = [], [False] * ranks.size, True
        while ranks.size > 1 and not all(has_seen):
            keepers.append(keeper := has_seen.index(False))
            marker = folder / ranks.broadcast(f".{uuid.uuid4().hex}.partial")
            with failing_together(ranks):
                try:
                    if ranks.rank == keeper:
                        folder.mkdir(parents=True, exist_ok=True)
                        marker.touch()
                except OSError as error:
                    raise CheckpointError(f"Could not write in {folder}: {error}.") from None
            has_seen = ranks.allgather(has_seen[ranks.rank] or (folder.is_dir() and marker in folder.iterdir()))
            is_with_chief &= has_seen[ranks.rank]
            if ranks.rank == keeper:
                marker.unlink()
        return cls(tuple(keepers) or (0,), is_with_chief)

    def collect(self, folder: Path, ranks: Ranks) -> None:
        """Moves what the other disks have in `folder` to the chief's. An OSError is raised once all is through."""
        errors = [_transfer(folder, keeper, 0, ranks) for keeper in self.keepers[1:]]
        if ranks.rank in self.keepers[1:]:
            shutil.rmtree(folder, ignore_errors=True)
        if error := next(filter(None, errors), None):
            raise error

    def spread(self, source: Path, copy: Path, ranks: Ranks) -> None:
        """Copies the chief's `source` to every other disk."""
        errors = [_transfer(source if ranks.is_chief else copy, 0, keeper, ranks) for keeper in self.keepers[1:]]
        with failing_together(ranks):
            if error := next(filter(None, errors), None):
                raise CheckpointError(f"Could not copy {source} to the other hosts: {error}.")


def _transfer(folder: Path, sender: int, receiver: int, ranks: Ranks) -> OSError | None:
    """After an error the messages still go through, so that neither side is left waiting."""
    if ranks.rank == sender:
        try:
            for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                with path.open("rb") as file:
                    while True:
                        start, chunk = file.tell(), file.read(_CHUNK_BYTES)
                        ranks.send((path.relative_to(folder), start, chunk), receiver)
                        if len(chunk) < _CHUNK_BYTES:
                            break
        except OSError as error:
            return error
        finally:
            ranks.send(None, receiver)
    failure = None
    while ranks.rank == receiver and (message := ranks.receive(sender)):
        name, start, chunk = message
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("ab" if start else "wb") as file:
                file.write(chunk)
            flush(folder / name)
        except OSError as error:
            failure = failure or error
    return failure
