"""The mark that encloses a table's cells."""

import re

from truestep.config.job import Reading
from truestep.errors import UsageError

SINGLE_QUOTES = """single quotes around cells are kept as text. To remove them, give --quotechar "'"."""


def stated_quote(settings: Reading) -> str:
    if (quote := settings.quotechar) is None:
        return '"'
    if len(quote) != 1 or quote.isspace() or quote.isalnum():
        raise UsageError(f"""--quotechar cannot be {quote!r}. Give one mark, as in --quotechar "'".""")
    if settings.quoting is False:
        raise UsageError("--quotechar does not go with --quoting false, which keeps quotes as text. Drop one of them.")
    return quote


def enclosed_in(quote: str) -> re.Pattern[str]:
    mark = re.escape(quote)
    return re.compile(f"{mark}(?:[^{mark}]|{mark}{mark})*+{mark}")


def has_single_quotes(text: str, delimiters: str) -> bool:
    """Whether a cell is wholly in them. They are never removed unasked, since texts are often quoted so."""
    inside = rf"[^{re.escape(delimiters)}\r\n]"
    return bool(re.search(rf"(?<!{inside}) ?'(?:[^'\r\n]|'')++'(?!{inside})", text))
