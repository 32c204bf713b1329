import errno
import os
import signal
import subprocess
import sys

import pytest

from korch.dialects.errors import KorchError
from korch.pipeline.files import atomic_write, check_writable


def test_replaces_through_a_link_and_keeps_the_mode(tmp_path):
    target, link = tmp_path / "modèle 1.vmfb", tmp_path / "link"
    target.write_bytes(b"old")
    target.chmod(0o640)
    link.symlink_to(target)
    check_writable(link)
    with atomic_write(link) as file:
        file.write(b"new")
        assert target.read_bytes() == b"old"
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o640)
    assert link.is_symlink() and set(tmp_path.iterdir()) == {target, link}


@pytest.mark.parametrize(
    ("fault", "seen"), [(OSError(errno.ENOSPC, "No space left"), KorchError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_fault_leaves_the_older_file_and_nothing_else(tmp_path, fault, seen):
    target = tmp_path / "out"
    target.write_bytes(b"old")
    with pytest.raises(seen), atomic_write(target) as file:
        file.write(b"half")
        raise fault
    assert list(tmp_path.iterdir()) == [target] and target.read_bytes() == b"old"


def test_kill_9_leaves_no_draft(tmp_path):
    script = f"""
import os
from korch.pipeline.files import atomic_write
with atomic_write({str(tmp_path / "out")!r}) as file:
    file.write(bytes(1 << 20))
    os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []


def test_a_file_system_with_no_unnamed_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # As a kernel that does not know the flag sees it.
    with atomic_write(tmp_path / "out") as file:
        file.write(b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


@pytest.mark.parametrize(
    ("name", "message"),
    [(".", "is a directory"), ("missing/out", "no directory"), ("pipe", "not a regular file"), ("x" * 300, "too long")],
)
def test_unwritable_paths(tmp_path, name, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(KorchError, match=message):
        check_writable(tmp_path / name)
    with pytest.raises(KorchError, match=message), atomic_write(tmp_path / name):
        pass
