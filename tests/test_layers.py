import ast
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
