"""Modules with more than static tensor work go through every pass, and keep stock IREE's values."""

import iree.runtime as rt
import numpy as np
import pytest
from iree.compiler import ir

import korch
from korch.pipeline.compiler import bytecode, iree_compile
from korch.pipeline.devices import find_device
from korch.pipeline.frontends.lowering import new_context
from korch.pipeline.tuner import Settings, open_tuner

RNG = np.random.default_rng(0)
X, WEIGHT = RNG.standard_normal((2, 4, 8), np.float32)
BYTES = RNG.integers(-128, 128, (4, 4), np.int8)


def softmax(result, operand, shaped="!t", sizes=""):
    return f"""{result}_out = tensor.empty({sizes}) : {shaped}
        {result} = linalg.softmax dimension(1) ins({operand} : {shaped}) outs({result}_out : {shaped}) -> {shaped}"""


def add(result, left, right):
    return f"{result} = linalg.map {{ arith.addf }} ins({left}, {right} : !t, !t) outs({left} : !t)"


# Each has its text, the calls to make in turn, how many kernels are ours at least, and why work is left to IREE.
CASES = {
    "functions and calls": (
        f"""
        func.func private @helper(%x: !t) -> !t {{ {softmax("%y", "%x")} return %y : !t }}
        func.func @main(%x: !t) -> (!t, !t) {{
          %a = func.call @helper(%x) : (!t) -> !t
          {add("%b", "%a", "%x")}
          %c = func.call @helper(%b) : (!t) -> !t
          return %c, %x : !t, !t
        }}
        func.func @other(%x: !t) -> !t {{ {add("%y", "%x", "%x")} return %y : !t }}""",
        [("main", X), ("other", X)],
        3,
        set(),
    ),
    "globals and parameters": (
        f"""
        util.global private mutable @state = dense<1.0> : !t
        util.global private @fixed = dense<{X.tolist()}> : !t
        util.global private @weight = #flow.parameter.named<"model"::"weight"> : !t
        util.global private @derived : !t
        util.initializer {{
          %fixed = util.global.load @fixed : !t
          {softmax("%y", "%fixed")}
          util.global.store %y, @derived : !t
          util.return
        }}
        func.func @main(%x: !t) -> !t {{
          %old = util.global.load @state : !t
          {add("%new", "%old", "%x")}
          util.global.store %new, @state : !t
          %weight = util.global.load @weight : !t
          %fixed = util.global.load @fixed : !t
          %derived = util.global.load @derived : !t
          {add("%a", "%old", "%weight")} {add("%b", "%a", "%fixed")} {add("%y", "%b", "%derived")}
          return %y : !t
        }}""",
        [("main", X), ("main", X)],
        2,
        set(),
    ),
    "control flow": (
        f"""
        func.func @main(%x: !t, %trips: tensor<i32>) -> !t {{
          %zero = arith.constant 0 : index
          %one = arith.constant 1 : index
          %number = tensor.extract %trips[] : tensor<i32>
          %count = arith.index_cast %number : i32 to index
          {softmax("%outer", "%x")}
          %looped = scf.for %i = %zero to %count step %one iter_args(%carried = %x) -> !t {{
            {add("%sum", "%carried", "%outer")}
            scf.yield %sum : !t
          }}
          %is_once = arith.cmpi eq, %count, %one : index
          %chosen = scf.if %is_once -> !t {{
            {softmax("%y", "%looped")}
            scf.yield %y : !t
          }} else {{
            scf.yield %looped : !t
          }}
          cf.cond_br %is_once, ^twice(%chosen : !t), ^done(%outer : !t)
        ^twice(%value: !t):
          {add("%doubled", "%value", "%outer")}
          cf.br ^done(%doubled : !t)
        ^done(%part: !t):
          {add("%result", "%part", "%chosen")}
          return %result : !t
        }}""",
        [("main", X, np.array(1, np.int32)), ("main", X, np.array(3, np.int32))],
        5,
        set(),
    ),
    "dynamic shapes": (
        f"""
        func.func @main(%rows: tensor<?x8xf32>) -> !t {{
          %zero = arith.constant 0 : index
          %count = tensor.dim %rows, %zero : tensor<?x8xf32>
          {softmax("%shares", "%rows", "tensor<?x8xf32>", "%count")}
          %head = tensor.extract_slice %shares[0, 0] [4, 8] [1, 1] : tensor<?x8xf32> to !t
          {softmax("%y", "%head")}
          return %y : !t
        }}""",
        [("main", X), ("main", np.concatenate([WEIGHT, X]))],
        1,
        {"it has a dynamic shape"},
    ),
    "quantized": (
        """
        !bytes = tensor<4x4xi8>
        !sums = tensor<4x4xi32>
        func.func @main(%x: !bytes) -> (!sums, !bytes) {
          %zero = arith.constant dense<0> : !sums
          %point = arith.constant 3 : i32
          %y = linalg.quantized_matmul ins(%x, %x, %point, %point : !bytes, !bytes, i32, i32)
              outs(%zero : !sums) -> !sums
          %empty = tensor.empty() : tensor<4x4xi4>
          %narrow = linalg.map { arith.trunci } ins(%y : !sums) outs(%empty : tensor<4x4xi4>)
          %wide = linalg.map { arith.extsi } ins(%narrow : tensor<4x4xi4>) outs(%x : !bytes)
          return %y, %wide : !sums, !bytes
        }""",
        [("main", BYTES)],
        1,
        {"it has elements of type i4"},
    ),
    "ops with no rule": (
        f"""
        func.func @main(%x: !t) -> !t {{
          {softmax("%shares", "%x")}
          %empty = tensor.empty() : !t
          %sorted = iree_linalg_ext.sort dimension(1) ins(%shares : !t) outs(%empty : !t) {{
          ^bb0(%a: f32, %b: f32):
            %is_less = arith.cmpf olt, %a, %b : f32
            iree_linalg_ext.yield %is_less : i1
          }} -> !t
          {add("%y", "%sorted", "%shares")}
          return %y : !t
        }}""",
        [("main", X)],
        2,
        {"there is no rule for it"},
    ),
}


def parse(text):
    return ir.Module.parse(f"!t = tensor<4x8xf32>\n{text}", new_context())


def answers(module, calls):
    config, weights = rt.Config("local-task"), rt.ParameterIndex()
    weights.add_buffer("weight", WEIGHT.tobytes())
    instance, vmfb = config.vm_instance, iree_compile(bytecode(module.operation), find_device("cpu").flags)
    parameters = rt.create_io_parameters_module(instance, weights.create_provider(scope="model"))
    *_, loaded = rt.load_vm_modules(parameters, rt.VmModule.copy_buffer(instance, vmfb), config=config)
    results = [loaded[name](*arguments) for name, *arguments in calls]
    return [
        np.array(each.to_host()) for result in results for each in (result if isinstance(result, tuple) else [result])
    ]


@pytest.mark.parametrize("name", CASES)
def test_static_parts_are_optimized_and_the_rest_is_left(name, tmp_path):
    text, calls, kernels, reasons = CASES[name]
    module = parse(text)
    expected = answers(module, calls)
    with open_tuner(find_device("cpu"), Settings(estimate=True, cache=str(tmp_path))) as tuner:
        plan = tuner.lower(module.operation)
    assert len(plan["kernels"]) >= kernels
    assert {each["reason"] for each in plan["left_to_iree"]} == reasons
    for found, wanted in zip(answers(module, calls), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


def test_a_module_with_external_parameters_is_written_unchecked(tmp_path):
    plan = korch.optimize(parse(CASES["globals and parameters"][0]), target="cpu", estimate=True, cache=tmp_path).plan
    assert (plan["shipped"], plan["error"]) == ("korch", None)


@pytest.mark.parametrize("name", ["control flow", "dynamic shapes"])
def test_optimize_checks_what_only_iree_can_run(name, tmp_path):
    text, calls, _, _ = CASES[name]
    fast = korch.optimize(parse(text), target="cpu", estimate=True, cache=tmp_path)
    assert fast.plan["shipped"] == "korch"
    np.testing.assert_allclose(fast.run(calls[0][1:])[0], answers(parse(text), calls[:1])[0], rtol=1e-5, atol=1e-6)
