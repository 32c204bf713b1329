"""Runs an imported model with stock IREE, so that the front ends are tested apart from the optimizer."""

from korch.pipeline import hal
from korch.pipeline.compiler import bytecode, iree_compile
from korch.pipeline.devices import find_device
from korch.pipeline.signature import entry_function


def run_stock(model, arrays=None):
    device = hal.get_device("local-sync", 1)
    vmfb = iree_compile(bytecode(model.module.operation), find_device("cpu").flags)
    name = entry_function(model.module.operation).attributes["sym_name"].value
    function = hal.Program(hal.open_module(vmfb), device).function(name)
    results = function([hal.upload(device, array) for array in arrays or model.samples])
    return [hal.download(device, view, spec.dtype) for view, spec in zip(results, model.outputs, strict=True)]
