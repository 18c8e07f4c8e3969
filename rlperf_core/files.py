"""Reading files that people saved, and writing files that a crash cannot tear."""

import os
from pathlib import Path

from rlperf_core.errors import UsageError

# Left to choose among all encodings, the detector misreads Windows-1252.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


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
    from charset_normalizer import from_bytes

    try:
        with path.open("rb") as file:
            data = file.read(max_mb * 10**6 + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > max_mb * 10**6:
        raise UsageError(f"{path} is larger than the limit of {max_mb} MB.")
    found = from_bytes(data, cp_isolation=_ENCODINGS).best()
    if found is None or "\0" in (text := str(found)):
        raise UsageError(f"{path} is not a text file. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
