"""Finding a contraction whose operand is `exp(scores - max(scores))`, times factors that a whole row shares.

The maximum, the sum of the exponentials and the contraction then take one pass over the scores, each rescaled
whenever the maximum grows (Milakov and Gimelshein's online softmax).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from korch.dialects.expr import Expr
from korch.dialects.kernel import Stage
from korch.dialects.scalar import is_const, loads, replace_loads, substitute
from korch.dialects.tensor import Tensor


@dataclass(frozen=True)
class OnlineSoftmax:
    """Its expressions are over the variables of the contraction's stage."""

    stage: Stage
    scores: Expr
    peak: Stage
    total: Stage | None
    scalings: tuple[tuple[str, Expr], ...]  # Each `mulf` or `divf` that moves past the contraction.
    zeroes_nan: bool  # PyTorch makes zeros of a row of weights that is NaN, as when every key is masked.


def match_online_softmax(
    stage: Stage, operand: Expr, folds: Sequence[Stage], producers: Mapping[Tensor, Stage]
) -> OnlineSoftmax | None:
    def fold_of(combiners: tuple[str, ...], term: Expr) -> Stage | None:
        for fold in folds:
            assert fold.reduction
            if fold.reduction.data[0] in combiners and fold.reduced == stage.reduced:
                body = substitute(fold.reduction.args[0], dict(zip(fold.rows, stage.rows)))
                if uncast(_inlined(body, producers)) is term:
                    return fold
        return None

    weights = uncast(_inlined(operand, producers))
    zeroes_nan = _is_nan_to_zero(weights)
    if zeroes_nan:
        weights = uncast(weights.args[2])
    scalings = []
    while weights.op in ("mulf", "divf"):
        varying, factor = weights.args
        if weights.op == "mulf" and varying.vars.isdisjoint(stage.reduced):
            varying, factor = factor, varying
        if not factor.vars.isdisjoint(stage.reduced):
            return None
        scalings.append((weights.op, factor))
        weights = uncast(varying)
    if weights.op != "exp" or weights.dtype != "f32" or (shifted := uncast(weights.args[0])).op != "subf":
        return None
    scores, shift = shifted.args[0], uncast(shifted.args[1])
    peak = fold_of(("maximumf", "maxnumf"), uncast(scores))
    if (
        not peak
        or shift.op != "load"
        or shift.data != peak.result
        or uncast(peak.stores[0].value) is not peak.reduction
    ):
        return None
    return OnlineSoftmax(stage, scores, peak, fold_of(("addf",), weights), tuple(reversed(scalings)), zeroes_nan)


def uncast(value: Expr) -> Expr:
    while value.op in ("extf", "truncf"):
        value = value.args[0]
    return value


def _is_nan_to_zero(value: Expr) -> bool:
    if value.op != "select" or not is_const(value.args[1], 0):
        return False
    test, kept = value.args[0], uncast(value.args[2])
    return test.op == "cmpf" and test.data in ("uno", "une") and all(uncast(arg) is kept for arg in test.args)


def _inlined(value: Expr, producers: Mapping[Tensor, Stage]) -> Expr:
    """With the stages that have no reduction written out."""
    stages = [producers[access.data] for access in loads(value) if access.data in producers]
    readers = {
        stage.result: lambda indices, stage=stage: substitute(
            _inlined(stage.stores[0].value, producers),
            {axis: index for axis, index in zip(stage.axes, indices) if axis.op == "var"},
        )
        for stage in stages
        if not stage.reduction
    }
    return replace_loads(value, readers) if readers else value
