"""Seeded selection problems, and the brute force that solvers are held to."""

import itertools
import random

from korch.passes.selection.problem import Option


def small_problem(seed):
    """Overlaps, several outputs, exclusive ids, gaps in the ranks, and inputs that nothing makes."""
    rng = random.Random(seed)
    tensors = sorted(rng.sample(range(20), 6))
    options = []
    for first in [*range(1, 6), *rng.choices(range(6), k=7)]:
        later = tensors[first + 1 :]
        outputs = (tensors[first], *rng.sample(later, min(len(later), rng.choice([0, 0, 1, 2]))))
        inputs = tuple(rng.sample(tensors[:first], min(first, rng.choice([0, 1, 1, 2]))))
        exclusive = tuple(rng.sample(range(3), rng.choice([0, 0, 1, 2])))
        options.append(Option(inputs, outputs, rng.uniform(1, 10) / (1 + len(inputs)), exclusive))
    rng.shuffle(options)
    return options, [tensors[-1], *rng.sample(tensors[:-1], rng.randint(0, 2))]


def brute_force_us(options, results):
    """The least latency over all subsets, or None if none is valid."""
    latencies = []
    for size in range(1, len({tensor for option in options for tensor in option.outputs}) + 1):
        for chosen in itertools.combinations(options, size):
            made = {tensor for option in chosen for tensor in option.outputs}
            if made.issuperset(results) and all(made.issuperset(option.inputs) for option in chosen):
                ids = [exclusive for option in chosen for exclusive in option.exclusive]
                if len(ids) == len(set(ids)):
                    latencies.append(sum(option.latency_us for option in chosen))
    return min(latencies, default=None)


def deep_problem(seed, primitives, options_each=7):
    """A network with residuals, long skips, reductions, and a second layout of each tensor.

    Primitive p writes tensor 2p or 2p + 1, by layout. A conversion is a kernel that reads the other layout.
    """
    rng = random.Random(seed)
    operands = [[]]
    for primitive in range(1, primitives):
        reach = rng.choices([0, 8, 100], weights=[70, 28, 2])[0]
        operands.append(sorted({primitive - 1, max(0, primitive - 1 - rng.randint(0, reach))}))
    reduces = [rng.random() < 0.25 for _ in operands]
    work_us = [[rng.uniform(5, 40) if heavy else rng.uniform(0, 1) for _ in range(2)] for heavy in reduces]

    options = []
    for root in range(primitives):
        options.append(Option((2 * root,), (2 * root + 1,), rng.uniform(4, 8)))
        for number in range(2 * options_each):
            layout = number % 2
            members = range(max(0, root - number // 2), root + 1)
            inputs = {operand for member in members for operand in operands[member] if operand not in members}
            outputs = {root, rng.choice(members)} if rng.random() < 0.3 else {root}
            traffic_us = 1.5 * (len(inputs) + len(outputs))
            latency_us = (3 + traffic_us + sum(work_us[member][layout] for member in members)) * rng.uniform(0.8, 1.6)
            written = layout if rng.random() < 0.9 or len(members) == 1 else 1 - layout
            options.append(
                Option(
                    tuple(2 * tensor + layout for tensor in sorted(inputs)),
                    tuple(2 * tensor + written for tensor in sorted(outputs)),
                    latency_us,
                    tuple(member for member in members if reduces[member]),
                )
            )
    return options, [2 * primitives - 1]
