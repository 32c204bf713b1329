"""Run with `lit lit_tests`, in an environment that has korch's `test` extra."""

import os
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]  # lit provides it.
config.name = "korch"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.substitutions += [
    ("%irdl", str(Path(__file__).parent.parent / "dialects" / "korch.irdl.mlir")),
    ("%opt", "korch-opt %s --split-input-file --mlir-print-local-scope"),
]
