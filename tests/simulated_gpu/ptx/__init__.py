"""An emulator of PTX in NumPy, which runs all the threads of many blocks in step.

Whatever the hardware leaves undefined is poison or a `Fault`, and asynchronous work is done as late as it may be.
"""

from simulated_gpu.ptx.entry import Entry, parse
from simulated_gpu.ptx.memory import Fault, Memory

__all__ = ["Entry", "Fault", "Memory", "parse"]
