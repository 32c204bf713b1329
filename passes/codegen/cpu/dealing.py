"""Dealing a kernel's blocks out to workgroups, to suit the way that IREE's threads take them."""

from dataclasses import dataclass

from korch.dialects.expr import Expr, clamp, minimum
from korch.dialects.scalar import apply

_TAKEN_AT_ONCE = 8  # From this many workgroups a thread, each thread takes this many at a time, and so unevenly.
_KEEPS_THREADS_AWAKE = 9  # With fewer workgroups in a kernel, idle threads do not stay around for it.
_SHORT_CYCLES = 600_000  # For each thread.
_FIRST_SHARE_EXTRA = 0.04


@dataclass(frozen=True)
class Deal:
    """A long kernel has shares that shrink, so that threads finish together: one that waits 10 us is put to sleep.

    A short one has a share for each thread, because it loses more to data that moves between cores. The first is a
    little longer. Its thread then finishes last, starts the next kernel first, and so gets the same rows again.
    """

    blocks: int
    threads: int
    cycles: float

    @property
    def _is_short(self) -> bool:
        return self.cycles / self.threads < _SHORT_CYCLES

    @property
    def workgroups(self) -> int:
        if 1 in (self.blocks, self.threads):
            return 1
        if self._is_short:
            return max(self.threads, _KEEPS_THREADS_AWAKE)
        return min(self.blocks, _TAKEN_AT_ONCE * self.threads - 1)

    def first_block(self, workgroup: Expr) -> Expr:
        if self._is_short:
            shares = min(self.threads, self.blocks)
            extra = round(self.blocks / shares * _FIRST_SHARE_EXTRA)
            return minimum(workgroup * self.blocks // shares + minimum(workgroup, 1) * extra, self.blocks)
        count = self.workgroups
        spare, left = self.blocks - count, count - workgroup
        return workgroup + spare - clamp(apply("muli", left, left), 0, count**2) * spare // count**2
