"""Reading files that people saved, and writing files that a crash cannot tear."""

import codecs
import os
from pathlib import Path

from rlperf_core.errors import UsageError


def write_atomically(path: Path, text: str) -> None:
    """Replace `path` with `text`. Readers see the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_user_text(path: Path, max_mb: int) -> str:
    """Text in whichever encoding and line ending an editor or a spreadsheet gave it."""
    try:
        with path.open("rb") as file:
            data = file.read(max_mb * 10**6 + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > max_mb * 10**6:
        raise UsageError(f"{path} is larger than the limit of {max_mb} MB.")
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    raise UsageError(f"{path} is not a text file. Save it as UTF-8 text.")


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ("utf-16",)
    if b"\0" in data[:2]:
        return ("utf-16-be",) if data[0] == 0 else ("utf-16-le",)
    return ("utf-8-sig", "cp1252")
