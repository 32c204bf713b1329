"""Temporary files for what is as large as a model's weights, so that no process need hold it in memory."""

import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from korch.dialects.errors import KorchError


class NoRoom(KorchError, OSError):
    """The machine is at fault, and not what was being written."""


class Spool:
    """A file with no name in any folder, so that even `kill -9` leaves nothing. It lasts as long as this object.

    The user's other processes open it by `path`.
    """

    def __init__(self) -> None:
        with _needing_room():
            file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.path = Path("/proc/self/fd").resolve() / str(file.fileno())

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """The file, at its start."""
        with _needing_room(), self.path.open("r+b") as file:
            yield file


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except KorchError:
        raise
    except (OSError, RuntimeError) as error:  # The second comes from IREE's bindings.
        raise NoRoom(f"cannot write a temporary file: {error}. Set TMPDIR to a disk with more room.") from error
