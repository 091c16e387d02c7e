"""What openpyxl's streaming reader offers only under a private name."""

import re
from typing import Any

from truestep.data.readers.decoding import CHUNK

_MERGED_DOWN = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+)(\d+):\1(\d+)["']""")


def merged_downwards(sheet: Any) -> dict[tuple[int, int], int]:
    """For the row and the column, from 1, of each cell that is merged with those below it: its last row."""
    from openpyxl.utils import column_index_from_string

    found, text = {}, b""
    with sheet._get_source() as source:
        while chunk := source.read(CHUNK):
            for column, first, last in _MERGED_DOWN.findall(text := text[-100:] + chunk):
                found[int(first), column_index_from_string(column.decode())] = int(last)
    return found
