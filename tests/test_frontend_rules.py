"""The ONNX rules give the right values."""

import itertools

import numpy as np
import pytest
from frontend_support import run_stock
from onnx_cases import CASES, make_model, single

import korch
from korch.dialects.errors import KorchError
from korch.pipeline.frontends import load_model
from korch.pipeline.frontends.onnx.read import upgrade
from korch.pipeline.frontends.onnx.reference import OnnxRunner
from korch.pipeline.frontends.onnx.specialize import Specializer

# Their import is right, but stock IREE's kernels for them are not. The end-to-end tests cover them.
MISCOMPILED_BY_IREE = {"one_reduction_along_two_axes"}


@pytest.mark.parametrize("name", sorted(CASES.keys() - MISCOMPILED_BY_IREE))
def test_known_kinds_of_fault(name):
    case = CASES[name]()
    case.check(run_stock(load_model(case.model, inputs=case.inputs)))


@pytest.mark.parametrize(
    "name", ["narrow_means", "extremes_with_nan", "average_pool_divisors", "padding_before_a_max_pool"]
)
def test_the_reference_is_right_where_onnx_tools_are_not(name):
    case = CASES[name]()
    model = load_model(case.model, inputs=case.inputs)
    case.check(model.reference(model.samples))


def assert_like_onnxruntime(node, outputs=("y",), opset=20, **operands):
    """Apply the rules to constants, which folds them with no compiling. A tuple is the shape of a random operand."""
    rng = np.random.default_rng(0)
    constants = {name: single(rng.normal(size=x)) if isinstance(x, tuple) else x for name, x in operands.items()}
    model = make_model(node, {}, outputs, constants, opset)
    answers = OnnxRunner(model, []).answer([])
    for result, answer in zip(Specializer(20).run(upgrade(model).graph, []), answers, strict=True):
        np.testing.assert_allclose(result.array, answer, rtol=1e-4, atol=1e-4, err_msg=node, strict=True)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode):
    coordinates = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric"]
    for coordinate_mode, sizes in itertools.product(coordinates, [[9, 4], [5, 16], [1, 7], [3, 1]]):
        node = f'y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinate_mode}">(x, , , sizes)'
        assert_like_onnxruntime(node, x=(1, 2, 5, 7), sizes=[1, 2, *sizes])


@pytest.mark.parametrize(
    "attributes",
    [
        "strides=[2, 3], pads=[1, 0, 2, 1], output_padding=[1, 2]",
        "strides=[4, 1], group=2",
        "strides=[2, 2], dilations=[2, 3], pads=[1, 1, 0, 0]",
        'strides=[2, 2], auto_pad="SAME_UPPER"',
        'strides=[2, 2], auto_pad="SAME_LOWER"',
        "strides=[2, 2], output_shape=[8, 9]",
    ],
)
def test_transposed_convolution(attributes):
    channels = 6 if "group" in attributes else 3
    node = f"y = ConvTranspose<{attributes}>(x, w, b)"
    assert_like_onnxruntime(node, x=(2, 4, 4, 5), w=(4, 3, 3, 2), b=(channels,))


def with_a_nan(*shape):
    array = single(np.random.default_rng(0).normal(size=shape))
    array.flat[array.size // 3] = np.nan
    return array


@pytest.mark.parametrize(("strides", "dilations"), [([1, 1], [2, 3]), ([2, 2], [2, 3]), ([3, 4], [2, 6])])
def test_a_nan_stays_out_from_between_dilated_taps(strides, dilations):
    node = f"y = ConvTranspose<strides={strides}, dilations={dilations}>(x, w)"
    assert_like_onnxruntime(node, x=with_a_nan(1, 2, 4, 5), w=(2, 3, 4, 3))


@pytest.mark.parametrize(
    ("attributes", "count"),
    [("pads=[0, 0, 0, 0]", 30), ("strides=[2, 3], dilations=[2, 1], pads=[1, 0, 2, 1]", 9), ("pads=[5, 0, 5, 0]", 90)],
)
def test_a_nan_in_a_column_reaches_one_pixel(attributes, count):
    node = f"y = Col2Im<{attributes}>(x, image, block)"
    assert_like_onnxruntime(node, x=with_a_nan(2, 12, count), image=[7, 7], block=[3, 2])


def test_asinh_of_a_large_negative_number_does_not_cancel(tmp_path):
    """Fission mends this one, so it goes through korch and not through stock IREE."""
    x = single(np.random.default_rng(0).normal(size=(5, 19)) + np.array([[0], [95], [-30], [-120], [5000]]))
    module = korch.optimize(make_model("y = Asinh(x)", {"x": x.shape}), target="cpu", estimate=True, cache=tmp_path)
    np.testing.assert_allclose(module(x), np.arcsinh(x.astype(np.float64)), rtol=2e-5, atol=1e-30)


def test_a_nan_does_not_equal_itself():
    nodes = "a = Equal(x, x)\nb = GreaterOrEqual(x, x)\nboth = Or(a, b)\ny = Cast<to=1>(both)"
    assert_like_onnxruntime(nodes, x=with_a_nan(5))


def test_a_remainder_of_float64_is_refused_by_name():
    with pytest.raises(KorchError, match=r"Mod.*no remainder of float64"):
        load_model(make_model("y = Mod<fmod=1>(x, x)", {"x": np.ones(3)}, ("y",), {}, 20))


@pytest.mark.parametrize("padding", ["pads=[1, 0, 2, 1]", "pads=[1, 1, 1, 1], ceil_mode=1", 'auto_pad="SAME_LOWER"'])
def test_pools(padding):
    window = f"kernel_shape=[3, 2], strides=[2, 2], {padding}"
    assert_like_onnxruntime(f"y = AveragePool<{window}>(x)", x=(2, 2, 8, 7))
    assert_like_onnxruntime(f"y = LpPool<{window}, p=3>(x)", x=(2, 2, 8, 7))
    for order in (0, 1):
        assert_like_onnxruntime(f"y, at = MaxPool<{window}, storage_order={order}>(x)", ("y", "at"), x=(2, 2, 8, 7))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk->...ki", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ab,bc,cd", [(2, 3), (3, 4), (4, 5)]),
        ("iij,k->jk", [(3, 3, 2), (4,)]),
        ("ij,kl->", [(2, 3), (4, 2)]),
    ],
)
def test_einsum(equation, shapes):
    operands = dict(zip("abc", shapes))
    assert_like_onnxruntime(f'y = Einsum<equation="{equation}">({", ".join(operands)})', **operands)


@pytest.mark.parametrize(
    ("op", "gates", "extra"), [("RNN", 1, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset=1"), ("LSTM", 4, "")]
)
def test_recurrent_layers_with_ragged_batches(op, gates, extra):
    node = f'y, last = {op}<hidden_size=3, direction="bidirectional"{extra}>(x, w, r, b, lengths, first)'
    weights = {"w": (2, 3 * gates, 5), "r": (2, 3 * gates, 3), "b": (2, 6 * gates), "first": (2, 2, 3)}
    assert_like_onnxruntime(node, ("y", "last"), x=(4, 2, 5), lengths=np.array([4, 2], np.int32), **weights)


def test_grid_sample():
    for mode, padding, corners in itertools.product(["nearest", "linear"], ["zeros", "border", "reflection"], [0, 1]):
        node = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, grid)'
        assert_like_onnxruntime(node, x=(2, 2, 4, 5), grid=(2, 3, 6, 2))


def test_slices_with_bounds_far_outside():
    for start, end, step in itertools.product([-99, -2, 0, 3, 99], [-99, -1, 2, 99], [-2, 1, 3]):
        assert_like_onnxruntime("y = Slice(x, a, b, axis, step)", x=(2, 7), a=[start], b=[end], axis=[-1], step=[step])


def test_scans_and_determinants():
    for reverse, exclusive in itertools.product([0, 1], [0, 1]):
        node = f"y = CumSum<reverse={reverse}, exclusive={exclusive}>(x, axis)"
        assert_like_onnxruntime(node, x=(2, 11, 3), axis=np.array(-2))
    assert_like_onnxruntime("y = Det(x)", x=(3, 5, 5))
    assert_like_onnxruntime("y = Det(x)", x=single([[0, 1, 2], [0, 3, 4], [0, 5, 7]]))


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, 'y = Upsample<mode="linear", scales=[1.0, 1.0, 1.5, 2.0]>(x)'),
        (9, 'y = Upsample<mode="linear">(x, up)'),
        (9, "y = Upsample(x, up)"),
        (10, 'y = Resize<mode="linear">(x, up)'),
        (10, "y = Resize(x, up)"),
        (10, "y = Resize(x, down)"),
        (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">(x, none, up)'),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (11, "y = Hardmax(x)"),
        (9, "y = Clip<max=0.5>(x)"),
        (9, 'y = Pad<pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect">(x)'),
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
        (17, "y = ReduceL2<axes=[1, -1], keepdims=0>(x)"),
    ],
)
def test_old_opsets_keep_their_meaning(opset, node):
    scales = {"up": single([1, 1, 1.5, 3]), "down": single([1, 1, 0.6, 0.75]), "none": single([])}
    assert_like_onnxruntime(node, opset=opset, x=(1, 2, 6, 8), **scales)
