import io
import json
import os
import resource
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from korch.dialects.errors import KorchError
from korch.pipeline.cache import Cache, Measurement, Row
from korch.pipeline.commands.cache import app

FAST = Row("k'; --", '{"tile": 4}', "[bold]cpu é", "3.14", Measurement(1.5, None, {"flops": 8.0}))
FAILED = Row(FAST.key, '{"tile": 8}', FAST.device, "3.14", Measurement(None, "refused\n%0 = arith.addf", {}))
ELSEWHERE = FAST._replace(device="h100", measurement=Measurement(0.5))

WRITER = """
import itertools, sys
from korch.pipeline.cache import Cache, Measurement
cache = Cache(sys.argv[1], strict=True)
for number in itertools.count():
    cache.put(sys.argv[2], str(number), "cpu", "1", Measurement(number))
    cache.put_blob(f"{sys.argv[2]} {number}", bytes([number % 256]) * 20000)
    print(number, flush=True)
"""


@pytest.fixture
def directory(tmp_path):
    with Cache(tmp_path / "a caché") as cache:
        for row in (FAST, FAILED, ELSEWHERE):
            cache.put(*row)
        cache.put_blob("code", b"machine code")
    return cache.directory


def contents(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


def korch_cache(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def assert_works_in_memory(cache):
    cache.put("new", "{}", "cpu", "1", Measurement(2.0))
    cache.put_blob("new", b"x" * 100_000)
    assert cache.get("new", "{}", "cpu", "1") == Measurement(2.0)
    assert cache.get_blob("new") == b"x" * 100_000


def test_a_later_run_reads_what_was_stored(directory):
    with Cache(directory) as cache:
        assert set(map(str, cache)) == set(map(str, [FAST, FAILED, ELSEWHERE]))
        assert cache.get(*FAST[:3], "3.15") is None
        cache.put(*FAST[:4], Measurement(np.float32(2), None, {"flops": np.int64(3)}))
        assert cache.get(*FAST[:4]) == Measurement(2.0, None, {"flops": 3.0})
        assert (cache.get_blob("code"), cache.get_blob("other")) == (b"machine code", None)


def test_evicts_the_least_recently_used_blob(tmp_path, monkeypatch):
    with Cache(tmp_path, max_blob_bytes=25) as cache:
        cache.put_blob("a", b"a" * 10)
        cache.put_blob("b", b"b" * 10)
        tomorrow = time.time() + 86400
        monkeypatch.setattr(time, "time", lambda: tomorrow)
        cache.get_blob("a")
        cache.put_blob("c", b"c" * 10)
        cache.put_blob("d", b"d" * 26)
        assert [key for key in "abcd" if cache.get_blob(key)] == ["a", "c"]


def test_a_file_comes_back_whole_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr("korch.pipeline.cache.PIECE_BYTES", 1000)
    data, copy = np.random.default_rng(0).bytes(3500), io.BytesIO()
    (tmp_path / "module").write_bytes(data)
    with Cache(tmp_path) as cache:
        cache.put_file("module", tmp_path / "module")
        assert cache.get_file("module", copy) and copy.getvalue() == data
        assert not cache.get_file("other", copy)
        assert cache.prune_blobs(3500) == 1
        assert not cache.get_file("module", copy)


def test_damaged_code_is_a_miss(directory):
    path = directory / "blobs-v1.sqlite"
    path.write_bytes(path.read_bytes().replace(b"machine code", b"machine cod3"))
    with Cache(directory) as cache:
        assert cache.get_blob("code") is None


@pytest.mark.parametrize("kept", [0, 4096])
def test_corrupt_cache_is_left_alone(directory, caplog, kept):
    for path, data in contents(directory).items():
        path.write_bytes(data[:kept].ljust(len(data), b"?"))
    before = contents(directory)
    with Cache(directory) as cache:
        assert_works_in_memory(cache)
    assert contents(directory) == before
    assert caplog.text.count("Delete it") == 2
    with pytest.raises(KorchError, match="cannot use the cache file"):
        korch_cache("show", "--cache", directory)


def test_read_only_cache_is_still_read(directory):
    if os.geteuid() == 0:  # Root ignores modes, but SQLite also treats a file of a later write version as read-only.
        for path, data in contents(directory).items():
            path.write_bytes(data[:18] + b"\x03" + data[19:])
    for path in (*directory.iterdir(), directory):
        path.chmod(0o555)
    before = contents(directory)
    with Cache(directory) as cache:
        assert_works_in_memory(cache)
        assert (cache.get(*FAST[:4]), cache.get_blob("code")) == (FAST.measurement, b"machine code")
    assert contents(directory) == before


def test_full_disk_loses_nothing_older(directory, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with Cache(directory) as cache:
            assert_works_in_memory(cache)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "blobs-v1" in caplog.text
    with Cache(directory, strict=True) as cache:
        assert (cache.get_blob("code"), cache.get_blob("new")) == (b"machine code", None)


def test_a_file_in_place_of_the_directory(tmp_path):
    (tmp_path / "file").touch()
    with Cache(tmp_path / "file") as cache:
        assert_works_in_memory(cache)


def test_several_writers_killed_midway_lose_nothing(tmp_path):
    command = [sys.executable, "-c", WRITER, str(tmp_path)]
    writers = {name: subprocess.Popen([*command, name], stdout=subprocess.PIPE) for name in "abc"}
    stored = {}
    for name, writer in writers.items():
        with writer:
            lines = [writer.stdout.readline() for _ in range(10)]
            writer.kill()
            stored[name] = lines + writer.stdout.readlines()
    with Cache(tmp_path, strict=True) as cache:
        for name, lines in stored.items():
            for number in map(int, lines):
                assert cache.get(name, str(number), "cpu", "1") == Measurement(number)
                assert cache.get_blob(f"{name} {number}") == bytes([number % 256]) * 20000


def test_show(directory):
    lines = [line.split() for line in korch_cache("show", "--cache", directory).splitlines()]
    assert ["[bold]cpu", "é", "3.14", "1", "1", "1"] in lines
    assert lines[-1] == ["Compiled", "code:", "1", "item,", "12", "bytes"]
    with pytest.raises(KorchError, match="no cache directory"):
        korch_cache("show", "--cache", directory / "typo")


def test_export_and_merge(directory, tmp_path):
    korch_cache("export", tmp_path / "out.json", "--cache", directory)
    text = (tmp_path / "out.json").read_text()
    assert "machine code" not in text and "arith" not in text
    with Cache(tmp_path / "other") as other:
        other.put(*ELSEWHERE[:4], Measurement(9.0))
        assert "Added 2 of 3" in korch_cache("merge", tmp_path / "out.json", "--cache", other.directory)
        assert [other.get(*row[:4]) for row in (FAST, FAILED, ELSEWHERE)] == [
            FAST.measurement,
            Measurement(None, "refused"),
            Measurement(9.0),
        ]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-9], "not a whole JSON"),
        (lambda text: json.dumps([text]), "not written by"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
        (lambda text: text.replace("0.5", "NaN"), "malformed"),
        (lambda text: text.replace("0.5", "-1"), "malformed"),
        (lambda text: text.replace('"h100"', "7"), "malformed"),
    ],
)
def test_bad_export_adds_nothing(directory, tmp_path, spoil, message):
    good, bad = tmp_path / "good.json", tmp_path / "bad.json"
    korch_cache("export", good, "--cache", directory)
    bad.write_text(spoil(good.read_text()))
    with pytest.raises(KorchError, match=message):
        korch_cache("merge", good, bad, "--cache", tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("flags", "rows_left", "blobs_left"),
    [
        ("--failures", 2, 1),
        ("--device h100", 2, 1),
        ("--device h100 --failures", 3, 1),
        ("--older-than 1", 3, 1),
        ("--older-than 0 --compiler 3.14", 0, 1),
        ("--keep-code 0", 3, 0),
        ("--all", 0, 0),
    ],
)
def test_prune(directory, flags, rows_left, blobs_left):
    korch_cache("prune", *flags.split(), "--cache", directory)
    with Cache(directory) as cache:
        assert (len(list(cache)), cache.blob_usage()[0]) == (rows_left, blobs_left)


@pytest.mark.parametrize("flags", ["", "--all --device h100"])
def test_unclear_prune_deletes_nothing(directory, flags):
    before = contents(directory)
    with pytest.raises(KorchError):
        korch_cache("prune", *flags.split(), "--cache", directory)
    assert contents(directory) == before
