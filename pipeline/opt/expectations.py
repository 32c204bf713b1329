"""`--verify-diagnostics`: holding diagnostics to the `expected-error {{...}}` comments of the input."""

import re
from collections.abc import Iterator, Sequence

from korch.pipeline.diagnostics import Diagnostic, Place

_EXPECTATION = re.compile(
    r"expected-(error|warning|remark|note)(-re)? *(?:@([+-]\d+|above|below|unknown))? *\{\{(.*)\}\}$"
)


def _expected(text: str) -> Iterator[tuple[str, int | None, str, int]]:
    """The severity, line and pattern of each expectation, and the line that it is written on."""
    found = {number: _EXPECTATION.search(line.rstrip()) for number, line in enumerate(text.split("\n"), 1)}
    plain = [number for number, match in found.items() if not match]
    for number, match in found.items():
        if not match:
            continue
        severity, is_pattern, offset, message = match.groups()
        line = {
            None: number,
            "above": max((each for each in plain if each < number), default=0),
            "below": min((each for each in plain if each > number), default=0),
            "unknown": None,
        }
        parts = re.split(r"\{\{(.*?)\}\}", message) if is_pattern else [message]
        pattern = "".join(part if place % 2 else re.escape(part) for place, part in enumerate(parts))
        yield severity, line[offset] if offset in line else number + int(offset), pattern, number


def mismatches(text: str, name: str, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that nothing expects, and for each expectation that nothing meets."""
    waiting, errors = list(_expected(text)), []
    for each in diagnostics:
        line = each.place.line if each.place else None
        met = [entry for entry in waiting if entry[:2] == (each.severity, line) and re.search(entry[2], each.message)]
        if met:
            waiting.remove(met[0])
        else:
            errors.append(Diagnostic("error", f"unexpected {each.severity}: {each.message}", each.place))
    return errors + [
        Diagnostic("error", f"expected {severity} was not produced", Place(name, number, 1))
        for severity, _, _, number in waiting
    ]
