import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ABOVE = {"dialects": ("korch.passes", "korch.pipeline"), "passes": ("korch.pipeline",)}
WORLD = ("iree.runtime", "subprocess", "sqlite3", "multiprocessing", "socket")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", ABOVE)
def test_imports_point_one_way_and_only_the_pipeline_touches_the_world(layer):
    paths = list((ROOT / layer).rglob("*.py"))
    assert paths
    assert [(path, name) for path in paths for name in imports(path) if name.startswith(ABOVE[layer] + WORLD)] == []


def test_optimizing_for_a_cpu_needs_no_optional_package(tmp_path):
    hidden = "import sys; sys.modules.update(dict.fromkeys(['triton', 'torch', 'ray', 'jax']))"
    outputs = [f"--output={tmp_path}/out.vmfb", f"--report={tmp_path}/out.html", f"--cache={tmp_path}"]
    command = [sys.executable, "-c", f"{hidden}; from korch.pipeline.cli import main; main()", "optimize"]
    subprocess.run([*command, ROOT / "docs/attention.mlir", "--target=cpu", "--estimate", *outputs], check=True)
    assert (tmp_path / "out.vmfb").exists()
