"""The most multiply-adds that this CPU does, measured with a loop that does nothing else."""

import timeit

import numpy as np

from korch.pipeline import hal
from korch.pipeline.compiler import iree_compile
from korch.pipeline.devices import Device, find_device

CHAINS = 12  # Enough independent sums to hide the multiplier's latency.
STEPS = 4_000_000


def peak_gflops(device: Device) -> float:
    threads, lanes = device.target.processors, device.target.vector_bytes // 4
    size = threads * CHAINS * lanes
    vector, tensor = f"vector<{lanes}xf32>", f"tensor<{size}xf32>"
    memory = f"memref<{threads}x{CHAINS}x{lanes}xf32>"

    def each(text: str, separator: str = "\n") -> str:
        return separator.join(text.replace("@", str(chain)) for chain in range(CHAINS))

    source = f"""
    stream.executable private @peak {{
      stream.executable.export public @peak workgroups() -> (index, index, index) {{
        %threads = arith.constant {threads} : index
        %one = arith.constant 1 : index
        stream.return %threads, %one, %one : index, index, index
      }}
      builtin.module {{ func.func @peak(%binding: !stream.binding) {{
        {each("%c@ = arith.constant @ : index")}
        %steps = arith.constant {STEPS} : index
        %data = stream.binding.subspan %binding[%c0] : !stream.binding -> {memory}
        %thread = stream.dispatch.workgroup.id[0] : index
        {each(f"%x@ = vector.load %data[%thread, %c@, %c0] : {memory}, {vector}")}
        {each("%sum@", ", ")} = scf.for %step = %c0 to %steps step %c1
            iter_args({each("%old@ = %x@", ", ")}) -> ({each(vector, ", ")}) {{
          {each(f"%new@ = vector.fma %x0, %x0, %old@ : {vector}")}
          scf.yield {each("%new@", ", ")} : {each(vector, ", ")}
        }}
        {each(f"vector.store %sum@, %data[%thread, %c@, %c0] : {memory}, {vector}")}
        return
      }} }}
    }}
    util.func public @main(%data: {tensor}) -> {tensor} {{
      %result = flow.dispatch @peak::@peak(%data) : ({tensor}) -> %data
      util.return %result : {tensor}
    }}"""
    opened = hal.get_device(device.driver, threads)
    run = hal.Program(hal.open_module(iree_compile(source, device.flags)), opened).function("main")
    data = [hal.upload(opened, np.zeros(size, np.float32))]
    return 2 * size * STEPS / min(timeit.repeat(lambda: run(data), number=1, repeat=50)) / 1e9


if __name__ == "__main__":
    print(f"{peak_gflops(find_device('cpu')):.0f} GFLOP/s")
