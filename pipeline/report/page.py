"""The report: one page of HTML, with no script and nothing to fetch."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jinja2

from korch.pipeline.report import drawing, wording
from korch.pipeline.report.roofline import Roofline


def render(plans: Sequence[wording.Entry], listings: Mapping[str, Callable[[], str]]) -> str:
    """`plans` has one for each shape. `listings` gives each kernel's source, by its name."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": wording.duration, "shape": wording.shape_text, "percent": "{:.0%}".format}
    sections = [(plan, drawing.Drawing.of(plan["kernels"]), Roofline.of(plan["device"])) for plan in plans]
    names = dict.fromkeys(row.kernel["name"] for _, picture, _ in sections for row in picture.rows)
    sources = {name: listings[name]() for name in names}
    return environment.get_template("page.html").render(sections=sections, sources=sources, say=wording, layout=drawing)
