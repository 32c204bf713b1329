"""The outcome of a finished search, kept so that a later run need neither list candidates nor search them."""

import hashlib
import json
from collections.abc import Sequence

from iree.compiler import ir

from korch.pipeline.cache import Cache
from korch.pipeline.compiler import bytecode
from korch.pipeline.digests import module_digest, result_key
from korch.pipeline.modules import take_over
from korch.pipeline.plan import Plan
from korch.pipeline.weights import find_weights

_NUMBER = "korch.weight"


class SavedSelection:
    """For `module` as it is now, before its candidates are listed. `facts` are all else that steers the search.

    It holds for as long as the cache has the very measurements that it came from.
    """

    def __init__(self, cache: Cache, module: ir.Operation, *facts: object) -> None:
        self._cache, self._module = cache, module
        self._key = result_key("selection", (), module_digest(module), *facts)
        self._weights = [op.attributes[name] for op, name in find_weights(module, min_bytes=0)]

    def recall(self) -> Plan | None:
        """Give the module its kernels, if they are known."""
        header, _, code = (self._cache.get_blob(self._key) or b"").partition(b"\n")
        if not header:
            return None
        plan, rows, measurements = json.loads(header)
        if self._digest_of(rows) != measurements:
            return None
        with self._module.context, ir.Location.unknown():
            take_over(self._module, ir.Module.parse(code).operation)
            self._put_weights_back()
        return plan

    def save(self, plan: Plan, rows: Sequence[Sequence[str]]) -> None:
        """The search asked for these measurements. If it went without one, the next run searches again."""
        if measurements := self._digest_of(rows):
            with self._module.context:
                self._take_weights_out()
                code = bytecode(self._module)
                self._put_weights_back()
            self._cache.put_blob(self._key, json.dumps([plan, rows, measurements]).encode() + b"\n" + code)

    def _digest_of(self, rows: Sequence[Sequence[str]]) -> str | None:
        found = [self._cache.get(*row) for row in rows]
        return hashlib.sha256(repr(found).encode()).hexdigest() if all(found) else None

    def _take_weights_out(self) -> None:
        numbers = {weight: number for number, weight in enumerate(self._weights)}
        for op, name in find_weights(self._module, min_bytes=0):
            if (weight := op.attributes[name]) in numbers:
                op.attributes[_NUMBER] = ir.Attribute.parse(str(numbers[weight]))
                op.attributes[name] = ir.Attribute.parse(f"dense_resource<__elided__> : {weight.type}")

    def _put_weights_back(self) -> None:
        for op, name in find_weights(self._module, min_bytes=0):
            if _NUMBER in op.attributes:
                op.attributes[name] = self._weights[op.attributes[_NUMBER].value]
                del op.attributes[_NUMBER]
