"""Models that are too large for a process: each weight is put away as soon as it has been read."""

import contextlib
import math
import mmap
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter

from truestep.engines.four_bit import as_words, is_packed
from truestep.models.internals import reading_by_tensor

_SEGMENT_BYTES = 2**32


@contextlib.contextmanager
def keeping_own_rows(rank: int, ranks: int, whole_rows: int | None) -> Iterator[None]:
    """For FSDP. A matrix that is loaded keeps its shape, and only this rank's rows are right and take memory.

    One of `whole_rows` rows stays whole. One in 4 bits is quantized whole, on its device, and then waits on the host.
    """
    placed: set[int] = set()

    def thinned(tensor: Tensor, matrix: Tensor | None) -> Tensor:
        """`matrix` is the view of the tensor that FSDP is going to shard, if any."""
        if matrix is None or matrix.data_ptr() in placed:
            return tensor
        pages = mmap.mmap(-1, matrix.nbytes, mmap.MAP_PRIVATE)  # which cost nothing until they are written to
        with contextlib.suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        own, rows = torch.frombuffer(pages, dtype=matrix.dtype), math.ceil(len(matrix) / ranks)
        own.view(matrix.shape)[rank * rows :][:rows] = matrix[rank * rows :][:rows]
        placed.add(own.data_ptr())
        return own.view(tensor.dtype).view(tensor.shape)

    def thin(module: nn.Module, name: str, parameter: Any) -> None:
        if is_packed(parameter):
            parameter.data = thinned(parameter.data, as_words(parameter))
            parameter.quant_state.absmax = thinned(scales := parameter.quant_state.absmax, as_words(scales))
        elif _is_matrix(parameter) and len(parameter) != whole_rows:
            parameter.data = thinned(parameter.data, parameter.data)

    with reading_by_tensor(), on_new_parameter(thin):
        yield


@contextlib.contextmanager
def keeping_on_disk(folder: Path) -> Iterator[Callable[[], None]]:
    """Keeps the matrices of models that load meanwhile in a file. Yields a function that frees their pages."""
    with tempfile.TemporaryFile(dir=folder) as file:
        disk = _Disk(file)

        def after_change(parent: nn.Module, name: str, module: nn.Module | None) -> None:
            """peft puts each layer into its place right after it has adapted or merged it."""
            for parameter in module.parameters(recurse=False) if module is not None else ():
                disk.take(parameter)
            disk.release()

        with reading_by_tensor(), on_new_parameter(lambda *new: disk.take(new[2])), on_new_module(after_change):
            yield disk.release


class _Disk:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._start, self._used = file, 0, 0  # of the last segment
        self._segments: list[mmap.mmap] = []  # few, as each holds a file descriptor
        self._placed: set[int] = set()

    def take(self, parameter: nn.Parameter) -> None:
        if not _is_matrix(parameter) or parameter.data_ptr() in self._placed:
            return
        size = math.ceil(parameter.nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
        if not self._segments or self._used + size > len(self._segments[-1]):
            self._start, self._used, length = sum(map(len, self._segments)), 0, max(size, _SEGMENT_BYTES)
            self._file.truncate(self._start + length)
            self._segments.append(mmap.mmap(self._file.fileno(), length, offset=self._start))
        self._file.seek(self._start + self._used)
        self._file.write(parameter.data.contiguous().view(torch.uint8).numpy().data)  # so a full disk is an OSError
        self._file.flush()
        flat = torch.frombuffer(self._segments[-1], dtype=parameter.dtype, count=parameter.numel(), offset=self._used)
        parameter.data = flat.view(parameter.shape)
        self._used += size
        self._placed.add(parameter.data_ptr())

    def release(self) -> None:
        for segment in self._segments:
            segment.madvise(mmap.MADV_DONTNEED)


def _is_matrix(parameter: Any) -> bool:
    is_plain = type(parameter) is nn.Parameter and not parameter.is_meta and parameter.is_floating_point()
    return is_plain and parameter.dim() > 1 and parameter.numel() > 0
