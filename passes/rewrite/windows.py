"""Finding the axes along which a filter slides."""

from collections.abc import Sequence
from dataclasses import dataclass

from korch.dialects.expr import Expr, as_index, var
from korch.dialects.scalar import substitute


@dataclass(frozen=True)
class Window:
    """A filter that slides: the left operand is read at `source = stride * pixel + tap`."""

    pixel: Expr
    tap: Expr
    source: Expr


def sliding(image: Expr, pixels: Sequence[Expr], taps: Sequence[Expr], stride: int = 1) -> tuple[list[Window], Expr]:
    """The sliding axes, and the image in terms of their sources."""
    windows: list[Window] = []
    for pixel in pixels:
        for tap in taps:
            source = var(f"source{len(windows)}", stride * pixel.high + tap.extent)
            if pixel in image.vars and tap in image.vars:
                joined = substitute(image, {pixel: as_index(0), tap: source})
                if substitute(joined, {source: pixel * stride + tap}) is image:
                    windows.append(Window(pixel, tap, source))
                    image = joined
    return windows, image


def apart_from(variables: Sequence[Expr], windows: Sequence[Window]) -> list[Expr]:
    return [each for each in variables if all(each not in (window.pixel, window.tap) for window in windows)]
