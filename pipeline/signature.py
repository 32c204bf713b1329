"""What a compiled module says about itself, in the reflection data of its entry function."""

import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import ml_dtypes  # noqa: F401  It makes "bfloat16" the name of a NumPy type.
import numpy as np

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.model import TensorSpec

if TYPE_CHECKING:
    from iree.compiler import ir

    from korch.pipeline.devices import Device

REFLECTION_KEY = "korch.signature"
VARIANT_KEY = "korch.variant"  # In a module with several plans, the signature of the function for each.
_FORMAT = 1

Sizes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    precision: str
    driver: str
    machine: str  # This, `features` and `threads` are about the CPU that runs the kernels, if one does.
    features: tuple[str, ...]
    threads: int
    # For a module with several plans, the shapes of all inputs for each. `inputs` is DYNAMIC where they differ.
    shapes: tuple[Sizes, ...] = ()
    has_archive: bool = False  # Whether its weights are in an .irpa.

    def to_json(self) -> str:
        specs = {
            side: [[spec.name, list(map(int, spec.shape)), np.dtype(spec.dtype).name] for spec in getattr(self, side)]
            for side in ("inputs", "outputs")
        }
        return json.dumps({"format": _FORMAT, **vars(self), **specs})

    @classmethod
    def from_json(cls, text: str) -> "Signature":
        fields = json.loads(text)
        if (found := fields["format"]) != _FORMAT:
            raise KorchError(f"the module has format {found}, and this korch reads {_FORMAT}: optimize the model again")
        inputs, outputs = (
            tuple(TensorSpec(name, tuple(shape), np.dtype(dtype)) for name, shape, dtype in fields[side])
            for side in ("inputs", "outputs")
        )
        device = fields["driver"], fields["machine"], tuple(fields["features"]), fields["threads"]
        shapes = tuple(tuple(map(tuple, sizes)) for sizes in fields.get("shapes", ()))
        return cls(inputs, outputs, fields["precision"], *device, shapes, fields.get("has_archive", False))


def entry_function(module: "ir.Operation") -> "ir.Operation":
    """The first public function, which computes the model."""
    for op in module.regions[0].blocks[0].operations:
        is_public = "sym_visibility" not in op.attributes or op.attributes["sym_visibility"].value == "public"
        if op.operation.name in ("func.func", "util.func") and is_public:
            return op.operation
    raise KorchError("the module has no public function")


def describe(
    module: "ir.Operation",
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    device: "Device",
    *,
    shapes: Sequence[Sizes] = (),
    has_archive: bool = False,
) -> None:
    """Record the signature on the entry function, from where `iree-compile` carries it into the .vmfb."""
    from iree.compiler import ir  # Running a module must not load the compiler.

    features = tuple(sorted(set(device.features)))
    precision, threads = device.target.precision, device.target.processors
    host = device.driver, platform.machine(), features, threads
    signature = Signature(tuple(inputs), tuple(outputs), precision, *host, tuple(shapes), has_archive)
    attributes = entry_function(module).attributes
    present = attributes["iree.reflection"] if "iree.reflection" in attributes else ()  # noqa: SIM401
    with module.context:
        entries = {named.name: named.attr for named in present}
        entries[REFLECTION_KEY] = ir.StringAttr.get(signature.to_json())
        attributes["iree.reflection"] = ir.DictAttr.get(entries)
