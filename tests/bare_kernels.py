"""Kernels built straight from expressions, and many of them compiled as one module."""

from korch.dialects.expr import axes_of
from korch.dialects.primitive import Primitive
from korch.dialects.scalar import load
from korch.dialects.tensor import NUMPY_TYPES, Tensor
from korch.dialects.writer import value_name
from korch.passes.candidates.forming import place
from korch.passes.codegen.cpu import VectorGenerator
from korch.pipeline import hal
from korch.pipeline.compiler import iree_compile
from korch.pipeline.devices import find_device


def kernel_of(shape, body):
    output = Tensor(99, shape, body.dtype)
    return place([Primitive(output, body)], [output]).kernel


def elementwise(function, size, *dtypes):
    operands = [load(Tensor(number, (size,), dtype), axes_of([size])) for number, dtype in enumerate(dtypes)]
    return kernel_of((size,), function(*operands))


def compile_together(kernels):
    """For each kernel by name, a function from its inputs to its only output, in our own code for this CPU."""
    cpu, texts = find_device("cpu"), []
    generator, device = VectorGenerator(cpu.target), hal.get_device("local-sync", 1)
    for name, kernel in kernels.items():
        (output,), arguments = kernel.outputs, ", ".join(f"{value_name(each)}: {each.type}" for each in kernel.inputs)
        texts += [
            generator.executable(kernel, {**generator.seeds(kernel)[0], "vectors": 1}, f"kernel_{name}"),
            f"util.func public @{name}({arguments}) -> {output.type} {{",
            generator.call(kernel, {}, f"kernel_{name}"),
            f"util.return {value_name(output)} : {output.type} }}",
        ]
    program = hal.Program(hal.open_module(iree_compile("\n".join(texts), cpu.flags)), device)

    def function(name):
        def call(*arrays):
            (result,) = program.function(name)([hal.share(device, array) for array in arrays])
            return hal.mapped(result, NUMPY_TYPES[kernels[name].outputs[0].dtype])

        return call

    return {name: function(name) for name in kernels}
