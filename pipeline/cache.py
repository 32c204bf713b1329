"""What earlier runs measured and compiled. Timings are small and kept; code is large and evicted."""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import platformdirs

from korch.pipeline.database import Database

FORMAT_VERSION = 1  # In the files' names, so that two versions of korch can share a directory.
MAX_BLOB_BYTES = 2 << 30
LARGEST_BLOB_BYTES = 900_000_000  # SQLite refuses a row of 10^9 bytes.
PIECE_BYTES = 16 << 20  # SQLite makes copies of a row in memory, so a file is stored in pieces.
USE_RESOLUTION_S = 600  # A blob's last use is noted this coarsely, so that a warm run seldom writes.

MEASUREMENTS_SCHEMA = """
CREATE TABLE IF NOT EXISTS measurements (
    key TEXT NOT NULL, implementation TEXT NOT NULL, device TEXT NOT NULL, compiler TEXT NOT NULL,
    latency_us REAL, failure TEXT, features TEXT NOT NULL, stored_at REAL NOT NULL,
    PRIMARY KEY (key, device, compiler, implementation)
);
"""
BLOBS_SCHEMA = """
CREATE TABLE IF NOT EXISTS blobs (
    key TEXT PRIMARY KEY, used_at REAL NOT NULL, size INTEGER NOT NULL, checksum INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS blobs_by_use ON blobs (used_at, size);
"""


@dataclass(frozen=True)
class Measurement:
    """A latency, or the reason why there is none."""

    latency_us: float | None
    failure: str | None = None
    features: dict[str, float] = field(default_factory=dict)


class Row(NamedTuple):
    key: str
    implementation: str
    device: str
    compiler: str
    measurement: Measurement


class Cache:
    """Safe to share between processes; use each instance from one thread. A write is on disk when it returns.

    A cache that is corrupt, read-only or full costs a warning, unless `strict` makes it a KorchError.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        max_blob_bytes: int = MAX_BLOB_BYTES,
        strict: bool = False,
    ) -> None:
        self.directory = platformdirs.user_cache_path("korch") if directory is None else Path(directory)
        self._max_blob_bytes = max_blob_bytes
        self._measurements = Database(self._path("measurements"), MEASUREMENTS_SCHEMA, strict=strict)
        self._blobs = Database(self._path("blobs"), BLOBS_SCHEMA, strict=strict)

    def _path(self, name: str) -> Path:
        return self.directory / f"{name}-v{FORMAT_VERSION}.sqlite"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._measurements.close()
        self._blobs.close()

    def get(self, key: str, implementation: str, device: str, compiler: str) -> Measurement | None:
        where = "key = ? AND implementation = ? AND device = ? AND compiler = ?"
        rows = self._rows(where, key, implementation, device, compiler)
        return rows[0].measurement if rows else None

    def put(self, key: str, implementation: str, device: str, compiler: str, measurement: Measurement) -> None:
        self._insert("REPLACE", [Row(key, implementation, device, compiler, measurement)])

    def newest(self, device: str, compiler: str, count: int) -> list[Row]:
        return self._rows("device = ? AND compiler = ? ORDER BY stored_at DESC LIMIT ?", device, compiler, count)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows("TRUE"))

    def merge(self, rows: Iterable[Row]) -> int:
        """Add, all at once, the rows that are not here yet. Returns how many those were."""
        return self._insert("IGNORE", rows)

    def prune(
        self,
        *,
        older_than_s: float | None = None,
        device: str | None = None,
        compiler: str | None = None,
        failures_only: bool = False,
    ) -> int:
        """Delete the measurements that meet all the given conditions. Returns how many those were."""
        before = None if older_than_s is None else time.time() - older_than_s
        return self._measurements.write(
            """DELETE FROM measurements WHERE stored_at <= coalesce(?, stored_at) AND device = coalesce(?, device)
            AND compiler = coalesce(?, compiler) AND (NOT ? OR failure IS NOT NULL)""",
            (before, device, compiler, failures_only),
        )

    def _insert(self, on_conflict: str, rows: Iterable[Row]) -> int:
        now = time.time()
        records = []
        for key, implementation, device, compiler, measurement in rows:
            features = json.dumps(measurement.features, default=float)
            latency_us = None if measurement.latency_us is None else float(measurement.latency_us)
            records.append((key, implementation, device, compiler, latency_us, measurement.failure, features, now))
        statement = f"INSERT OR {on_conflict} INTO measurements VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        return self._measurements.write(statement, *records)

    def _rows(self, where: str, *parameters: str | int) -> list[Row]:
        newest = {}
        records = self._measurements.read(f"SELECT * FROM measurements WHERE {where}", parameters)
        for key, implementation, device, compiler, latency_us, failure, features, _ in records:
            try:
                measurement = Measurement(latency_us, failure, json.loads(features))
            except (TypeError, ValueError):  # SQLite does not notice damage within a value: measure it again.
                continue
            newest[key, implementation, device, compiler] = measurement
        return [Row(*identity, measurement) for identity, measurement in newest.items()]

    def get_blob(self, key: str) -> bytes | None:
        rows = self._blobs.read("SELECT used_at, checksum, CAST(data AS BLOB) FROM blobs WHERE key = ?", (key,))
        if not rows:
            return None
        used_at, checksum, data = rows[-1]
        if zlib.crc32(data) != checksum:  # Damaged code must never run.
            return None
        if time.time() - used_at > USE_RESOLUTION_S:
            self._blobs.write("UPDATE blobs SET used_at = ? WHERE key = ?", (time.time(), key))
        return data

    def put_blob(self, key: str, data: bytes) -> None:
        """Store compiled code or a verdict, evicting the blobs that went unused for longest."""
        if len(data) > min(self._max_blob_bytes, LARGEST_BLOB_BYTES):
            return
        record = (key, time.time(), len(data), zlib.crc32(data), data)
        self._blobs.write("INSERT OR REPLACE INTO blobs VALUES (?, ?, ?, ?, ?)", record)
        if self.blob_usage()[1] > self._max_blob_bytes:
            self.prune_blobs(self._max_blob_bytes)

    def get_file(self, key: str, file: BinaryIO) -> bool:
        """Write what `put_file` stored to `file`. False means that some of it is gone, and `file` holds no whole."""
        pieces = self.get_blob(f"file:{key}")
        if pieces is None:
            return False
        for piece in json.loads(pieces):
            if (data := self.get_blob(piece)) is None:
                return False
            file.write(data)
        return True

    def put_file(self, key: str, path: Path) -> None:
        """A piece is named by its contents, so two runs that store one key at once cannot mix their files."""
        if path.stat().st_size > self._max_blob_bytes:
            return
        pieces = []
        with path.open("rb") as file:
            while data := file.read(PIECE_BYTES):
                pieces.append(f"piece:{hashlib.sha256(data).hexdigest()}")
                self.put_blob(pieces[-1], data)
        self.put_blob(f"file:{key}", json.dumps(pieces).encode())

    def blob_usage(self) -> tuple[int, int]:
        """How many blobs there are, and their bytes."""
        rows = self._blobs.read("SELECT count(*), coalesce(sum(size), 0) FROM blobs")
        return sum(count for count, _ in rows), sum(size for _, size in rows)

    def prune_blobs(self, keep_bytes: int) -> int:
        """Delete all but the most recently used `keep_bytes`. Returns how many blobs went."""
        return self._blobs.write(
            """DELETE FROM blobs WHERE rowid IN (SELECT rowid FROM (
                SELECT rowid, sum(size) OVER (ORDER BY used_at DESC, rowid DESC) AS newer FROM blobs
            ) WHERE newer > ?)""",
            (keep_bytes,),
        )

    def compact(self) -> None:
        """Give the space of deleted rows back to the file system."""
        self._measurements.compact()
        self._blobs.compact()
