"""Our own forms of the ATen ops that IREE's importer lacks, or makes slow or wrong."""

from typing import Any

import torch
from torch._decomp import get_decompositions

# Each files its forms in the table.
from korch.pipeline.frontends.pytorch.decompositions import (  # noqa: F401
    attention,
    elementwise,
    indexing,
    norms,
    ordering,
    windows,
)
from korch.pipeline.frontends.pytorch.decompositions.table import OWN, aten
from korch.pipeline.frontends.pytorch.decompositions.unsigned import unsigned_forms

# Left whole, because their core forms also compute indices, or gather through tables.
_KEPT = (aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default)
# Core ops that the importer refuses for some arguments, or makes a loop of. PyTorch has forms of them that gather.
_RESAMPLING = (aten.upsample_bilinear2d, aten.upsample_nearest2d, aten.grid_sampler_2d, aten._adaptive_avg_pool2d)


def decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    # A view was traced for the strides of PyTorch's own results, and a decomposition may give others.
    _rename(program, aten.view.default, aten.reshape.default)
    table = torch.export.default_decompositions()
    for op in _KEPT:
        table.pop(op)
    table.pop(aten._unsafe_index_put.default)  # What our `index_put` becomes, which must not be asked about again.
    table.update(get_decompositions(_RESAMPLING) | OWN)
    program = program.run_decompositions(table)
    if forms := unsigned_forms(program.graph):
        program = program.run_decompositions(forms)
    _rename(program, aten._unsafe_index_put.default, aten.index_put.default)
    return program


def _rename(program: torch.export.ExportedProgram, old: Any, new: Any) -> None:
    for node in program.graph.find_nodes(op="call_function", target=old):
        node.target = new
    program.graph_module.recompile()
