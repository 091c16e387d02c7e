#!/usr/bin/env python3
"""A `CXX` for torch's extension builder, which compiles all of an extension's sources that include torch as one.

Reading torch's headers takes half a minute, and DeepSpeed's operations for NVMe have ten such sources. For each, this
writes its command in place of the object file, and compiles them together when it is asked to link.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

COMPILER, NOTE = "c++", b"deferred:"


def with_own_headers(path, folders, seen):
    """The file's text, with each of the extension's own headers in place once, as they have no include guards."""

    def replace(include):
        found = [each for folder in (path.parent, *folders) if (each := folder / include[1]).exists()]
        return with_own_headers(found[0], folders, seen) if found else include[0]

    if path.resolve() in seen:
        return ""
    seen.add(path.resolve())
    return re.sub(r'^#include [<"](.+)[>"]', replace, path.read_text().replace("#pragma once", ""), flags=re.MULTILINE)


def text_of(command, seen):
    folders = [Path(word[2:]) for word in command if word.startswith("-I")]
    return with_own_headers(Path(command[command.index("-c") + 1]), folders, seen)


def main(words):
    if "-c" in words and "<torch/" in text_of(words, set()):
        source, target, dependencies = (words[words.index(flag) + 1] for flag in ("-c", "-o", "-MF"))
        Path(target).write_bytes(NOTE + json.dumps(words).encode())
        Path(dependencies).write_text(f"{target}: {source}\n")
        return 0
    objects = {word: Path(word).read_bytes() for word in words if word.endswith(".o") and "-c" not in words}
    if deferred := {word: json.loads(own[len(NOTE) :]) for word, own in objects.items() if own.startswith(NOTE)}:
        seen, command = set(), list(next(iter(deferred.values())))
        Path("joined.cpp").write_text("\n".join(text_of(each, seen) for each in deferred.values()))
        for flag, value in (("-c", "joined.cpp"), ("-o", "joined.o"), ("-MF", "joined.d")):
            command[command.index(flag) + 1] = value
        subprocess.run([COMPILER, *command], check=True)
        words = ["joined.o", *(word for word in words if word not in deferred)]
    return subprocess.run([COMPILER, *words]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
