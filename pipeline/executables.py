"""The executables of a plan's kernels, made in the workers and kept in the cache. Triton takes its time over each."""

from collections.abc import Iterable

from korch.dialects.kernel import Kernel
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import generators
from korch.passes.lower import symbol_for
from korch.passes.target import Target
from korch.pipeline.cache import Cache
from korch.pipeline.measure import compiler_version
from korch.pipeline.workers import Workers

_LIMIT_S = 90


def _executable(job: tuple[Target, Kernel, Implementation]) -> str:
    target, kernel, chosen = job
    return generators(target)[chosen.generator].executable(kernel, chosen.config, symbol_for(kernel, chosen))


def make_executables(
    chosen: Iterable[tuple[Kernel, Implementation]], target: Target, workers: Workers, cache: Cache
) -> dict[str, str]:
    """Their texts, by symbol. One that fails is left out, for lowering to try and to report."""
    jobs = {symbol_for(*each): (target, *each) for each in chosen}
    keys = {symbol: f"executable:{compiler_version()}:{target}:{symbol}" for symbol in jobs}
    texts = {symbol: blob.decode() for symbol, key in keys.items() if (blob := cache.get_blob(key))}
    missing = [symbol for symbol in jobs if symbol not in texts]
    for index, text in workers.map(_executable, [jobs[each] for each in missing], timeout_s=_LIMIT_S, alone=False):
        if isinstance(text, str):
            texts[missing[index]] = text
            cache.put_blob(keys[missing[index]], text.encode())
    return texts
