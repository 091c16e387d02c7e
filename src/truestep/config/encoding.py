"""Which encoding a file's bytes are in."""

import re
from collections import Counter

# From a few accents, or one sign such as £ again and again, chardet cannot tell Windows-1252 from its neighbours.
# Those are then left out.
_COMMON = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_COMMON += ["cp1252", "cp1251", "gb18030", "cp932"]


def detect_encoding(sample: bytes) -> str:
    import chardet

    high = Counter(re.findall(rb"[\x80-\xff]", sample))
    tells_little = high.total() < 200 or 3 * max(high.values()) > 2 * high.total()
    choices, era = _COMMON if tells_little else None, chardet.EncodingEra.MODERN_WEB
    # It gives None for what it takes for no text, such as a header that starts with BM.
    found = chardet.detect(sample, encoding_era=era, include_encodings=choices)["encoding"] or "ascii"
    as_utf8 = sample.decode(errors="replace")
    # Damaged UTF-8 passes for a legacy encoding, which would garble every accent. As UTF-8, its bad line is refused.
    is_damaged = 0 < 2 * as_utf8.count("\ufffd") <= len(re.findall(r"[^\x00-\x7f]", as_utf8))
    return "utf-8" if found == "ascii" or (is_damaged and not found.lower().startswith("utf")) else found
