"""Kernels of every form, at any size and in any float type, for the tests of the CUDA generator."""

import math
from dataclasses import replace
from functools import partial

from korch.dialects.expr import axes_of, maximum, minimum, var
from korch.dialects.primitive import Primitive
from korch.dialects.scalar import all_of, apply, const, convert, load, reduce, replace_loads, select, within
from korch.dialects.tensor import INDEX, Tensor
from korch.passes.candidates.forming import place, place_group


class Builder:
    def __init__(self, dtype="f32"):
        self.primitives, self.count, self.dtype = [], 0, dtype

    def input(self, *shape, dtype=None, constant=False):
        self.count += 1
        return Tensor(self.count, shape, dtype or self.dtype, constant)

    def weight(self, *shape):
        return self.input(*shape, constant=True)

    def define(self, shape, body):
        body = body(*axes_of(shape))
        self.primitives.append(Primitive(self.input(*shape, dtype=body.dtype), body))
        return self.primitives[-1].output

    def total(self, shape, window, body, combiner="addf"):
        variables = [var(f"k{position}", extent) for position, extent in enumerate(window)]
        return self.define(shape, lambda *axes: reduce(combiner, body(*axes, *variables), variables))

    def narrow(self, tensor):
        if tensor.dtype == self.dtype:
            return tensor
        return self.define(tensor.shape, lambda *axes: convert(load(tensor, axes), self.dtype))

    def linear(self, x, n):
        (m, k), x = x.shape, self.narrow(x)
        weights, bias = self.weight(n, k), self.weight(n)
        product = self.total((m, n), [k], lambda i, j, r: mul(at(x, i, r), at(weights, j, r)))
        return self.define((m, n), lambda i, j: apply("addf", at(product, i, j), at(bias, j)))

    def relu(self, x):
        return self.define(x.shape, lambda *axes: apply("maximumf", at(x, *axes), number(0)))

    def norm(self, x, axis=1):
        def pick(kept, reduced):
            return (kept, reduced) if axis else (reduced, kept)

        kept, count = x.shape[1 - axis], x.shape[axis]
        total = self.total((kept,), [count], lambda i, r: at(x, *pick(i, r)))
        centred = self.define(
            x.shape, lambda *a: apply("subf", at(x, *a), apply("divf", at(total, a[1 - axis]), number(count)))
        )
        squares = self.total((kept,), [count], lambda i, r: mul(*[at(centred, *pick(i, r))] * 2))
        return self.define(x.shape, lambda *a: mul(at(centred, *a), apply("rsqrt", at(squares, a[1 - axis]))))

    def exponentials(self, x):
        """The numerator and the denominator of a softmax over the last axis."""
        *rows, count = x.shape
        peak = self.total(rows, [count], lambda *a: at(x, *a), "maximumf")
        weights = self.define(x.shape, lambda *a: apply("exp", apply("subf", at(x, *a), at(peak, *a[:-1]))))
        return weights, self.total(rows, [count], lambda *a: at(weights, *a))

    def softmax(self, x):
        weights, total = self.exponentials(x)
        return self.define(x.shape, lambda *a: apply("divf", at(weights, *a), at(total, *a[:-1])))

    def pad(self, x, border, fill=0.0):
        """Channels last. With no `fill` it reflects."""
        height, width, channels = x.shape

        def body(i, j, c):
            i, j = i - border, j - border
            if fill is None:
                return load(x, (_reflect(i, height), _reflect(j, width), c))
            return select(all_of([within(i, 0, height), within(j, 0, width)]), load(x, (i, j, c)), const(fill, x.dtype))

        return self.define((height + 2 * border, width + 2 * border, channels), body)

    def convolve(self, x, n, size, stride=1):
        weights = self.weight(n, size, size, x.shape[2])
        shape = (*((extent - size) // stride + 1 for extent in x.shape[:2]), n)
        return self.total(
            shape,
            weights.shape[1:],
            lambda i, j, o, p, q, c: mul(at(x, i * stride + p, j * stride + q, c), at(weights, o, p, q, c)),
        )

    def kernel(self, result, *side_outputs):
        return place(self.primitives, [*side_outputs, self.narrow(result)]).kernel


def at(tensor, *indices):
    value = load(tensor, indices)
    return convert(value, "f32") if tensor.dtype in ("f16", "bf16") else value


def mul(x, y):
    return apply("mulf", x, y)


def number(value):
    return const(value, "f32")


def _reflect(index, extent):
    mirrored = maximum(index, 0 - index)
    return minimum(mirrored, 2 * extent - 2 - mirrored)


def elementwise(body, *dtypes, shape=(5, 41)):
    build = Builder()
    tensors = [build.input(*shape, dtype=dtype) for dtype in dtypes]
    result = build.define(shape, lambda *axes: body(*(load(tensor, axes) for tensor in tensors)))
    return place(build.primitives, [result]).kernel


def two_outputs(dtype, m=7, n=24):
    build = Builder(dtype)
    x, bias = build.input(m, n), build.weight(n)
    total = build.define((m, n), lambda i, j: apply("addf", at(x, i, j), at(bias, j)))
    return build.kernel(build.relu(total), total)


def transpose(dtype, m=19, n=37):
    build = Builder(dtype)
    x = build.input(3, m, n)
    return build.kernel(build.define((3, n, m), lambda b, j, i: load(x, (b, i, j))))


def concat(dtype, m=5, first=8, second=24):
    build = Builder(dtype)
    x, y = build.input(m, first), build.input(m, second)
    return build.kernel(
        build.define((m, first + second), lambda i, j: select(within(j, 0, first), at(x, i, j), at(y, i, j - first)))
    )


def gather(dtype, m=9, n=24):
    build = Builder(dtype)
    table, ids = build.weight(11, n), build.input(m, dtype="i64")
    return build.kernel(
        build.define((m, n), lambda i, j: load(table, (apply("index_cast", load(ids, (i,)), dtype=INDEX), j)))
    )


def softmax(dtype, m=5, n=77):
    build = Builder(dtype)
    return build.kernel(build.softmax(build.input(m, n)))


def norm(dtype, m=6, n=50, axis=1):
    build = Builder(dtype)
    return build.kernel(build.norm(build.input(m, n), axis))


def column_norm(dtype, m=70, n=12):
    return norm(dtype, m, n, axis=0)


def sum_of_all(dtype, m=9, n=31):
    build = Builder(dtype)
    x = build.input(m, n)
    return build.kernel(build.total((), [m, n], lambda p, q: at(x, p, q)))


def max_pool(dtype, size=9, channels=8):
    build = Builder(dtype)
    x = build.pad(build.input(size, size, channels), 1, -math.inf)
    shape = ((size + 1) // 2, (size + 1) // 2, channels)
    return build.kernel(build.total(shape, [3, 3], lambda i, j, c, p, q: at(x, i * 2 + p, j * 2 + q, c), "maximumf"))


def depthwise(dtype, size=6, channels=8, window=5):
    build = Builder(dtype)
    x, weights = build.pad(build.input(size, size, channels), window // 2), build.weight(window, window, channels)
    return build.kernel(
        build.total(
            (size, size, channels),
            [window] * 2,
            lambda i, j, c, p, q: mul(at(x, i + p, j + q, c), at(weights, p, q, c)),
        )
    )


def linear(dtype, m=35, n=21, k=50):
    build = Builder(dtype)
    return build.kernel(build.relu(build.linear(build.input(m, k), n)))


def matrix_vector(dtype, n=21, k=50):
    return linear(dtype, 1, n, k)


def batched(dtype, batch=3, m=18, n=20, k=7):
    build = Builder(dtype)
    x, y = build.input(batch, k, m), build.input(batch, k, n)
    return build.kernel(build.total((batch, m, n), [k], lambda b, i, j, r: mul(at(x, b, r, i), at(y, b, r, j))))


def gated(dtype, m=18, n=20, k=24):
    build = Builder(dtype)
    both = build.linear(build.input(m, k), 2 * n)
    return build.kernel(build.define((m, n), lambda i, j: mul(at(both, i, j), at(both, i, j + n))))


def convolution(dtype, size=7, channels=16, n=20, window=3, stride=1, fill=0.0):
    build = Builder(dtype)
    padded = build.pad(build.input(size, size, channels), window // 2, fill)
    return build.kernel(build.relu(build.convolve(padded, n, window, stride)))


def reflected_convolution(dtype, size=6, channels=8, n=5):
    return convolution(dtype, size, channels, n, fill=None)


def few_channels(dtype, size=11, n=8):
    return convolution(dtype, size, 3, n, window=5, stride=2)


def linear_then_norm(dtype, m=21, n=24, k=40):
    build = Builder(dtype)
    product = build.linear(build.input(m, k), n)
    return build.kernel(build.norm(product), product)


def norm_then_linear(dtype, m=21, n=70, k=40):
    build = Builder(dtype)
    normal = build.narrow(build.norm(build.input(m, k)))
    return build.kernel(build.linear(normal, n), normal)


def block_statistics(dtype, blocks=3, block=20, n=24, k=18):
    build = Builder(dtype)
    x, weights = build.input(blocks, block, k), build.weight(n, k)
    product = build.total((blocks, block, n), [k], lambda b, i, j, r: mul(at(x, b, i, r), at(weights, j, r)))
    return build.kernel(build.total((blocks, n), [block], lambda b, j, r: at(product, b, r, j)), product)


def tile_statistics(dtype, m=21, blocks=3, block=16, k=40):
    """Chan's two sums of each block of a row."""
    build = Builder(dtype)
    x = build.narrow(build.linear(build.input(m, k), blocks * block))
    sums = build.total((m, blocks), [block], lambda i, b, r: at(x, i, b * block + r))

    def square(i, b, r):
        return mul(*[apply("subf", at(x, i, b * block + r), apply("divf", at(sums, i, b), number(block)))] * 2)

    return build.kernel(build.total((m, blocks), [block], square), x, sums)


def _scaled_by_partial_sums(build, x, blocks):
    partials = build.input(x.shape[0], blocks, dtype="f32")
    total = build.total(x.shape[:1], [blocks], lambda i, b: mul(*[at(partials, i, b)] * 2))
    return build.kernel(build.define(x.shape, lambda i, j: mul(at(x, i, j), apply("rsqrt", at(total, i)))), total)


def linear_by_partial_sums(dtype, m=21, n=40, k=24, blocks=3):
    build = Builder(dtype)
    return _scaled_by_partial_sums(build, build.linear(build.input(m, k), n), blocks)


def rows_by_partial_sums(dtype, m=5, n=70, blocks=3):
    build = Builder(dtype)
    return _scaled_by_partial_sums(build, build.input(m, n), blocks)


def rotary(dtype, m=5, half=16):
    build = Builder(dtype)
    x = build.input(m, 2 * half)
    negated = build.define((m, half), lambda i, j: apply("negf", at(x, i, j + half)))

    def turned(i, j):
        return mul(at(x, i, j), select(within(j, 0, half), at(negated, i, j), at(x, i, j - half)))

    return build.kernel(build.define(x.shape, turned))


def two_layers(dtype, m=20, n=12, hidden=72):
    build = Builder(dtype)
    return build.kernel(build.linear(build.relu(build.linear(build.input(m, n), hidden)), n))


def attention(dtype, heads=2, queries=19, keys=45, size=12, mask="none", divide_after=False, zero_nan=False):
    """Two heads share their keys and values."""
    build = Builder(dtype)
    q, k, v = build.input(queries, heads * size), *(build.input(heads // 2, keys, size) for _ in range(2))
    shape, result_shape = (heads, queries, keys), (heads, queries, size)
    products = build.total(shape, [size], lambda h, i, j, r: mul(at(q, i, h * size + r), at(k, h // 2, j, r)))
    visible = build.input(queries, keys, dtype="i1")

    def score(h, i, j):
        masks = {"none": const(True, "i1"), "causal": within(i - j, 0, queries), "input": load(visible, (i, j))}
        shown = mask(i, j) if callable(mask) else masks[mask]
        return select(shown, mul(at(products, h, i, j), number(size**-0.5)), number(-math.inf))

    scores = build.define(shape, score)
    weights, total = build.exponentials(scores) if divide_after else (build.softmax(scores), None)
    if zero_nan:
        plain = weights
        weights = build.define(
            shape, lambda *a: select(apply("cmpf", *[at(plain, *a)] * 2, data="uno"), number(0), at(plain, *a))
        )
    narrow = build.narrow(weights)
    mixed = build.total(result_shape, [keys], lambda h, i, d, r: mul(at(narrow, h, i, r), at(v, h // 2, r, d)))
    if not divide_after:
        return build.kernel(mixed)
    return build.kernel(build.define(result_shape, lambda h, i, d: apply("divf", at(mixed, h, i, d), at(total, h, i))))


def causal_attention(dtype):
    return attention(dtype, queries=37, keys=37, mask="causal", divide_after=True)


FORMS = {
    "map": [two_outputs, transpose, concat, gather, rotary],
    "reduce": [softmax, norm, column_norm, sum_of_all, max_pool, depthwise, rows_by_partial_sums],
    "contract": [
        *(linear, matrix_vector, batched, gated, convolution, reflected_convolution, few_channels),
        *(linear_then_norm, norm_then_linear, block_statistics, tile_statistics, linear_by_partial_sums),
    ],
    "chain": [two_layers, attention, causal_attention],
}
EXAMPLES = [example for examples in FORMS.values() for example in examples]


def group(*kernels):
    """The kernels in one launch, with no tensor in common."""
    primitives, outputs = [], []
    for number, kernel in enumerate(kernels):
        tensors = [*kernel.inputs, *(each.output for each in kernel.primitives)]
        names = {tensor: replace(tensor, id=tensor.id + 100 * number) for tensor in tensors}
        readers = {old: partial(load, new) for old, new in names.items()}
        primitives += [Primitive(names[each.output], replace_loads(each.body, readers)) for each in kernel.primitives]
        outputs += [names[tensor] for tensor in kernel.outputs]
    return place_group(primitives, outputs).kernel


def random_layouts(rng):
    """Pads, slices, reshapes and the like, read by a convolution, a pool, a norm or nothing."""
    build = Builder(str(rng.choice(["f32", "f16"])))
    x = build.input(int(rng.integers(3, 9)), int(rng.integers(3, 9)), int(rng.choice([3, 4, 8, 16, 24])))
    for _ in range(rng.integers(1, 4)):
        x = _random_layout(build, x, rng)
    height, width, channels = x.shape
    reader = rng.integers(4) if min(height, width) >= 2 else 0
    if reader == 1:
        x = build.convolve(build.narrow(x), int(rng.choice([3, 16, 40])), 2, int(rng.integers(1, 3)))
    elif reader == 2:
        shape = (height - 1, width - 1, channels)
        x = build.total(shape, [2, 2], lambda i, j, c, p, q: at(x, i + p, j + q, c), "maximumf")
    elif reader == 3:
        x = build.softmax(x)
    return build.kernel(x)


def _random_layout(build, x, rng):
    h, w, channels = x.shape
    other, start = build.input(h, w, 8), int(rng.choice([1, channels // 2]))
    choices = [
        lambda: build.pad(x, 1, float(rng.choice([0, 1.5]))),
        lambda: build.pad(x, 1, None if min(h, w) > 1 else 0.0),
        lambda: build.relu(x),
        lambda: build.define((2 * h, 2 * w, channels), lambda i, j, c: load(x, (i // 2, j // 2, c))),
        lambda: build.define((h, channels, w), lambda i, c, j: load(x, (i, j, c))),
        lambda: build.define((h, w, channels), lambda i, j, c: load(x, (h - 1 - i, j, (c + start) % channels))),
        lambda: build.define((h, (w + 1) // 2, channels), lambda i, j, c: load(x, (i, j * 2, c))),
        lambda: build.define((w, h, channels), lambda i, j, c: load(x, ((i * h + j) // w, (i * h + j) % w, c))),
        lambda: build.define(
            (h, w, channels + 8),
            lambda i, j, c: select(within(c, 0, channels), at(x, i, j, c), at(other, i, j, c - channels)),
        ),
    ]
    return choices[rng.integers(len(choices))]()
