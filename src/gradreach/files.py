"""Reading a file that the user names, and writing one whole or not at all."""

import os
from os import PathLike
from pathlib import Path
from secrets import token_hex

from gradreach.errors import GradreachError


def contents(path: str | PathLike[str], most: int = -1) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(most)
    except OSError as error:
        why = "it is a folder" if Path(path).is_dir() else str(error.strerror).lower()
        raise unreadable(path, why) from None


def require_readable(path: str | PathLike[str]) -> None:
    if not contents(path, 1):
        raise unreadable(path, "the file is empty")


def unreadable(path: str | PathLike[str], why: str) -> GradreachError:
    return GradreachError(f"Cannot read {str(path)!r}: {why}.")


def require_writable(path: Path, *, overwrite: bool = True) -> None:
    """Refuse before the work is done, not after."""
    if path.is_dir():
        raise _unwritable(path, "it is a folder")
    if not path.parent.is_dir():
        raise _unwritable(path, "its folder does not exist")
    if not overwrite and os.path.lexists(path):
        raise _unwritable(path, "it exists already. Pass --force to replace it")


def write(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Write beside the file and then rename, so that a failure leaves the old one as it was."""
    require_writable(path, overwrite=overwrite)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(content)
            return
        real = path.resolve()
        draft = real.with_name(f".{token_hex(8)}.part")
        try:
            draft.write_bytes(content)
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, str(error.strerror).lower()) from None


def _unwritable(path: Path, why: str) -> GradreachError:
    return GradreachError(f"Cannot write {str(path)!r}: {why}.")
