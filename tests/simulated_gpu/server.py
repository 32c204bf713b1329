"""The process that plays the device for one other process. `forward.c` is the other end of its standard input."""

import inspect
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

from simulated_gpu.device import Refusal
from simulated_gpu.driver import Driver, Int
from simulated_gpu.library import CALLS, FAULTS

_RETURN, _READ, _WRITE, _MEASURE_TEXT, _ALLOCATE, _FREE = range(6)
_CALL = struct.Struct("48s12Q")


class Host:
    """The calling process, and its memory."""

    def __init__(self, connection):
        self._stream = connection.makefile("rwb")
        self.thread = None

    def _order(self, kind, address=0, size=0, data=b"", answer_size=0):
        self._stream.write(struct.pack("3Q", kind, address, size))
        self._stream.write(data)
        self._stream.flush()
        return self._stream.read(answer_size)

    def calls(self):
        while call := self._stream.read(_CALL.size):
            name, self.thread, *words = _CALL.unpack(call)
            yield name.rstrip(b"\0").decode(), words

    def answer(self, status):
        self._order(_RETURN, size=status)

    def read(self, address, size):
        return self._order(_READ, address, size, answer_size=size)

    def write(self, address, data):
        self._order(_WRITE, address, len(data), data)

    def get(self, address, layout):
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def put(self, address, value, layout="Q"):
        self.write(address, struct.pack(layout, value))

    def text(self, address):
        return self.read(address, int.from_bytes(self._order(_MEASURE_TEXT, address, answer_size=8), "little")).decode()

    def allocate(self, size):
        return int.from_bytes(self._order(_ALLOCATE, size=size, answer_size=8), "little")

    def free(self, address):
        self._order(_FREE, address)


def serve(host, calls, faults):
    driver = Driver(host)
    for name, words in host.calls():
        parameters = inspect.signature(getattr(driver, name)).parameters.values()
        # The upper half of the register that carries an int is undefined.
        arguments = [word % 2**32 if each.annotation is Int else word for each, word in zip(parameters, words)]
        print(host.thread, name, *arguments, file=calls)
        try:
            driver.call(name, arguments)
        except Refusal as refusal:
            print(f"{name}: {refusal}", file=faults)
            host.answer(refusal.status)
        else:
            host.answer(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    folder = Path(sys.argv[1])
    with open(folder / CALLS, "a", 1) as calls, open(folder / FAULTS, "a", 1) as faults, suppress(ConnectionError):
        serve(Host(socket.socket(fileno=0)), calls, faults)
