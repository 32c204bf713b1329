"""`korch-opt`: korch's passes behind the command line of `mlir-opt`."""

import argparse
import re
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from iree.compiler import ir

from korch.dialects.errors import KorchError, Unsupported
from korch.dialects.verify import faults
from korch.passes.base import Pass
from korch.passes.fission import Fission
from korch.pipeline.compiler import bytecode
from korch.pipeline.diagnostics import Diagnostic, collecting, place_of, remark_at, remarks_after_fission
from korch.pipeline.extensions import load_extension
from korch.pipeline.files import atomic_write, check_writable
from korch.pipeline.opt.arguments import parse_arguments
from korch.pipeline.opt.expectations import mismatches
from korch.pipeline.opt.pass_pipeline import name_of
from korch.pipeline.passes import run_passes
from korch.pipeline.whole_pass import Optimize

_MARKER = b"// -----"
_BYTECODE_MAGIC = b"ML\xefR"
_NO_FILE = "-"  # MLIR's name for text that was parsed from memory.


class _InvalidModule(Exception):
    """The verifiers have reported why."""


class _Driver:
    def __init__(self, arguments: argparse.Namespace, passes: Sequence[Pass]) -> None:
        self._arguments, self._passes = arguments, passes
        self._name = "<stdin>" if arguments.input == "-" else arguments.input
        self.seconds: dict[str, float] = defaultdict(float)

    def process(self, source: bytes) -> bytes | None:
        """The output for one module, or None once its errors are printed."""
        output = b""
        with ir.Context() as context, collecting(context) as found:
            context.allow_unregistered_dialects = True
            context.enable_multithreading(False)
            with self._timed("parser"):
                module = ir.Module.parse(source)
                self._name_the_file(module.operation)
            output = self._run(module.operation, found)
        found = [self._in_file(each) for each in found]
        text = "" if source.startswith(_BYTECODE_MAGIC) else source.decode(errors="replace")
        if self._arguments.verify_diagnostics:
            found = mismatches(text, self._name, found)
        for each in found:
            self._print(each, text.split("\n"))
        return None if any(each.severity == "error" for each in found) else output

    def _run(self, module: ir.Operation, found: list[Diagnostic]) -> bytes:
        @contextmanager
        def around(step: Pass) -> Iterator[None]:
            self._dump("before", step, module)
            with self._timed(name_of(step)):
                yield
            if isinstance(step, Fission):
                found.extend(remark_at(*remark) for remark in remarks_after_fission(module))
            _verify(module, found)
            self._dump("after", step, module)

        def keep(location: ir.Location, message: str) -> None:
            found.append(remark_at(location, message))

        passes = [replace(step, remark=keep) if isinstance(step, Optimize) else step for step in self._passes]
        try:
            _verify(module, found)
            run_passes(module, passes, around)
        except _InvalidModule:
            return b""
        except (KorchError, Unsupported) as error:
            found.append(Diagnostic("error", str(error), place_of(module.location)))
            return b""
        with self._timed("output"):
            return bytecode(module) if self._arguments.emit_bytecode else self._text(module).encode()

    def _name_the_file(self, module: ir.Operation) -> None:
        def rename(op: ir.Operation) -> ir.WalkResult:
            if isinstance(at := op.location, ir.FileLineColLoc) and at.filename == _NO_FILE:
                op.location = ir.Location.file(self._name, at.start_line, at.start_col)
            return ir.WalkResult.ADVANCE

        module.walk(rename)

    def _in_file(self, diagnostic: Diagnostic) -> Diagnostic:
        place = diagnostic.place
        return (
            replace(diagnostic, place=place._replace(file=self._name))
            if place and place.file == _NO_FILE
            else diagnostic
        )

    def _print(self, diagnostic: Diagnostic, lines: Sequence[str]) -> None:
        print(diagnostic, file=sys.stderr)
        place = diagnostic.place
        if place and place.file == self._name and 0 < place.line <= len(lines) and len(lines[place.line - 1]) < 1000:
            print(lines[place.line - 1], "^".rjust(place.column), sep="\n", file=sys.stderr)

    def _text(self, module: ir.Operation) -> str:
        arguments = self._arguments
        text = module.get_asm(
            large_elements_limit=arguments.mlir_elide_elementsattrs_if_larger,
            large_resource_limit=arguments.mlir_elide_resource_strings_if_larger,
            enable_debug_info=arguments.mlir_print_debuginfo,
            print_generic_op_form=arguments.mlir_print_op_generic,
            use_local_scope=arguments.mlir_print_local_scope,
        )
        return f"{text}\n"

    def _dump(self, moment: str, step: Pass, module: ir.Operation) -> None:
        chosen = getattr(self._arguments, f"mlir_print_ir_{moment}").split(",")
        if getattr(self._arguments, f"mlir_print_ir_{moment}_all") or name_of(step) in chosen:
            print(
                f"// -----// IR Dump {moment.title()} {name_of(step)} //----- //",
                self._text(module),
                sep="\n",
                file=sys.stderr,
            )

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start


def _verify(module: ir.Operation, found: list[Diagnostic]) -> None:
    errors = [Diagnostic("error", message, place_of(location)) for location, message in faults(module)]
    found += errors
    if errors:
        raise _InvalidModule
    module.verify()


def _parts(source: bytes) -> Iterator[bytes]:
    """Each part has blank lines ahead of it, so that its line numbers are the file's."""
    lines_before = 0
    for part in re.split(rb"(?m)^[ \t]*" + _MARKER + rb"[ \t\r]*$", source):
        yield b"\n" * lines_before + part
        lines_before += part.count(b"\n")


def _read(name: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise KorchError(f"cannot read {name}: {error.strerror}") from error


def _print_timing(seconds: dict[str, float]) -> None:
    total = sum(seconds.values())
    rows = [f"  {spent:8.4f} ({spent / total:6.1%})  {name}" for name, spent in [*seconds.items(), ("Total", total)]]
    print("... Execution time report ...", "  ----Wall Time----  ----Name----", *rows, sep="\n", file=sys.stderr)


def run(argv: Sequence[str]) -> int:
    arguments, passes = parse_arguments(argv)
    for name in arguments.load_pass_plugin:
        load_extension(name)
    is_stream = arguments.output in ("-", "/dev/stdout", "/dev/null")
    if not is_stream:
        check_writable(arguments.output)
    source, driver = _read(arguments.input), _Driver(arguments, passes)
    is_split = arguments.split_input_file and not source.startswith(_BYTECODE_MAGIC)
    outputs = [driver.process(part) for part in (_parts(source) if is_split else [source])]
    joined = (_MARKER + b"\n").join(output or b"" for output in outputs)
    if is_stream and arguments.output != "/dev/null":
        sys.stdout.buffer.write(joined)
    elif not is_stream and None not in outputs:
        with atomic_write(arguments.output) as file:
            file.write(joined)
    if arguments.mlir_timing and driver.seconds:
        _print_timing(driver.seconds)
    return int(None in outputs)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(run(sys.argv[1:]))
    except KorchError as error:
        sys.exit(f"korch-opt: error: {error}")
    except BrokenPipeError:
        sys.exit(1)
