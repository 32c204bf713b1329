"""Where things go in the picture of a plan: a row for each kernel, with its primitives from left to right."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from korch.pipeline.report.folding import Run, fold
from korch.pipeline.report.wording import Entry

ROW_HEIGHT = 38
GUTTER = 76  # For the edges between kernels.
KERNEL_WIDTH = 510
_GAP, _CHARACTER, _PADDING = 10, 6.1, 10
_MAX_NODE_WIDTH = 170


@dataclass(frozen=True)
class Node:
    primitive: Entry
    label: str
    x: float
    width: float


@dataclass(frozen=True)
class Row:
    copies: range  # The kernels that it stands for, by their places in the plan.
    kernel: Entry
    y: int  # Of its middle.
    nodes: list[Node]
    latency_us: float  # Of all the copies.

    @property
    def width(self) -> float:
        return self.nodes[-1].x + self.nodes[-1].width + _GAP / 2 - GUTTER

    @property
    def edges(self) -> list[str]:
        """SVG paths. An edge that skips a primitive bends over it."""
        paths = []
        for place, node in enumerate(self.nodes):
            for read in node.primitive["reads"]:
                source = self.nodes[read]
                if read == place - 1:
                    paths.append(f"M{source.x + source.width:.0f} {self.y}H{node.x:.0f}")
                else:
                    start, end = source.x + source.width / 2, node.x + node.width / 2
                    paths.append(f"M{start:.0f} {self.y - 9}v-4H{end:.0f}v4")
        return paths


@dataclass(frozen=True)
class Drawing:
    rows: list[Row]
    edges: list[str]
    brackets: list[tuple[Run, int]]  # Each repeated run, and the y of its top.

    @classmethod
    def of(cls, kernels: Sequence[Entry]) -> "Drawing":
        rows: list[Row] = []
        brackets = []
        for run in fold([kernel["key"] for kernel in kernels]):
            if run.repeats > 1:
                brackets.append((run, len(rows) * ROW_HEIGHT))
            for copies in map(run.copies, range(run.length)):
                kernel, y = kernels[copies[0]], len(rows) * ROW_HEIGHT + ROW_HEIGHT // 2
                rows.append(Row(copies, kernel, y, _nodes(kernel), sum(kernels[i]["latency_us"] for i in copies)))
        heights = {place: row.y for row in rows for place in row.copies}
        edges = {_arc(heights[read], row.y): None for row in rows for read in row.kernel["reads"]}
        return cls(rows, list(edges), brackets)


def _arc(start: int, end: int) -> str:
    if end - start == ROW_HEIGHT:
        return f"M{GUTTER + 22} {start + 15}V{end - 15}"
    bulge = GUTTER - min(14 * ((end - start) / ROW_HEIGHT) ** 0.6, GUTTER)
    return f"M{GUTTER} {start + 4}C{bulge:.0f} {start + 4} {bulge:.0f} {end - 4} {GUTTER} {end - 4}"


def _nodes(kernel: Entry) -> list[Node]:
    primitives = kernel["nodes"]
    for parts in 2, 1:
        names = [_short_name(each["op"], parts) or each["kind"] for each in primitives]
        wanted = [min(len(name) * _CHARACTER + _PADDING, _MAX_NODE_WIDTH) for name in names]
        scale = min(1, (KERNEL_WIDTH - _GAP * len(names)) / sum(wanted))
        if scale == 1:
            break
    nodes, x = [], GUTTER + _GAP / 2
    for primitive, name, width in zip(primitives, names, (each * scale for each in wanted)):
        room = max(round((width - _PADDING) / _CHARACTER), 2)
        nodes.append(Node(primitive, name if len(name) <= room else f"{name[: room - 1]}…", x, width))
        x += width + _GAP
    return nodes


def _short_name(op: str, parts: int) -> str:
    """The end of a name that is a path: "/encoder/layer.0/query/MatMul" gives "query/MatMul" or "MatMul"."""
    return "/".join(re.findall("[^/]+", op)[-parts:])
