"""Phrases that the page and the terminal share."""

from collections.abc import Mapping, Sequence
from typing import Any

Entry = Mapping[str, Any]  # A plan, or one of its kernels.


def duration(microseconds: float) -> str:
    if abs(microseconds) < 1000:
        return f"{microseconds:.1f} us"
    return f"{microseconds / 1000:.{2 if microseconds < 1e5 else 0}f} ms"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def inputs_text(plan: Entry) -> str:
    return ", ".join(f"{name}={shape_text(shape)}" for name, shape in plan.get("inputs", {}).items())


def code_text(entry: Entry) -> str:
    return " ".join([entry["generator"], *(f"{name}={value}" for name, value in entry["config"].items())])


def gap_text(plan: Entry) -> str:
    if plan["bound_us"] >= plan["predicted_us"]:
        return "0%: proven optimal"
    return f"{1 - plan['bound_us'] / plan['predicted_us']:.1%}: none beats {duration(plan['bound_us'])}"


def other_cut_text(kernel: Entry) -> str:
    cut = kernel["other_cut"]
    if cut is None:
        return "no other candidates nearby can do its work"
    kernels = " ".join(f"[{', '.join(kinds)}]" for kinds in cut["kernels"]) or "nothing"
    replaced = "it" if cut["replaces"] == 1 else f"it and {cut['replaces'] - 1} more"
    rewrites = f", with {', '.join(cut['rewrites'])}" if cut["rewrites"] else ""
    change = f"{duration(abs(cut['extra_us']))} {'faster' if cut['extra_us'] < 0 else 'slower'}"
    return f"{kernels} in place of {replaced}{rewrites}: {change} ({'measured' if cut['is_measured'] else 'estimated'})"


def main_op(kernel: Entry) -> str:
    """The user's op that does most of a kernel's work."""
    order = ("linear", "reduce", "elementwise", "layout")
    return min(kernel["nodes"], key=lambda node: order.index(node["kind"]))["op"] or kernel["form"]
