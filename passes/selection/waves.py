"""Which kernels of a plan could run at once. Kernels are named by their places in the plan's launch order."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from graphlib import TopologicalSorter

from korch.dialects.graph import Graph
from korch.dialects.tensor import Tensor
from korch.passes.candidates.forming import Placement

Places = tuple[int, ...]


def waves(graph: Graph, plan: Sequence[Placement]) -> list[list[int]]:
    """The kernels by their depth in the plan. Those of a wave are independent, and need only earlier waves."""
    breaks = _breaks(graph)
    depths: list[int] = []
    found: dict[tuple[int, int], list[int]] = defaultdict(list)
    for place, (placement, needed) in enumerate(zip(plan, _needs(plan))):
        depths.append(1 + max((depths[each] for each in needed), default=0))
        stretch = bisect_left(breaks, min(graph.ranks[tensor] for tensor in placement.outputs))
        found[stretch, depths[place]].append(place)
    return [found[key] for key in sorted(found)]


def launch_order(plan: Sequence[Placement], launches: Sequence[Places]) -> list[Places]:
    """Launches that each hold kernels of one wave, as near to the plan's own order as their inputs allow."""
    needs, launch_of = _needs(plan), {place: launch for launch in launches for place in launch}
    sorter = TopologicalSorter(
        {launch: [launch_of[each] for place in launch for each in needs[place]] for launch in launches}
    )
    sorter.prepare()
    ready: list[Places] = []
    order = []
    while sorter.is_active():
        for launch in sorter.get_ready():
            heapq.heappush(ready, launch)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def _needs(plan: Sequence[Placement]) -> list[list[int]]:
    writers: dict[Tensor, int] = {}
    needs = []
    for place, placement in enumerate(plan):
        needs.append([writers[tensor] for tensor in placement.inputs if tensor in writers])
        for tensor in placement.outputs:
            writers.setdefault(tensor, place)
    return needs


def _breaks(graph: Graph) -> list[int]:
    """The places in the block of the ops that no kernel may move past: a source follows them, and may need them."""
    places = {op.operation: place for place, op in enumerate(graph.block.operations)}
    last_source = max((graph.ranks[tensor] for tensor in graph.sources), default=-1)
    return sorted(places[sink.user] for sink in graph.sinks if places[sink.user] <= last_source)
