"""The device that IREE has assigned to a module."""

import re
from dataclasses import replace

from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.pipeline.devices import Device, cpu_configuration, cpu_features, cpu_target, find_device, host_configuration


def device_of(module: ir.Operation, name: str | None, precision: str, threads: int | None) -> Device:
    """`name`, a `--target`, must agree with the module's backend, and then decides."""
    values = [op.attributes["initial_value"] for op in module.regions[0].blocks[0].operations if _is_device(op)]
    text = " ".join(dict.fromkeys(map(str, values)))
    backends = re.findall(r'#hal\.executable\.target<"([^"]*)"', text)
    if not backends:
        return find_device(name, precision, threads)
    if backends not in (["llvm-cpu"], ["cuda"]):
        raise KorchError(
            f"the module is compiled for {' and '.join(backends)}, and korch takes one llvm-cpu or cuda target"
        )
    if name is not None and name.startswith("cuda") != (backends == ["cuda"]):
        raise KorchError(f"the target '{name}' differs from the module's, which is {backends[0]}")
    if backends == ["cuda"]:
        (arch,) = re.findall(r'\barch = "([^"]*)"', text)
        return find_device(name or f"cuda:{arch}", precision, threads)
    return _cpu(cpu_configuration(text), precision, threads)


def _is_device(op: ir.OpView) -> bool:
    is_defined = op.operation.name == "util.global" and "initial_value" in op.attributes
    return is_defined and str(op.attributes["type"]) == "!hal.device"


def _cpu(configuration: dict, precision: str, threads: int | None) -> Device:
    host = find_device("cpu", precision, threads)
    target, features = cpu_target(configuration, threads, precision), cpu_features(configuration)
    machine, host_machine = (each["target_triple"].partition("-")[0] for each in (configuration, host_configuration()))
    flags = (
        *(flag for flag in host.flags if not flag.startswith("--iree-llvmcpu-target-")),
        f"--iree-llvmcpu-target-triple={configuration['target_triple']}",
        f"--iree-llvmcpu-target-cpu={target.arch}",
        f"--iree-llvmcpu-target-cpu-features={configuration.get('cpu_features', '')}",
    )
    is_present = machine == host_machine and set(features) <= set(host.features)
    return replace(host, target=target, flags=flags, features=features, is_present=is_present)
