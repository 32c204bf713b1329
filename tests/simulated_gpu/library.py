"""Building a `libcuda.so.1` whose device is simulated, for other processes to load."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

from simulated_gpu.driver import Driver

CALLS, FAULTS = "calls.log", "faults.log"
_HERE = Path(__file__).resolve().parent


class Library:
    """Each process that loads it gets a device of its own. All of them log to `folder`."""

    def __init__(self, folder):
        self._folder = folder
        stubs = [_stub(name, function) for name, function in vars(Driver).items() if name.startswith("cu")]
        source = "\n".join([(_HERE / "forward.c").read_text(), *stubs])
        strings = {"PYTHON": sys.executable, "TESTS": _HERE.parent, "FOLDER": folder}
        flags = ["-shared", "-fPIC", "-pthread", *(f'-D{name}="{value}"' for name, value in strings.items())]
        subprocess.run(["cc", *flags, "-o", folder / "libcuda.so.1", "-xc", "-"], input=source, text=True, check=True)
        (folder / "libcuda.so").symlink_to("libcuda.so.1")  # The name that IREE opens.
        for log in (CALLS, FAULTS):
            (folder / log).touch()
        paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
        self.environment = os.environ | {"LD_LIBRARY_PATH": paths, "SIMULATED_GPU_CALLS": str(folder / CALLS)}

    def faults(self):
        """The calls that were refused. IREE ignores some errors, such as those of freeing."""
        return (self._folder / FAULTS).read_text().splitlines()


def _stub(name, function):
    arguments = list(inspect.signature(function).parameters)[1:]
    declared = ", ".join(f"word {each}_" for each in arguments)
    words = ", ".join(f"{each}_" for each in arguments)
    return f'int {name}({declared}) {{ word all[] = {{{words}}}; return forward("{name}", all, sizeof all); }}'
