"""A learned correction to the generators' estimates: boosted trees for the logarithm of measured over estimated."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from korch.dialects.errors import Unsupported
from korch.dialects.kernel import Kernel
from korch.passes.codegen.generator import Generator
from korch.passes.codegen.registry import own_generator
from korch.passes.tuning.features import ESTIMATE, features

# As in JSON: a value, or [feature, threshold, the tree for up to the threshold, the tree for above it].
Tree: TypeAlias = float | list[Any]

_MIN_KERNELS = 20  # With fewer, the ledger's one factor for each form does as well.
_LEARNING_RATE = 0.07


class _Size(NamedTuple):
    trees: int
    depth: int
    kernels_per_leaf: int


# Fine trees on top of a trained model would mostly learn the quirks of the few models in one user's cache.
_FIRST_FIT, _REFINEMENT = _Size(100, 4, 4), _Size(30, 2, 10)


class Sample(NamedTuple):
    family: str
    key: str  # The kernel's.
    features: Mapping[str, float]
    latency_us: float


def family_of(backend: str, generator: str) -> str:
    """Each has a model of its own."""
    return f"{backend}:{generator}"


@dataclass(frozen=True)
class CostModel:
    """For a backend with no trees, the generator's estimate stands."""

    trees: Mapping[str, Sequence[Tree]] = field(default_factory=dict)

    def estimate_us(self, kernel: Kernel, generator: Generator) -> float:
        """Of the generator's first seed."""
        family = family_of(generator.target.backend, generator.name)
        if family in self.trees:
            return self.predict_us(family, features(kernel, generator, generator.seeds(kernel)[0]))
        estimate_us, ours = generator.estimate_us(kernel), own_generator(generator.target, kernel)
        if family_of(ours.target.backend, ours.name) in self.trees:
            # On a slow device, a generator must not look better than ours just because it was seldom measured.
            with suppress(Unsupported):
                estimate_us *= self.estimate_us(kernel, ours) / ours.estimate_us(kernel)
        return estimate_us

    def predict_us(self, family: str, described: Mapping[str, float]) -> float:
        log_ratio = 0.0
        for tree in self.trees.get(family, ()):
            while isinstance(tree, list):
                name, threshold, low, high = tree
                tree = low if described.get(name, 0) <= threshold else high
            log_ratio += tree
        return described[ESTIMATE] * math.exp(log_ratio)

    def refined(self, samples: Iterable[Sample]) -> "CostModel":
        """With further trees for what these get wrong on the samples."""
        families: dict[str, list[Sample]] = defaultdict(list)
        for sample in samples:
            families[sample.family].append(sample)
        trees = dict(self.trees)
        for family, members in families.items():
            if len({sample.key for sample in members}) >= _MIN_KERNELS:
                errors = [math.log(each.latency_us / self.predict_us(family, each.features)) for each in members]
                size = _REFINEMENT if family in trees else _FIRST_FIT
                trees[family] = [*trees.get(family, ()), *_boost(members, errors, size)]
        return CostModel(trees)


def _boost(samples: Sequence[Sample], errors: Sequence[float], size: _Size) -> list[Tree]:
    from sklearn.ensemble import GradientBoostingRegressor  # It takes a second to import.

    names = sorted({name for sample in samples for name in sample.features})
    trials = Counter(sample.key for sample in samples)
    booster = GradientBoostingRegressor(
        loss="absolute_error",  # A measurement that outside load disturbed must not pull the fit.
        n_estimators=size.trees,
        max_depth=size.depth,
        learning_rate=_LEARNING_RATE,
        max_features=0.3,
        min_weight_fraction_leaf=size.kernels_per_leaf / len(trials),
        random_state=0,
    )
    table = [[sample.features.get(name, 0) for name in names] for sample in samples]
    booster.fit(table, errors, [1 / trials[sample.key] for sample in samples])  # A tuned kernel counts once.
    return [booster.init_.constant_.item(), *(_exported(each.tree_, 0, names) for (each,) in booster.estimators_)]


def _exported(tree: Any, node: int, names: Sequence[str]) -> Tree:
    children = tree.children_left[node], tree.children_right[node]
    if children[0] < 0:
        return round(tree.value[node].item() * _LEARNING_RATE, 4)
    branches = (_exported(tree, child, names) for child in children)
    return [names[tree.feature[node]], round(float(tree.threshold[node]), 4), *branches]
