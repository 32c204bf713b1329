"""The checks that every file from a user passes before it is parsed."""

from pathlib import Path

from korch.dialects.errors import KorchError

LFS_POINTER = b"version https://git-lfs"


def check_readable(path: Path) -> None:
    """Refuse a file that is missing, unreadable, empty, or only a pointer to its contents."""
    try:
        if path.exists() and not path.is_file():
            raise KorchError(f"{path} is not a file")
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        raise KorchError(f"cannot read {path}: {error.strerror}") from error
    if not start:
        raise KorchError(f"{path} is empty")
    if start == LFS_POINTER:
        raise KorchError(f"{path} is a Git LFS pointer, not the file itself: fetch it with `git lfs pull`")
