"""Measurements as a JSON file, to carry between machines. It holds no code, so merging one runs nothing."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from korch.dialects.errors import KorchError
from korch.pipeline.cache import Measurement, Row
from korch.pipeline.files import atomic_write

FORMAT = "korch-measurements"
VERSION = 1
IDENTITY = ("key", "implementation", "device", "compiler")


def write_export(rows: Iterable[Row], path: Path) -> None:
    records = []
    for row in rows:
        failure = row.measurement.failure
        record = {name: getattr(row, name) for name in IDENTITY}
        record["latency_us"] = row.measurement.latency_us
        record["failure"] = failure and failure.partition("\n")[0]  # The later lines of a diagnostic quote code.
        record["features"] = row.measurement.features
        records.append(record)
    with atomic_write(path) as file:
        file.write(json.dumps({"format": FORMAT, "version": VERSION, "measurements": records}).encode())


def read_export(path: Path) -> list[Row]:
    try:
        document = json.loads(path.read_bytes(), parse_int=float)
    except OSError as error:
        raise KorchError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise KorchError(f"{path} is not a whole JSON file: {error}") from error

    match document:
        case {"format": name, "version": float(version), "measurements": list(records)} if name == FORMAT:
            if version != VERSION:
                raise KorchError(f"{path} has format version {version:g}, and this korch reads version {VERSION}")
        case _:
            raise KorchError(f"{path} was not written by `korch cache export`")

    rows = []
    for number, record in enumerate(records, start=1):
        if not _is_well_formed(record):
            raise KorchError(f"{path}: measurement {number} is malformed")
        measurement = Measurement(record["latency_us"], record["failure"], record["features"])
        rows.append(Row(record["key"], record["implementation"], record["device"], record["compiler"], measurement))
    return rows


def _is_well_formed(record: Any) -> bool:
    match record:
        case {"latency_us": float(latency_us), "failure": None, "features": dict(features)}:
            if not 0 <= latency_us < math.inf:
                return False
        case {"latency_us": None, "failure": str(), "features": dict(features)}:
            pass
        case _:
            return False
    named = all(isinstance(record.get(name), str) for name in IDENTITY)
    return named and all(isinstance(value, float) for value in features.values())
