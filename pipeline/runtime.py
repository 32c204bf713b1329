"""Running a compiled module on NumPy arrays. Nothing here loads the compiler."""

import io
import mmap
import os
import platform
import subprocess
import threading
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from iree import _runtime_libs
from numpy.typing import ArrayLike

from korch.dialects.errors import KorchError
from korch.pipeline import hal
from korch.pipeline.archive import Archive, archive_path
from korch.pipeline.binding import BIND, Binding, PlainCalls, can_bind, gpu_library, shapes_of
from korch.pipeline.files import atomic_write
from korch.pipeline.frontends.arrays import conform, format_shapes
from korch.pipeline.frontends.files import check_readable
from korch.pipeline.signature import REFLECTION_KEY, VARIANT_KEY, Signature, Sizes, describe

__all__ = ["Module", "describe", "load"]

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

# A smaller output is copied, which is quicker than finding out whether it has to be.
_COPIED_BYTES = 1 << 16


class Module:
    """A compiled model. It opens its device at the first call, and any thread may call it."""

    def __init__(
        self,
        vmfb: bytes | str | os.PathLike[str],
        *,
        plan: dict[str, Any] | None = None,
        threads: int | None = None,
        archive: str | os.PathLike[str] | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise KorchError("the number of threads must be at least 1")
        name = "the module" if isinstance(vmfb, bytes) else str(vmfb)
        self._memory = _map_whole(vmfb, name)
        try:
            self._module = hal.open_module(self._memory)
        except (RuntimeError, ValueError) as error:
            raise KorchError(f"IREE's runtime cannot open {name}: {hal.status_message(error)}") from error
        reflections = {each: self._module.lookup_function(each).reflection for each in self._module.function_names}
        described = [each for each, reflection in reflections.items() if REFLECTION_KEY in reflection]
        if not described:
            raise KorchError(f"{name} was not made by korch: run it with iree-run-module")
        self._entry = described[0]
        self.signature = Signature.from_json(reflections[self._entry][REFLECTION_KEY])
        variants = [Signature.from_json(each[VARIANT_KEY]) for each in reflections.values() if VARIANT_KEY in each]
        variants.sort(key=lambda each: self.signature.shapes.index(shapes_of(each.inputs)))
        self._variants = variants or [self.signature]
        self.archive = Archive(archive or archive_path(name)) if self.signature.has_archive else None
        self.inputs = self.signature.inputs
        self.outputs = self.signature.outputs
        self.plan = plan
        self.threads = threads or min(self.signature.threads, len(os.sched_getaffinity(0)))
        self._runner: Runner | None = None
        self._opening = threading.Lock()

    def __call__(self, /, *arrays: ArrayLike, **named: ArrayLike) -> np.ndarray | tuple[np.ndarray, ...]:
        """The model's only output, or a tuple of them. Inputs go by position or by name."""
        outputs = self.run(self._in_order(arrays, named) if named or len(arrays) != len(self.inputs) else arrays)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, arrays: Sequence[ArrayLike]) -> list[np.ndarray]:
        """All outputs, for all inputs in order. No output shares memory with anything else."""
        is_resident = self.is_resident(arrays)
        given: Sequence[Any] = (
            arrays if is_resident else [conform(*each) for each in zip(self.inputs, arrays, strict=True)]
        )
        if self.signature.shapes:
            self._check_shapes(shapes_of(given))
        try:
            runner = self._runner or self.open()
            return self._plain_calls(given) if is_resident else runner(given)
        except (RuntimeError, ValueError, IndexError) as error:
            raise KorchError(f"the module failed: {hal.status_message(error)}") from error

    def is_resident(self, arrays: Sequence[object]) -> bool:
        """Whether `run` takes these PyTorch or CuPy arrays, and gives such outputs, with no trip to the host."""
        return (
            self.signature.driver == "cuda" and gpu_library(arrays) is not None and all(map(can_bind, self._variants))
        )

    def bind(self) -> Binding:
        """New input and output buffers on the device, for calls that allocate and copy nothing."""
        self.open()
        return Binding(self._program, self._entry, self.signature)

    def open(self) -> Runner:
        """Load the module on its device now, or raise because this machine cannot run it."""
        with self._opening:
            if self._runner is None:
                self._runner = self._make_runner()
            return self._runner

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the .vmfb, and beside it the .irpa if there is one, whole or not at all."""
        with atomic_write(path) as file:
            self._write(file, Path(path).suffix.lower())
            if self.archive:
                file.flush()  # If the disk is full, the older pair of files stays.
                self.archive.save(archive_path(path))

    def _write(self, file: BinaryIO, suffix: str) -> None:
        file.write(self._memory)

    def _check_shapes(self, given: Sizes) -> None:
        if given not in self.signature.shapes:
            known = "; ".join(format_shapes(self.inputs, sizes) for sizes in self.signature.shapes)
            raise KorchError(f"the module has no plan for {format_shapes(self.inputs, given)}. It takes: {known}")

    def _in_order(self, arrays: Sequence[ArrayLike], named: Mapping[str, ArrayLike]) -> list[ArrayLike]:
        names = [spec.name for spec in self.inputs]
        listed = f"its inputs are: {', '.join(map(repr, names)) or 'none'}"
        if len(arrays) > len(names):
            raise KorchError(f"the model was given {len(arrays)} arrays, but {listed}")
        for name in named:
            if name not in names:
                raise KorchError(f"the model has no input named {name!r}; {listed}")
            if name in names[: len(arrays)]:
                raise KorchError(f"input {name!r} was given twice")
        if missing := [name for name in names[len(arrays) :] if name not in named]:
            raise KorchError(f"the model lacks an array for {', '.join(map(repr, missing))}; {listed}")
        return [*arrays, *(named[name] for name in names[len(arrays) :])]

    def _make_runner(self) -> Runner:
        is_on_host = self.signature.driver.startswith("local")
        if is_on_host:
            _check_cpu(self.signature)
        is_replayed = BIND in self._module.function_names
        device = hal.get_device(self.signature.driver, self.threads, is_replayed)
        try:
            with hal.using(self.signature.driver):
                self._program = hal.Program(self._module, device, self.archive and self.archive.index)
            invoke = self._program.function(self._entry)
        except (RuntimeError, ValueError, IndexError) as error:
            raise KorchError(f"the module does not load on this device: {hal.status_message(error)}") from error
        self._plain_calls = PlainCalls(self._program, self._entry, self._variants)
        if is_replayed and not is_on_host:
            return self._plain_calls
        types = [spec.dtype for spec in self.outputs]
        staging, lock = hal.Staging(device), threading.Lock()

        def run_on_host(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            with lock:
                held, views = staging.share(arrays)
                return _unshared([hal.mapped(view, dtype) for view, dtype in zip(invoke(views), types)], held)

        def run_on_device(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            with hal.using(self.signature.driver):
                results = invoke([hal.upload(device, array) for array in arrays])
                return [hal.download(device, view, dtype) for view, dtype in zip(results, types)]

        return run_on_host if is_on_host else run_on_device


def load(path: str | os.PathLike[str], threads: int | None = None) -> Module:
    """Open a .vmfb that korch made, ready to run on this machine."""
    module = Module(path, threads=threads)
    if module.archive:
        module.archive.verify()
    module.open()
    return module


def _map_whole(vmfb: bytes | str | os.PathLike[str], name: str) -> mmap.mmap:
    if isinstance(vmfb, bytes):
        _check_sums(io.BytesIO(vmfb), name)
        return hal.aligned_copy(vmfb)
    check_readable(Path(vmfb))
    with open(vmfb, "rb") as file:
        _check_sums(file, name)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _check_sums(file: io.BufferedIOBase, name: str) -> None:
    """A .vmfb is also a zip archive, with a checksum over its code and each of its weights. IREE reads none of them."""
    try:
        with zipfile.ZipFile(file) as archive:
            is_whole = "module.fb" in archive.namelist() and archive.testzip() is None
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError):
        is_whole = False
    if not is_whole:
        raise KorchError(f"{name} is damaged, cut off, or not a .vmfb module")


def _unshared(outputs: Sequence[np.ndarray], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A function may return an input, or one value twice."""
    fresh: list[np.ndarray] = []
    for output in outputs:
        is_copied = output.nbytes < _COPIED_BYTES or any(np.may_share_memory(output, x) for x in (*inputs, *fresh))
        fresh.append(output.copy() if is_copied else output)
    return fresh


def _check_cpu(signature: Signature) -> None:
    advice = "optimize the model again on this machine"
    if signature.machine != platform.machine():
        raise KorchError(f"the module is for {signature.machine} CPUs, and this is {platform.machine()}: {advice}")
    if missing := sorted(absent_cpu_features().intersection(signature.features)):
        raise KorchError(f"the module needs instructions that this CPU lacks ({', '.join(missing)}): {advice}")


@cache
def absent_cpu_features() -> frozenset[str]:
    """The instruction sets that IREE's runtime knows and does not find here, by LLVM's names."""
    tool = Path(_runtime_libs.library_path, "iree-cpuinfo")
    report = subprocess.run([tool], capture_output=True, text=True, check=True).stdout.split()
    return frozenset(name for name, is_present in zip(report[::2], report[1::2]) if is_present == "0")
