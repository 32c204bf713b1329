import numpy as np
import pytest

from korch.dialects.evaluate import evaluate
from korch.dialects.expr import axes_of, var
from korch.dialects.primitive import Primitive
from korch.dialects.scalar import apply, const, convert, load, reduce, select, within
from korch.dialects.scalar_ops import CASTS, SCALAR_OPS
from korch.dialects.tensor import INDEX, NUMPY_TYPES, Tensor
from korch.passes.candidates.forming import place
from korch.pipeline.check.kernel import find_fault, make_inputs, poison


class Builder:
    def __init__(self):
        self.primitives, self.count = [], 0

    def tensor(self, *shape, dtype="f32"):
        self.count += 1
        return Tensor(self.count, shape, dtype)

    def define(self, shape, body):
        body = body(*axes_of(shape))
        self.primitives.append(Primitive(self.tensor(*shape, dtype=body.dtype), body))
        return self.primitives[-1].output

    def kernel(self, *side_outputs):
        return place(self.primitives, [*side_outputs, self.primitives[-1].output]).kernel


def elementwise(body, *dtypes, shape=(50, 41)):
    build = Builder()
    tensors = [build.tensor(*shape, dtype=dtype) for dtype in dtypes]
    build.define(shape, lambda *at: body(*(load(tensor, at) for tensor in tensors)))
    return build.kernel()


def add_matmul(build, m, n, k):
    a, b, r = build.tensor(m, k), build.tensor(k, n), var("k", k)
    return build.define((m, n), lambda i, j: reduce("addf", apply("mulf", load(a, (i, r)), load(b, (r, j))), [r]))


def matmul(m, n, k, then=lambda x: x):
    build = Builder()
    product = add_matmul(build, m, n, k)
    build.define((m, n), lambda i, j: then(load(product, (i, j))))
    return build.kernel()


def padded_convolution(channels, size):
    build = Builder()
    x, w = build.tensor(channels, size, size), build.tensor(channels, channels, 3, 3)

    def pad(c, i, j):
        inside = apply("andi", within(i, 1, size + 1), within(j, 1, size + 1))
        return select(inside, load(x, (c, i - 1, j - 1)), const(0, "f32"))

    padded = build.define((channels, size + 2, size + 2), pad)
    c, p, q = window = var("c", channels), var("p", 3), var("q", 3)
    build.define(
        (channels, size, size),
        lambda o, i, j: reduce("addf", apply("mulf", load(padded, (c, i + p, j + q)), load(w, (o, c, p, q))), window),
    )
    return build.kernel()


def convolve(x, w, mode="constant"):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1)], mode), (3, 3), (1, 2))
    return np.einsum("chwpq,ocpq->ohw", windows, w, optimize=True)


def masked_softmax(rows, columns):
    build = Builder()
    x, mask, r = build.tensor(rows, columns), build.tensor(columns, dtype="i64"), var("k", columns)

    def masked(i, j):
        hidden = apply("subf", const(1, "f32"), apply("sitofp", load(mask, (j,)), dtype="f32"))
        return apply("addf", load(x, (i, j)), apply("mulf", hidden, const(np.finfo(np.float32).min, "f32")))

    scores = build.define((rows, columns), masked)
    peak = build.define((rows,), lambda i: reduce("maximumf", load(scores, (i, r)), [r]))
    raised = build.define(x.shape, lambda i, j: apply("exp", apply("subf", load(scores, (i, j)), load(peak, (i,)))))
    total = build.define((rows,), lambda i: reduce("addf", load(raised, (i, r)), [r]))
    build.define(x.shape, lambda i, j: apply("divf", load(raised, (i, j)), load(total, (i,))))
    return build.kernel()


def inputs_for(kernel, seed=0):
    return make_inputs(kernel, np.random.default_rng(seed))


def in_declared_types(kernel, inputs):
    arrays = dict(zip(kernel.inputs, inputs))
    for primitive in kernel.primitives:
        arrays[primitive.output] = evaluate(primitive, arrays.__getitem__)
    return [arrays[tensor] for tensor in kernel.outputs]


# No primitive holds an fma: only generators write one.
@pytest.mark.parametrize("op", sorted(SCALAR_OPS.keys() - CASTS.keys() - {"select", "fma"}))
def test_each_scalar_op_passes_when_right_and_fails_when_wrong(op):
    is_integer = op.endswith("i")
    is_unary = op in ("negf", "absi") or (SCALAR_OPS[op].dialect == "math" and op not in ("powf", "copysign"))
    # The product makes the operand inexact.
    scale = (lambda x: x) if is_integer else (lambda x: apply("mulf", x, const(1.7, "f32")))
    kernel = elementwise(lambda x, *y: apply(op, scale(x), *y), *["i32" if is_integer else "f32"] * (2 - is_unary))
    inputs = inputs_for(kernel)
    (output,) = in_declared_types(kernel, inputs)
    assert np.isfinite(output).all()
    assert find_fault(kernel, inputs, [output], "exact") is None
    output[7, 9] += 1 if is_integer else 1e-3 * (1 + abs(output[7, 9]))
    assert "[7, 9]" in find_fault(kernel, inputs, [output], "exact")


@pytest.mark.parametrize("op", ["exp", "log", "sqrt", "rsqrt", "tanh", "erf", "floor", "absf", "sin"])
def test_special_values_must_match(op):
    values = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, -1, 100, -200, 3e38, 1e-30])
    kernel = elementwise(lambda x: apply(op, x), "f32", shape=values.shape)
    (output,) = in_declared_types(kernel, [values])
    assert find_fault(kernel, [values], [output], "exact") is None
    for index in (0, 1, 5):
        wrong = output.copy()
        wrong[index] = np.nan if np.isfinite(output[index]) else 0
        assert f"[{index}]" in find_fault(kernel, [values], [wrong], "exact")


@pytest.mark.parametrize("size", [(7, 5, 3), (197, 1000, 768)])
def test_matmul_faults(size):
    kernel = matmul(*size)
    a, b = inputs = inputs_for(kernel)
    assert find_fault(kernel, inputs, [a @ b], "exact") is None
    assert find_fault(kernel, inputs, [a[:, :-1] @ b[:-1]], "exact")

    skipped, edge, row = a @ b, a @ b, a @ b
    skipped[3:5, 2:4] = poison(kernel.outputs[0])[3:5, 2:4]
    edge[-1, -1] = edge[-1, -2]
    row[size[0] // 3] = 0
    assert "4 elements that were never written, the first at [3, 2]" in find_fault(kernel, inputs, [skipped], "exact")
    assert find_fault(kernel, inputs, [edge], "exact")
    assert find_fault(kernel, inputs, [row], "exact")


def test_swapped_operands():
    kernel = elementwise(lambda x, y: apply("subf", x, y), "f32", "f32")
    x, y = inputs = inputs_for(kernel)
    assert find_fault(kernel, inputs, [y - x], "exact")
    kernel = matmul(32, 32, 32)
    a, b = inputs = inputs_for(kernel)
    assert find_fault(kernel, inputs, [b @ a], "exact")


@pytest.mark.parametrize(("channels", "size"), [(3, 5), (64, 56)])
def test_a_dropped_padding_mask(channels, size):
    kernel = padded_convolution(channels, size)
    inputs = inputs_for(kernel)
    assert find_fault(kernel, inputs, [convolve(*inputs)], "exact") is None
    assert find_fault(kernel, inputs, [convolve(*inputs, mode="edge")], "exact")


def test_a_huge_mask_does_not_blunt_the_check():
    kernel = masked_softmax(300, 128)
    x, mask = inputs = inputs_for(kernel)
    assert set(mask) == {0, 1}
    right, unmasked = (weights / weights.sum(1, keepdims=True) for weights in (np.exp(x) * (mask == 1), np.exp(x)))
    assert find_fault(kernel, inputs, [right], "exact") is None
    assert find_fault(kernel, inputs, [unmasked], "exact")
    assert find_fault(kernel, inputs, [right * np.float32(1.001)], "exact")


def test_tf32_operands_pass_only_when_asked_for():
    kernel = matmul(20, 30, 64)
    inputs = inputs_for(kernel)
    a, b = ((x.view(np.int32) & ~0x1FFF).view(np.float32) for x in inputs)
    assert find_fault(kernel, inputs, [a @ b], "tf32") is None
    assert find_fault(kernel, inputs, [a @ b], "exact")


@pytest.mark.parametrize(
    "step",
    [
        lambda x: apply("floor", x),
        lambda x: apply("fptosi", x, dtype="i32"),
        lambda x: apply("cmpf", x, const(0, "f32"), data="oge"),
        lambda x: select(apply("cmpf", x, const(3, "f32"), data="ogt"), const(5, "f32"), apply("floor", x)),
        lambda x: convert(x, "f16"),
        lambda x: convert(x, "bf16"),
    ],
)
def test_a_sum_may_fall_on_either_side_of_a_step(step):
    kernel = matmul(40, 40, 16, lambda x: step(apply("mulf", x, const(100, "f32"))))
    rng = np.random.default_rng(0)
    a, b = inputs = [np.float32(rng.integers(-9, 9, tensor.shape) / 10) for tensor in kernel.inputs]
    in_order = np.cumsum(a[:, :, None] * b, axis=1)[:, -1]
    output = evaluate(kernel.primitives[1], lambda _: in_order)
    assert find_fault(kernel, inputs, [output], "exact") is None
    assert find_fault(kernel, inputs, [output[::-1]], "exact")


def test_a_long_sum_passes_in_f32_and_fails_in_f16():
    build = Builder()
    x, r = build.tensor(4, 50_000), var("k", 50_000)
    build.define((4,), lambda i: reduce("addf", apply("absf", load(x, (i, r))), [r]))
    kernel = build.kernel()
    inputs = inputs_for(kernel)
    for dtype, is_right in ((np.float32, True), (np.float16, False)):
        total = np.cumsum(np.abs(inputs[0]), 1, dtype)[:, -1].astype(np.float32)
        assert (find_fault(kernel, inputs, [total], "exact") is None) == is_right


def test_gather_indices_fall_inside_and_outside_the_table():
    build = Builder()
    table, ids = build.tensor(1000, 96), build.tensor(128, dtype="i64")
    build.define((128, 96), lambda i, j: load(table, (apply("index_cast", load(ids, (i,)), dtype=INDEX), j)))
    kernel = build.kernel()
    inputs = inputs_for(kernel)
    ids, table = sorted(inputs, key=np.ndim)
    assert ids.min() < 0 and ids.max() >= 1000 and np.mean((ids >= 0) & (ids < 1000)) > 0.5
    assert find_fault(kernel, inputs, [table.take(ids, 0, mode="clip")], "exact") is None
    assert find_fault(kernel, inputs, [table.take(ids, 0, mode="wrap")], "exact")


def test_an_index_made_of_floats_keeps_its_declared_type():
    build = Builder()
    x = build.tensor(100)

    def nearest(i):
        position = apply("sitofp", apply("index_cast", i, dtype="i64"), dtype="f32")
        source = apply("fptosi", apply("floor", apply("mulf", position, const(0.7, "f32"))), dtype="i64")
        return load(x, (apply("index_cast", source, dtype=INDEX),))

    build.define((140,), nearest)
    kernel = build.kernel()
    inputs = inputs_for(kernel)
    narrow, wide = ((np.arange(140, dtype=t) * t(np.float32(0.7))).astype(int) for t in (np.float32, np.float64))
    assert find_fault(kernel, inputs, [inputs[0][narrow]], "exact") is None
    assert find_fault(kernel, inputs, [inputs[0][wide]], "exact")


def test_every_output_is_checked():
    build = Builder()
    product = add_matmul(build, 300, 500, 200)
    build.define((300, 500), lambda i, j: apply("tanh", load(product, (i, j))))
    kernel = build.kernel(product)
    a, b = inputs = inputs_for(kernel)
    assert find_fault(kernel, inputs, [a @ b, np.tanh(a @ b)], "exact") is None
    assert find_fault(kernel, inputs, [-a @ b, np.tanh(a @ b)], "exact").startswith("output 0")
    assert find_fault(kernel, inputs, [a @ b, a @ b], "exact").startswith("output 1")


@pytest.mark.parametrize("dtype", sorted(NUMPY_TYPES.keys() - {INDEX}))
@pytest.mark.parametrize("shape", [(), (1500, 1100)])
def test_poison_is_found_anywhere_in_any_type(dtype, shape):
    kernel = elementwise(lambda x: x, dtype, shape=shape)
    inputs = inputs_for(kernel)
    output = inputs[0].copy()
    assert find_fault(kernel, inputs, [output], "exact") is None
    tile = np.s_[701:703, 333:341] if shape else ...
    output[tile] = poison(kernel.outputs[0])[tile]
    assert find_fault(kernel, inputs, [output], "exact")
