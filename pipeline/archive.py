"""The .irpa file that holds a large module's weights. Each weight's key is the digest of its bytes."""

import hashlib
import os
import shutil
from pathlib import Path

import iree.runtime as rt

from korch.dialects.errors import KorchError
from korch.pipeline.files import atomic_write
from korch.pipeline.frontends.files import check_readable

_CHUNK_BYTES = 1 << 24


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def archive_path(module: str | os.PathLike[str]) -> Path:
    return Path(module).with_suffix(".irpa")


class Archive:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        try:
            check_readable(self.path)
        except KorchError as error:
            raise KorchError(f"the module keeps its weights in a file beside it: {error}") from error
        self.index = rt.ParameterIndex()
        try:
            self.index.load(str(path), format="irpa")
        except (RuntimeError, ValueError, IndexError) as error:
            raise KorchError(f"{path} is damaged, cut off, or not an .irpa archive") from error

    def verify(self) -> None:
        for key, entry in self.index.items():
            if not entry.is_file or digest(entry.file_view) != key:
                raise KorchError(f"{self.path} is damaged, or was not made by korch")

    def save(self, path: Path) -> None:
        with atomic_write(path) as file, self.path.open("rb") as source:
            shutil.copyfileobj(source, file, _CHUNK_BYTES)
