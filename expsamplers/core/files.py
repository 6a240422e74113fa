"""Writing files so that a crash leaves the old content or the new, never a part."""

import itertools
import os
import uuid
from pathlib import Path


def write_atomically(path: Path, content: bytes, writer: str | None = None) -> None:
    """Write beside `path`, then rename. A `writer` that comes back under its name reuses what a kill left behind."""
    partial = path.with_name(f".{path.name[:50]}.{writer or uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_new(path: Path, content: bytes) -> Path:
    """Write to `path` or, if that is taken, to the first free name with a number added. Return the path used."""
    free = path
    for number in itertools.count(2):
        try:
            free.touch(exist_ok=False)
            break
        except FileExistsError:
            free = path.with_stem(f"{path.stem}-{number}")
    try:
        write_atomically(free, content)
    except BaseException:
        free.unlink()
        raise
    return free
