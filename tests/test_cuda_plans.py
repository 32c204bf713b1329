"""What whole blocks become on a GPU: how many kernels, and the values of their PTX in the emulator."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton")

from cuda_emulation import emulate
from random_plans import plan_outputs
from rewritten_models import normal, relative_error
from small_models import onnx_model

from korch.passes.candidates import Identify
from korch.passes.codegen.cuda.generator import TritonGenerator
from korch.passes.codegen.cuda.nest import nest_of
from korch.passes.fission import Fission
from korch.passes.precision import Narrow
from korch.passes.rewrite import Rewrite
from korch.passes.selection.select import Select
from korch.passes.target import Target
from korch.pipeline.frontends import load_model
from korch.pipeline.passes import run_passes

H100 = Target("cuda", "sm_90", 132, "f16")
LEAST = np.finfo(np.float32).min


def plan_and_output(model, precision="f16", execute=emulate):
    target, found = replace(H100, precision=precision), []

    def observe(decision):
        found.extend([decision.plan, *plan_outputs(model, decision, target, execute)])

    target.attach(model.module.operation)
    run_passes(model.module.operation, [Fission(), Rewrite(), Narrow(), Identify(), Select(observer=observe)])
    return found


def checked_plan(source, **options):
    """The plan by estimate, which has been found to agree with onnxruntime."""
    model = load_model(source)
    (wanted,) = model.reference(model.samples)
    plan, output = plan_and_output(model, **options)
    assert relative_error(output, wanted) < 4e-3
    return plan


@pytest.mark.parametrize(("precision", "roundoff"), [("exact", 0), ("tf32", 2**-10), ("f16", 2**-11), ("bf16", 2**-8)])
def test_a_matmul_is_within_the_stated_bound(precision, roundoff):
    x, w = np.abs(normal(70, 200)), np.abs(normal(200, 72))  # With one sign, errors that lean one way add up.
    model = load_model(onnx_model("(float[70, 200] x) => (float[70, 72] y)", "y = MatMul(x, w)", w=w), inputs={"x": x})
    errors = plan_and_output(model, precision)[1] / (x.astype(np.float64) @ w) - 1
    assert roundoff / 100 < np.abs(errors).max() <= 2 * roundoff + roundoff**2 + 200 * 2.0**-24
    assert abs(errors.mean()) <= roundoff / 2 + 2.0**-24  # In TF32, only the activations are cut short.


def test_operands_that_a_half_precision_model_widens_stay_narrow():
    body = "a = Cast<to = 1>(x) b = Cast<to = 1>(z) y = MatMul(a, b)"
    source = onnx_model("(float16[128, 64] x, float16[64, 128] z) => (float[128, 128] y)", body)
    (choice,) = checked_plan(source, precision="exact")
    assert [dot.dtype for dot in nest_of(choice.candidate.placement.kernel).dots.values()] == ["f16"]


def attention(n, mask=""):
    return f"""
        qh{n} = Reshape(q{n}, heads) qt{n} = Transpose<perm = [1, 0, 2]>(qh{n})
        kh{n} = Reshape(k{n}, heads) kt{n} = Transpose<perm = [1, 2, 0]>(kh{n})
        vh{n} = Reshape(v{n}, heads) vt{n} = Transpose<perm = [1, 0, 2]>(vh{n})
        dots{n} = MatMul(qt{n}, kt{n}) s{n} = Mul(dots{n}, eighth) {mask or f"m{n} = Identity(s{n})"}
        p{n} = Softmax(m{n}) mixed{n} = MatMul(p{n}, vt{n})
        back{n} = Transpose<perm = [1, 0, 2]>(mixed{n}) a{n} = Reshape(back{n}, flat)
    """


def shapes(tokens, width):
    return {
        "heads": np.int64([tokens, width // 64, 64]),
        "flat": np.int64([tokens, width]),
        "eighth": np.float32(0.125),
    }


def encoder(layers, tokens=128, width=256, hidden=768):
    body, weights = "", shapes(tokens, width)
    sizes = {"q": (width, width), "k": (width, width), "v": (width, width), "o": (width, width)}
    for n in range(layers):
        for name, shape in (sizes | {"up": (width, hidden), "down": (hidden, width)}).items():
            weights[f"w{name}{n}"] = normal(*shape, seed=len(weights), scale=shape[0] ** -0.5)
        weights |= {f"{name}{n}": normal(width, seed=n + ord(name), scale=0.2) + 1 for name in "ghbc"}
        body += f"""
            q{n} = MatMul(x{n}, wq{n}) k{n} = MatMul(x{n}, wk{n}) v{n} = MatMul(x{n}, wv{n}) {attention(n)}
            o{n} = MatMul(a{n}, wo{n}) r{n} = Add(o{n}, x{n}) y{n} = LayerNormalization(r{n}, g{n}, b{n})
            u{n} = MatMul(y{n}, wup{n}) e{n} = Gelu(u{n}) d{n} = MatMul(e{n}, wdown{n})
            t{n} = Add(d{n}, y{n}) x{n + 1} = LayerNormalization(t{n}, h{n}, c{n})
        """
    return onnx_model(f"(float[{tokens}, {width}] x0) => (float[{tokens}, {width}] x{layers})", body, **weights)


def test_an_encoder_layer_is_five_kernels():
    assert len(checked_plan(encoder(2))) - len(checked_plan(encoder(1), execute=None)) == 5


def test_a_stem_loads_vectors_and_an_instance_norm_is_one_kernel():
    body = """
        c = Conv<pads = [4, 4, 4, 4]>(x, w) n = InstanceNormalization(c, gain, shift) r = Relu(n)
        y = Conv<pads = [1, 1, 1, 1]>(r, v)
    """
    weights = {"w": normal(32, 3, 9, 9), "v": normal(32, 32, 3, 3), "gain": normal(32), "shift": normal(32, seed=1)}
    plan = checked_plan(onnx_model("(float[1, 3, 112, 112] x) => (float[1, 32, 112, 112] y)", body, **weights))
    assert [choice.candidate.placement.kernel.form for choice in plan] == ["map", "contract", "reduce", "contract"]
    stem, norm = plan[1:3]
    ptx = TritonGenerator(H100).compile(stem.candidate.placement.kernel, stem.implementation.config).ptx
    assert "cp.async" in ptx and "ld.global.b16" not in ptx
    assert TritonGenerator(H100).programs(norm.candidate.placement.kernel, norm.implementation.config) > 32


@pytest.mark.parametrize(
    ("mask", "table", "skips"),
    [
        ("m0 = Add(s0, table)", np.where(np.tri(512), 0, LEAST), True),
        ("m0 = Add(s0, table)", np.where(np.tri(512) - np.tri(512, k=-100), 0, -np.inf), True),
        ("m0 = Where(table, s0, least)", np.tri(512, dtype=bool), True),
        ("m0 = Add(s0, table)", np.where(np.tri(512), 0, -3), False),
        ("m0 = Add(s0, table)", np.where(np.tri(512, k=-1), 0, LEAST), False),
    ],
    ids=["causal", "sliding", "boolean", "only a penalty", "a row sees no key"],
)
def test_a_mask_that_is_a_table_lets_attention_skip_the_keys_that_it_hides(mask, table, skips):
    constants = shapes(512, 64) | {"table": table if table.dtype == bool else np.float32(table), "least": LEAST}
    signature = "(float[512, 64] q0, float[512, 64] k0, float[512, 64] v0) => (float[512, 64] a0)"
    plan = checked_plan(onnx_model(signature, attention(0, mask), **constants))
    (chain,) = (each for each in plan if each.candidate.placement.kernel.form == "chain")
    kernel = chain.candidate.placement.kernel
    assert not any(tensor.constant for tensor in kernel.inputs)
    assert ("in range(v" in TritonGenerator(H100).source(kernel, chain.implementation.config)) == skips


@pytest.mark.parametrize(("op", "width"), [("Concat<axis = 1>", 40 * 8), ("Sum", 8)])
def test_an_op_with_more_inputs_than_a_kernel_has_buffers_stays_ours(op, width):
    names = [f"x{number}" for number in range(40)]
    signature = f"({', '.join(f'float[3, 8] {name}' for name in names)}) => (float[3, {width}] y)"
    plan = checked_plan(onnx_model(signature, f"y = {op}({', '.join(names)})"))
    assert {choice.implementation.generator for choice in plan} == {"triton"} and len(plan) <= 5
