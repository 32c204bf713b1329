"""Digests of what a result depends on, for the cache's keys."""

import hashlib
from collections.abc import Iterable
from functools import cache
from importlib import resources
from types import SimpleNamespace

import numpy as np
from iree.compiler import ir

from korch.pipeline.compiler import IREE_VERSION


@cache
def package_digest(package: str) -> str:
    digest = hashlib.sha256()
    folders = [resources.files(package)]
    while folders:
        for entry in sorted(folders.pop().iterdir(), key=lambda each: each.name):
            if entry.is_dir():
                folders.append(entry)
            elif entry.name.endswith(".py"):
                digest.update(entry.read_bytes())
    return digest.hexdigest()


def module_digest(module: ir.Operation) -> str:
    """It covers the weights."""
    digest = hashlib.sha256()
    module.write_bytecode(SimpleNamespace(write=digest.update))
    return digest.hexdigest()


def result_key(kind: str, inputs: Iterable[np.ndarray], *facts: object) -> str:
    """For what this very korch worked out from these inputs. `facts` are all else that the result depends on."""
    digest = hashlib.sha256(repr((package_digest("korch"), IREE_VERSION, np.__version__, *facts)).encode())
    for array in inputs:
        digest.update(repr((array.dtype.name, array.shape)).encode())
        digest.update(array.tobytes())
    return f"{kind}:{digest.hexdigest()}"
