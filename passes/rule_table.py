"""Rules by name. Code outside the package may register its own."""

from collections.abc import Callable
from typing import TypeVar

Name = TypeVar("Name")
Rule = TypeVar("Rule")


class RuleTable(dict[Name, Rule]):
    """Keeps the order in which rules were registered."""

    def register(self, *names: Name) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return add
