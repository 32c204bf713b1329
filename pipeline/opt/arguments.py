"""The command line of `korch-opt`. It has `mlir-opt`'s syntax, in which a value follows only an `=`."""

import argparse
from collections.abc import Sequence

from korch.dialects.errors import KorchError
from korch.passes.base import Pass
from korch.passes.options import options_of
from korch.pipeline.opt.pass_pipeline import KORCH_PASSES, parse_pass, parse_pipeline

_SWITCHES = {
    "--emit-bytecode": "write bytecode in place of text",
    "--split-input-file": "treat the parts between lines of '// -----' as separate modules",
    "--verify-diagnostics": "hold diagnostics to the expected-* comments of the input",
    "--allow-unregistered-dialect": "accepted, and always on",
    "--mlir-disable-threading": "accepted, and always on",
    "--mlir-print-ir-before-all": "print the IR before each pass",
    "--mlir-print-ir-after-all": "print the IR after each pass",
    "--mlir-print-debuginfo": "print locations",
    "--mlir-print-local-scope": "print maps and locations in place, with no aliases",
    "--mlir-print-op-generic": "print ops in their generic form",
    "--mlir-timing": "report the time of each pass",
}


def _pass_help() -> str:
    lines = ["passes, as --NAME or --NAME='OPTION=VALUE ...', in order; MLIR's and IREE's own work too:"]
    for name, kind in KORCH_PASSES.items():
        lines.append(f"  --{name}\n        {(kind.__doc__ or '').splitlines()[0]}")
        lines += [f"        {option}={field.default!r}" for option, (field, _) in options_of(kind).items()]
    return "\n".join(lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="korch-opt",
        description="Run korch's passes, and MLIR's own, on a module.",
        epilog=_pass_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("input", nargs="?", default="-", help="text or bytecode; default: standard input")
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="default: standard output")
    parser.add_argument(
        "--pass-pipeline", metavar="TEXT", help="as in 'builtin.module(korch-fission{merge=false}, cse)'"
    )
    parser.add_argument(
        "--load-pass-plugin",
        action="append",
        default=[],
        metavar="MODULE",
        help="a Python module or file that adds rules",
    )
    for switch, description in _SWITCHES.items():
        parser.add_argument(switch, action="store_true", help=description)
    for moment in ("before", "after"):
        parser.add_argument(
            f"--mlir-print-ir-{moment}", default="", metavar="PASSES", help=f"print the IR {moment} these passes"
        )
    parser.add_argument("--mlir-elide-elementsattrs-if-larger", type=int, metavar="COUNT")
    parser.add_argument("--mlir-elide-resource-strings-if-larger", type=int, metavar="COUNT")
    return parser


def parse_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, list[Pass]]:
    parser = _parser()
    known: list[str] = []
    flags: list[str] = []
    for argument in argv:
        name = argument.partition("=")[0]
        if len(name) > 2 and name[0] == "-" and name[1] != "-":  # LLVM's tools take one dash as well as two.
            name, argument = f"-{name}", f"-{argument}"
        is_pass = name.startswith("--") and name not in parser._option_string_actions
        (flags if is_pass else known).append(argument)
    arguments = parser.parse_args(known)
    if arguments.pass_pipeline is None:
        parts = (flag.removeprefix("--").partition("=") for flag in flags)
        return arguments, [parse_pass(f"{name}{{{options}}}" if options else name) for name, _, options in parts]
    if flags:
        raise KorchError(f"--pass-pipeline cannot be used with a pass's own flag, such as {flags[0]}")
    return arguments, parse_pipeline(arguments.pass_pipeline)
