"""Reading PTX text into functions, statements and variables."""

import re
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from simulated_gpu.ptx.memory import CONSTANT_BASE, LOCAL_BASE, SHARED_BASE, require

_IGNORED = re.compile(
    r"//.*|/\*[\s\S]*?\*/|^\s*\.(loc|file|version|target|address_size)\s.*|\.section\s+\.debug_\w+\s*\{[^}]*\}", re.M
)
_ITEM = re.compile(
    r"""\s*(?: (?P<brace>[{}]) | (?P<label>[\w$]+):(?!:)
    | (?P<header>(?:\.\w+\s+)?\.(?:entry|func)\b[^{;]*) | (?P<statement>[^;]*); )""",
    re.VERBOSE,
)
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_DECLARATION = re.compile(r"\.(?:pred|[a-z]+(\d+))\s+(?:\.ptr[^,]*\s)?([^.=\s][^=]*)(?:=(.*))?", re.DOTALL)
_STATEMENT = re.compile(r"(?:@(!?[%\w]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s]+")
_NAME = re.compile(r"[-%\w$.]+")
_BASES = {"shared": SHARED_BASE, "local": LOCAL_BASE, "global": CONSTANT_BASE, "const": CONSTANT_BASE}


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: list


class Statement(NamedTuple):
    text: str
    guard: str | None
    opcode: str
    operands: list  # A name or a literal, a list of those, or an Address.
    scopes: tuple  # The braces around it, innermost first.


@dataclass
class Function:
    name: str
    is_entry: bool
    results: list
    parameters: list
    attributes: dict  # Such as "reqntid".
    register_bytes: dict  # Under "%r" for the whole family "%r<9>". A predicate has 0.
    statements: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)
    code: list = field(default_factory=list)  # The statements, decoded.

    def position_of(self, label, statement):
        found = [self.labels[scope, label] for scope in statement.scopes if (scope, label) in self.labels]
        require(found, f"there is no label {label}")
        return found[0]


@dataclass
class Module:
    functions: dict = field(default_factory=dict)
    addresses: dict = field(default_factory=dict)
    images: dict = field(default_factory=lambda: {base: bytearray() for base in _BASES.values()})
    dynamic_shared: list = field(default_factory=list)


def read_module(text):
    module, function, scopes, numbers = Module(), None, (), count()
    for item in _ITEM.finditer(_IGNORED.sub("", text)):
        kind, content = item.lastgroup, item[item.lastgroup].strip()
        if kind == "brace":
            scopes = (next(numbers), *scopes) if content == "{" else scopes[1:]
        elif kind == "label":
            function.labels[scopes[0], content] = len(function.statements)
        elif kind == "header":
            function = _function(content)
            module.functions[function.name] = function
        elif content.startswith((".reg", ".param")):
            function.register_bytes |= _sizes(content)
        elif content.startswith(".") and not content.startswith(".pragma"):
            _add_variable(module, content)
        elif content and not content.startswith("."):
            guard, opcode, operands = _STATEMENT.match(content).groups()
            operands = [_operand(each) for each in _OPERAND.findall(operands)]
            function.statements.append(Statement(" ".join(content.split()), guard, opcode, operands, scopes))
    return module


def _function(header):
    kind, results, name, parameters, rest = _HEADER.search(header).groups("")
    results, parameters = (
        {name: size for each in text.split(",") if each.strip() for name, size in _sizes(each).items()}
        for text in (results, parameters)
    )
    attributes = {
        key: [int(each) for each in sizes.split(",")] for key, sizes in re.findall(r"\.(\w+) ([\d, ]+)", rest)
    }
    return Function(name, kind == "entry", list(results), list(parameters), attributes, results | parameters)


def _sizes(declaration):
    bits, names, _ = _DECLARATION.search(declaration).groups("0")
    found = re.findall(r"([%\w$]+)(?:<\d+>|\[(\d*)\])?", names)
    return {name: int(bits) // 8 * int(length or 1) for name, length in found}


def _add_variable(module, declaration):
    space = re.search(r"\.(shared|local|global|const)\b", declaration)
    require(space, f"unknown directive: {declaration}")
    ((name, size),) = _sizes(declaration).items()
    if "[]" in declaration and space[1] == "shared":
        module.dynamic_shared.append(name)
        return
    bits, _, values = _DECLARATION.search(declaration).groups("")
    base = _BASES[space[1]]
    image = module.images[base]
    image += bytes(-len(image) % 16)
    module.addresses[name] = base + len(image)
    image += b"".join(literal(each).to_bytes(8, "little")[: int(bits) // 8] for each in _NAME.findall(values))
    image += bytes(module.addresses[name] + size - base - len(image))


def _operand(text):
    if text.startswith("["):
        place, _, coordinates = text.partition(",")
        base, offset, *_ = *_NAME.findall(place), "0"
        return Address(base, int(offset, 0), _NAME.findall(coordinates))
    return _NAME.findall(text) if text[0] in "{(" or "|" in text else text


def literal(text):
    """Its 64 bits."""
    return int(text[2:], 16) if text[:2] in ("0f", "0d", "0F", "0D") else int(text.rstrip("U"), 0) % 2**64
