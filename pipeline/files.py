"""Writing output files whole or not at all."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from korch.dialects.errors import KorchError


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only if the block ends without an error."""
    with _errors_naming(path):
        target = _target(path)
        draft = target.with_name(f".korch-{secrets.token_hex(8)}.tmp")
        file = _open_unnamed(target.parent) or draft.open("xb")
        try:
            with file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # A full disk may show only now.
                if not draft.exists():  # Given a `src_dir_fd`, which it ignores here, `link` follows the symbolic link.
                    os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """Even `kill -9` leaves nothing of such a file. Network file systems have none."""
    try:
        return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now, before minutes of work, if `atomic_write(path)` is bound to fail."""
    with _errors_naming(path):
        tempfile.TemporaryFile(dir=_target(path).parent).close()


def _target(path: str | os.PathLike[str]) -> Path:
    target = Path(os.path.realpath(path))  # Write through a link, and leave the link in place.
    if target.exists() and not target.is_file():
        raise KorchError(f"cannot write {path}: it is {'a directory' if target.is_dir() else 'not a regular file'}")
    if target.exists() and not os.access(target, os.W_OK):
        raise KorchError(f"cannot write {path}: it is read-only")
    if not target.parent.is_dir():
        raise KorchError(f"cannot write {path}: there is no directory {target.parent}")
    return target


@contextmanager
def _errors_naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KorchError(f"cannot write {path}: {error.strerror or error}") from error
