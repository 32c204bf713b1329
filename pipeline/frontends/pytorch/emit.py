"""Hands an exported program to IREE's importer, and gives back linalg with the weights attached."""

import re

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from korch.dialects.errors import KorchError
from korch.pipeline.compiler import CompileError
from korch.pipeline.frontends.lowering import attach_constants, lower_to_linalg
from korch.pipeline.frontends.messages import brief
from korch.pipeline.frontends.pytorch.sorts import rank_nan_highest
from korch.pipeline.frontends.pytorch.tensors import numpy_type, to_numpy

_MAX_FOLDED_ELEMENTS = 1 << 20

Constants = dict[Node, torch.Tensor]


def to_linalg(program: torch.export.ExportedProgram) -> ir.Module:
    _check_is_pure(program)
    graph = program.graph
    state = {**program.state_dict, **program.constants}
    specs = zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    weights = {node: state[spec.target] for node, spec in specs if spec.kind != InputKind.USER_INPUT}
    inputs = [node for node in graph.find_nodes(op="placeholder") if node not in weights]
    flat, constants = _with_constants_as_arguments(graph, inputs, _fold(graph, weights))

    importer = FxImporter()
    try:
        owner = GraphModule(torch.nn.Module(), flat)  # The importer keeps the indices of `as_strided` in it.
        importer.import_stateless_graph(owner.graph)
        module = lower_to_linalg(importer.module)
    except (CompileError, NotImplementedError, TypeError, ValueError, KeyError, AssertionError) as error:
        unknown = re.search(r'torch\.operator "torch\.([\w.]+)"', str(importer.module))
        cause = f"it has no rule for {unknown[1]}" if unknown else brief(error)
        raise KorchError(f"IREE cannot import the model: {cause}") from error
    rank_nan_highest(module)
    attach_constants(module, list(map(to_numpy, constants)))
    return module


def _check_is_pure(program: torch.export.ExportedProgram) -> None:
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            what = "an input" if spec.kind == OutputKind.USER_INPUT_MUTATION else f"its state ({spec.target})"
            raise KorchError(f"the model changes {what} in place, which is not supported")
    for node in program.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise KorchError(f"the model draws random numbers ({node.target}): call model.eval() first")
        if node.op == "get_attr":
            raise KorchError("the model has control flow that depends on its data, which is not supported")
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            numpy_type(value.dtype)
            if not all(isinstance(size, int) for size in value.shape):
                raise KorchError(f"the shape of {node.target}'s result depends on the data, which is not supported")


def _fold(graph: Graph, weights: Constants) -> Constants:
    """PyTorch computes the masks, positions and scales that no input decides."""
    known = dict(weights)
    for node in graph.nodes:
        value = node.meta.get("val")
        is_small = not isinstance(value, torch.Tensor) or value.numel() <= _MAX_FOLDED_ELEMENTS
        if node.op == "call_function" and is_small and all(each in known for each in node.all_input_nodes):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)
    return known


def _is_view(node: Node) -> bool:
    """A view of a constant stays an op, which keeps a broadcast visible and a transposed weight uncopied."""
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten.clone.default


def _with_constants_as_arguments(
    graph: Graph, inputs: list[Node], known: Constants
) -> tuple[Graph, list[torch.Tensor]]:
    """The live part of `graph`, with arguments for `inputs` and then for the constants, which are never copied."""
    live, pending = set(), [graph.output_node()]
    held = {node for node, value in known.items() if isinstance(value, torch.Tensor) and not _is_view(node)}
    while pending:
        if (node := pending.pop()) not in live:
            live.add(node)
            pending += [] if node in held else node.all_input_nodes
    constants = [node for node in graph.nodes if node in live and node in held]

    flat, copies = Graph(), {}
    for node in (*inputs, *constants):
        copies[node] = flat.placeholder(node.name)
        copies[node].meta["val"] = node.meta["val"]
    for node in graph.nodes:
        if node in live and node not in copies:
            copies[node] = flat.node_copy(node, copies.__getitem__)
    return flat, [known[node] for node in constants]
