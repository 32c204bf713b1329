"""A SQLite file that a run can do without."""

import logging
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from korch.dialects.errors import KorchError

BUSY_TIMEOUT_S = 30

logger = logging.getLogger(__name__)


class Database:
    """Once the file fails, as when it is corrupt, read-only or full, new rows go to memory with one warning.

    The file is left as it is, and read for as long as it can be. With `strict`, a failure is a KorchError.
    SQLite's default journal makes each write whole under `kill -9`. Unlike a write-ahead log, it also
    works in a read-only directory and on a network file system.
    """

    def __init__(self, path: Path, schema: str, *, strict: bool) -> None:
        self.path = path
        self._strict = strict
        self._failed = False
        self._memory = sqlite3.connect(":memory:")
        self._memory.executescript(schema)
        self._file: sqlite3.Connection | None = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = sqlite3.connect(path, timeout=BUSY_TIMEOUT_S)
            self._file.executescript(schema)
        except (OSError, sqlite3.Error) as error:
            self._fail(error)

    def read(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        """The file's rows, followed by the newer ones in memory."""
        rows = []
        if self._file is not None:
            try:
                rows = self._file.execute(query, parameters).fetchall()
            except sqlite3.Error as error:
                self._fail(error)
        return rows + self._memory.execute(query, parameters).fetchall() if self._failed else rows

    def write(self, statement: str, *rows: Sequence[object]) -> int:
        """Run the statement for each row, in one transaction. Returns how many rows changed."""
        if self._file is not None and not self._failed:
            try:
                return _commit(self._file, statement, rows)
            except sqlite3.Error as error:
                self._fail(error)
        return _commit(self._memory, statement, rows)

    def compact(self) -> None:
        if self._file is not None:
            try:
                self._file.execute("VACUUM")
            except sqlite3.Error as error:
                self._fail(error)

    def close(self) -> None:
        self._memory.close()
        if self._file is not None:
            self._file.close()

    def _fail(self, error: Exception) -> None:
        message = f"cannot use the cache file {self.path}: {error}."
        if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            message += " Delete it to start afresh."
        if self._strict:
            raise KorchError(message) from error
        if not self._failed:
            logger.warning("%s This run goes on, but adds nothing to it.", message)
        self._failed = True


def _commit(connection: sqlite3.Connection, statement: str, rows: Iterable[Sequence[object]]) -> int:
    with connection:
        return connection.executemany(statement, rows).rowcount
