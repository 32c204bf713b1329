"""Random graphs. Every choice comes from a `random.Random`, which Hypothesis can steer and shrink."""

import itertools
import math

import numpy as np
from drawn_graph import BFLOAT16, DrawnGraph, is_float
from numpy.lib.stride_tricks import sliding_window_view
from onnx.helper import np_dtype_to_tensor_dtype
from scipy import special

SIZES = (1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 24, 33)
FLOATS = [np.dtype(each) for each in ("f4", "f4", "f4", "f4", "f4", "f2", BFLOAT16, "f8")]
TYPES = FLOATS * 3 + [np.dtype(each) for each in ("i1", "i2", "i4", "i8", "u1", "?")]
MAX_ELEMENTS = 20_000
MOVES = []


def relative(result, *_):
    return np.abs(result)


def absolute(result, *_):
    return np.abs(result) + 1


UNARY = {
    "Relu": (lambda x: np.maximum(x, 0), None),
    "Neg": (np.negative, None),
    "Abs": (np.abs, None),
    "Exp": (np.exp, lambda y, x: y * (2 + np.abs(x))),
    "Tanh": (np.tanh, absolute),
    "Sigmoid": (special.expit, absolute),
    "Erf": (special.erf, absolute),
    "Softplus": (lambda x: np.logaddexp(x, 0), absolute),
}
BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}


def move(applies=lambda x: True, weight=1):
    return lambda function: MOVES.extend([(function, applies)] * weight) or function


def is_number(x):
    return x.dtype != bool


def has_axes(x):
    return len(x.shape) > 0 and 0 not in x.shape


def is_real(x):
    return is_float(x.dtype) and has_axes(x)


def is_image(x):
    return is_real(x) and len(x.shape) in (3, 4)


class Drawing(DrawnGraph):
    def __init__(self, random, prefix):
        super().__init__(prefix, random.randrange(2**16))
        self.random, self.pick, self.between = random, random.choice, random.randint
        self.values = []

    def chance(self, percent):
        return self.random.randrange(100) >= 100 - percent

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def data(self, shape, dtype):
        if np.dtype(dtype).kind == "b":
            return self.given(self.rng.random(shape) < 0.5)
        if not is_float(dtype):
            return self.given(self.rng.integers(-120, 120, shape).astype(dtype))
        array = np.asarray(self.rng.normal(300 * self.chance(10), 1, shape))
        if array.size and self.chance(12):
            array.flat[self.rng.integers(0, array.size, 3)] = self.rng.choice([np.nan, np.inf, -np.inf], 3)
        return self.given(array.astype(dtype))

    def weights(self, shape, dtype, terms=1):
        return self.given(np.asarray(self.rng.normal(0, terms**-0.5, shape)).astype(dtype), constant=True)

    def partner(self, x):
        """Something that broadcasts to `x`: an earlier value, an input or a constant."""
        earlier = [
            each
            for each in self.values
            if each.dtype == x.dtype
            and len(each.shape) <= len(x.shape)
            and all(size in (1, own) for size, own in zip(each.shape[::-1], x.shape[::-1]))
        ]
        if earlier and self.chance(60):
            return self.pick(earlier)
        shape = [1 if self.chance(35) else size for size in x.shape[self.between(0, len(x.shape)) :]]
        return self.weights(shape, x.dtype) if is_float(x.dtype) and self.chance(50) else self.data(shape, x.dtype)


def draw_graph(random, prefix=""):
    g = Drawing(random, prefix)
    if g.chance(45):
        shape = [g.pick((1, 1, 2)), g.pick((1, 3, 4, 6, 16, 17)), *(g.between(1, 11) for _ in range(g.pick((2, 2, 1))))]
    else:
        shape = [g.pick(SIZES) for _ in range(g.pick((2, 2, 3, 3, 1, 0)))]
        if shape and g.chance(8):
            shape = [*shape[:-1][:1], g.pick((0, 131, 600))]
    g.values.append(g.data(shape, g.pick(TYPES)))
    for _ in range(g.between(2, 7)):
        x = g.pick(g.values) if g.chance(25) else g.values[-1]
        if math.prod(x.shape) > MAX_ELEMENTS:
            break
        g.values.append(g.pick([function for function, applies in MOVES if applies(x)])(g, x))
    read = {name for line in g.nodes for name in line.rpartition("(")[2].rstrip(")").split(", ")}
    g.outputs = [each for each in g.values[1:] if each.name not in read or g.chance(15)]
    g.outputs = g.outputs or [g.node("Identity", g.values[:1], np.asarray)]
    return g


@move(lambda x: is_float(x.dtype), 3)
def unary(g, x):
    op = g.pick([*UNARY, "Sqrt", "Log"])
    if op in UNARY:
        return g.node(op, [x], UNARY[op][0], size=UNARY[op][1])
    return g.node(op, [positive(g, x)], getattr(np, op.lower()), size=absolute)


def positive(g, x):
    half = g.given(np.array(0.5, x.dtype), constant=True)
    return g.node("Add", [g.node("Abs", [x], np.abs), half], np.add, size=relative)


@move(is_number, 4)
def binary(g, x):
    op, other = g.pick([*BINARY, *["Div"] * is_float(x.dtype)]), g.partner(x)
    if op == "Div":
        return g.node(op, [x, other if other.is_exact else positive(g, other)], np.divide, size=relative)
    return g.node(op, [x, other][:: g.pick((1, -1))], BINARY[op], size=None if op in ("Max", "Min") else relative)


@move()
def where(g, x):
    other = g.partner(x)
    if x.dtype == bool:
        op = g.pick(("And", "Or", "Xor"))
        return g.node(op, [x, other], getattr(np, f"logical_{op.lower()}"))
    # A step is taken only of exact values: near it, both sides would be right.
    mask = g.node("Less", [x, other], np.less, dtype=bool) if x.is_exact and other.is_exact else g.data(x.shape, bool)
    return g.node("Where", [mask, x, other], np.where, dtype=x.dtype)


@move()
def cast(g, x):
    is_whole = not is_float(x.dtype) or (x.is_exact and bool((np.abs(x.runs[0]) < 100).all()))
    dtype = g.pick([each for each in TYPES if is_float(each) or (is_whole and each.kind != "u")])
    return g.node(f"Cast<to={np_dtype_to_tensor_dtype(dtype)}>", [x], np.asarray, dtype=dtype, size=relative)


@move(lambda x: len(x.shape) > 1, 2)
def transpose(g, x):
    order = list(g.pick(list(itertools.permutations(range(len(x.shape))))))
    return g.node(f"Transpose<perm={order}>", [x], lambda x: x.transpose(order))


@move(has_axes, 2)
def reshape(g, x):
    left, shape = math.prod(x.shape), []
    for _ in range(g.between(0, 3)):
        shape.append(g.pick([size for size in range(1, 40) if left % size == 0]))
        left //= shape[-1]
    return g.node("Reshape", [x, g.ints([*shape, left])], np.reshape)


@move(has_axes)
def strided_slice(g, x):
    axis, step = g.axis(x), g.pick((1, 1, 2, 3, -1, -2))
    start = g.random.randrange(x.shape[axis])
    stop = g.between(start + (not g.chance(4)), x.shape[axis]) if step > 0 else -1000
    taken = (slice(None),) * axis + (slice(start, stop, step),)
    return g.node("Slice", [x, *(g.ints([each]) for each in (start, stop, axis, step))], lambda x, *_: x[taken])


@move(has_axes, 2)
def concat(g, x, axis=None):
    axis = g.axis(x) if axis is None else axis
    alike = [each for each in g.values if (each.shape, each.dtype) == (x.shape, x.dtype)]
    parts = [x]
    for _ in range(g.between(1, 2)):
        shape = [*x.shape[:axis], g.pick(SIZES[:7]), *x.shape[axis + 1 :]]
        parts.insert(g.between(0, 1), g.pick(alike) if alike and g.chance(40) else g.data(shape, x.dtype))
    return g.node(f"Concat<axis={axis}>", parts, lambda *parts: np.concatenate(parts, axis))


@move(has_axes, 2)
def pad(g, x):
    mode = g.pick(("constant", "reflect", "edge", "wrap"))
    sides = [[g.between(0, min(size - 1, 3)) for _ in range(2)] for size in x.shape[-2:]]
    sides = [[0, 0]] * (len(x.shape) - len(sides)) + sides
    return g.node(f'Pad<mode="{mode}">', [x, g.ints(np.transpose(sides).ravel())], lambda x, _: np.pad(x, sides, mode))


@move(has_axes)
def gather(g, x):
    axis = g.axis(x)
    shape = [g.pick(SIZES[:6]) for _ in range(g.between(0, 1 + (len(x.shape) < 4)))]
    indices = g.given(g.rng.integers(-x.shape[axis], x.shape[axis], shape), constant=g.chance(40))
    return g.node(f"Gather<axis={axis}>", [x, indices], lambda x, indices: np.take(x, indices, axis))


@move(lambda x: has_axes(x) and (is_float(x.dtype) or x.dtype in ("i4", "i8")), 3)
def reduction(g, x):
    op = g.pick(("Sum", "Max", "Min", "Mean")[: 3 + is_float(x.dtype)])
    axes, keeps = tuple(sorted({g.axis(x), g.axis(x)})), g.between(0, 1)
    add = g.linear if op in ("Sum", "Mean") else g.node
    function = getattr(np, op.lower())
    return add(f"Reduce{op}<keepdims={keeps}>", [x, g.ints(axes)], lambda x, _: function(x, axes, keepdims=bool(keeps)))


@move(lambda x: has_axes(x) and is_number(x) and x.is_exact)
def arg_max(g, x):
    axis = g.axis(x)
    return g.node(f"ArgMax<axis={axis}, keepdims=0>", [x], lambda x: np.argmax(x, axis), dtype=np.int64)


@move(is_real)
def softmax(g, x, axis=None):
    axis = g.axis(x) if axis is None else axis

    def size(y, x):
        return y * (3 + np.nan_to_num(x.max(axis, keepdims=True) - x, posinf=0))

    return g.node(f"Softmax<axis={axis}>", [x], lambda x: special.softmax(x, axis), size=size)


@move(lambda x: is_real(x) and x.dtype != "f8", 2)
def norm(g, x):
    is_instance = is_image(x) and g.chance(60)
    axes = tuple(range(2, len(x.shape))) if is_instance else (-1,)
    affine = [g.weights([x.shape[1 if is_instance else -1]], x.dtype) for _ in range(2)]

    def normalized(x, scale, bias, terms=False):
        centred = x - x.mean(axes, keepdims=True)
        scale, bias = (each.reshape(-1, *[1] * len(axes) * is_instance) for each in (scale, bias))
        scale = scale / np.sqrt((centred**2).mean(axes, keepdims=True) + 1e-5)
        most = np.abs(x).max(axes, keepdims=True)
        return 2 * most * np.abs(scale) + np.abs(bias) if terms else centred * scale + bias

    op = "InstanceNormalization" if is_instance else "LayerNormalization"
    return g.node(op, [x, *affine], normalized, size=lambda _, *arrays: normalized(*arrays, terms=True))


@move(is_real, 3)
def matmul(g, x):
    for _ in range(g.pick((1, 1, 2))):
        shape = [x.shape[-1], g.pick(SIZES)]
        is_weight = g.chance(65)
        batch = x.shape[:-2] if g.chance(50) else ()
        right = g.weights(shape, x.dtype, shape[0]) if is_weight else g.data([*batch, *shape], x.dtype)
        x = g.linear("MatMul", [x, right], np.matmul, mixes=is_weight)
    return x


@move(lambda x: is_real(x) and len(x.shape) > 1)
def attention(g, x):
    length, order = g.pick(SIZES), [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
    keys, values = (g.data([*x.shape[:-2], length, width], x.dtype) for width in (x.shape[-1], g.pick(SIZES)))
    keys = g.node(f"Transpose<perm={order}>", [keys], lambda x: x.transpose(order))
    scores = g.linear("MatMul", [x, keys], np.matmul)
    if g.chance(50):
        hidden = g.given(np.array(-np.inf, x.dtype), constant=True)
        scores = g.node("Where", [g.data(scores.shape[-2:], bool), scores, hidden], np.where, dtype=x.dtype)
    return g.linear("MatMul", [softmax(g, scores, -1), values], np.matmul)


def draw_windows(g, x, plain):
    """The attributes of a sliding window, its extents, and a function that gives [N, C, *places, *taps]."""
    rows = []
    for size in x.shape[2:]:
        taps, stride, dilation = (3, 1, 1) if plain else (g.pick((1, 2, 3, 5)), g.pick((1, 1, 2, 3)), g.pick((1, 1, 2)))
        before, after = (g.between(0, taps // 2) for _ in range(2))
        fits = size + before + after > (taps - 1) * dilation and size >= dilation
        rows.append((taps, stride, dilation, before, after) if fits else (3, stride, 1, 1, 1))
    taps, strides, dilations, before, after = map(list, zip(*rows))

    def windows(x, fill):
        padded = np.pad(x, [(0, 0), (0, 0), *zip(before, after)], constant_values=fill)
        spans = [(each - 1) * dilation + 1 for each, dilation in zip(taps, dilations)]
        steps = [slice(None, None, step) for step in strides + dilations]
        return sliding_window_view(padded, spans, range(2, x.ndim))[(..., *steps)]

    return f"kernel_shape={taps}, strides={strides}, dilations={dilations}, pads={before + after}", taps, windows


@move(is_image, 6)
def convolution(g, x):
    channels = x.shape[1]
    groups = g.pick([each for each in (1, 1, 1, 1, 2, 3, channels) if channels % each == 0])
    count = groups * (g.pick((1, 3, 8, 16, 19)) if groups < 4 else g.between(1, 2))
    attributes, taps, windows = draw_windows(g, x, plain=g.chance(50))
    weights = g.weights([count, channels // groups, *taps], x.dtype, channels // groups * math.prod(taps))

    def convolved(x, weights, bias=0):
        seen, terms = windows(x, 0), math.prod(taps)
        places = seen.shape[2 : x.ndim]
        seen = seen.reshape(len(x), groups, channels // groups, -1, terms)
        total = np.einsum("ngcpk,gock->ngop", seen, weights.reshape(groups, count // groups, -1, terms), optimize=True)
        return (total.reshape(len(x), count, -1) + np.reshape(bias, (-1, 1))).reshape(len(x), count, *places)

    bias = [g.weights([count], x.dtype)] if g.chance(50) else []
    return g.linear(f"Conv<{attributes}, group={groups}>", [x, weights, *bias], convolved, mixes=True)


@move(is_image)
def transposed_convolution(g, x):
    taps, stride, count = g.between(1, 4), g.between(1, 2), g.pick(SIZES[:7])
    rank = len(x.shape) - 2

    def scattered(x, weights):
        total = np.zeros((len(x), count, *((size - 1) * stride + taps for size in x.shape[2:])))
        for tap in np.ndindex(*[taps] * rank):
            places = [slice(at, at + (size - 1) * stride + 1, stride) for at, size in zip(tap, x.shape[2:])]
            total[(..., *places)] += np.einsum("nc...,co->no...", x, weights[(..., *tap)])
        return total

    weights = g.weights([x.shape[1], count, *[taps] * rank], x.dtype, x.shape[1])
    return g.linear(f"ConvTranspose<strides={[stride] * rank}>", [x, weights], scattered, mixes=True)


@move(is_image, 2)
def pool(g, x):
    attributes, taps, windows = draw_windows(g, x, plain=False)
    axes = tuple(range(-len(taps), 0))
    if g.chance(50):
        return g.node(f"MaxPool<{attributes}>", [x], lambda x: windows(x, -np.inf).max(axes))
    counts_pads = g.between(0, 1)
    counts = windows(np.ones(x.shape), counts_pads).sum(axes)
    op = f"AveragePool<{attributes}, count_include_pad={counts_pads}>"
    return g.linear(op, [x], lambda x: windows(x, 0).sum(axes) / counts)


@move(lambda x: is_image(x) and x.is_finite and math.prod(x.shape) < 2000, 3)
def resize(g, x):
    mode, factor = g.pick(("nearest", "linear")), g.pick((2, 2, 3, 4))

    def resized(x, _):
        for axis, size in list(enumerate(x.shape))[2:]:
            at = (np.arange(size * factor) + 0.5) / factor - 0.5
            at = np.clip(at if mode == "linear" else np.round(at), 0, size - 1)
            x = np.moveaxis(np.tensordot(np.maximum(0, 1 - abs(at[:, None] - np.arange(size))), x, (1, axis)), 0, axis)
        return x

    def size(_, x, sizes):  # Coordinates may be worked out in f32.
        most = np.abs(x).max(tuple(range(2, x.ndim)), keepdims=True)
        return most * (mode == "linear") * (max(x.shape[2:]) if factor == 3 else 1)

    sizes = g.ints([*x.shape[:2], *(size * factor for size in x.shape[2:])])
    y = g.node(f'Resize<mode="{mode}">', [x, None, None, sizes], resized, size=size)
    if mode == "nearest" or g.chance(40):
        return convolution(g, y) if g.chance(60) else y
    y = concat(g, y, 1) if g.chance(40) else y
    mixer = g.weights([g.pick(SIZES), y.shape[1], *[1] * (len(y.shape) - 2)], y.dtype, y.shape[1])
    return g.linear(
        "Conv", [y, mixer], lambda y, w: np.einsum("nc...,oc->no...", y, w.reshape(w.shape[:2])), mixes=True
    )
