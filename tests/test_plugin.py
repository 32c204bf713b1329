"""The stock `iree-compile` and `iree-opt` with korch's plugin, and the route that needs none."""

import json
import subprocess
import sys
from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest

from korch.dialects.errors import KorchError
from korch.pipeline.cache import Cache
from korch.pipeline.plugin import build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the plugin works only on Linux")

LOCAL = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
HOST = [*LOCAL, "--iree-llvmcpu-target-cpu=host"]
# The torch dialect gets IREE's most involved wrapper, with fences.
TORCH = """
!x = !torch.vtensor<[4,8],f32>
func.func @main(%x: !x) -> (!x, !x) {
  %last = torch.constant.int 1
  %none = torch.constant.none
  %shares = torch.aten.softmax.int %x, %last, %none : !x, !torch.int, !torch.none -> !x
  %sums = torch.aten.cumsum %shares, %last, %none : !x, !torch.int, !torch.none -> !x
  return %shares, %sums : !x, !x
}"""
X = np.random.default_rng(0).standard_normal((4, 8), np.float32)


def tool(name, *arguments, check=True):
    command = [Path(sys.executable).with_name(name), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert not check or done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin")
    (path / "model.mlir").write_text(TORCH)
    return path


@pytest.fixture(scope="module")
def flags(folder):
    return tool(
        "korch", "plugin-flags", "--estimate", "--cache", folder, "--plan", folder / "the plan.json"
    ).stdout.split()


def assert_is_right_and_ours(vmfb):
    assert b"korch_reduce" in vmfb.read_bytes()
    assert_is_right(vmfb)


def assert_is_right(vmfb):
    shares, sums = rt.load_vm_flatbuffer(vmfb.read_bytes(), driver="local-task").main(X)
    expected = np.exp(X) / np.exp(X).sum(1, keepdims=True)
    np.testing.assert_allclose(shares.to_host(), expected, rtol=1e-5)
    np.testing.assert_allclose(sums.to_host(), expected.cumsum(1), rtol=1e-5)


def test_iree_compile_runs_korch_and_checks_the_module(folder, flags):
    done = tool("iree-compile", folder / "model.mlir", *flags, *HOST, "-o", folder / "plugin.vmfb")
    assert_is_right_and_ours(folder / "plugin.vmfb")
    assert "model.mlir:7:11: remark: 'iree_linalg_ext.scan' is left to IREE" in done.stderr
    assert json.loads((folder / "the plan.json").read_text())["error"] < 1e-5


def test_iree_compile_measures_kernels_on_this_cpu(folder, flags):
    plan = folder / "measured.json"
    measuring = f"--iree-preprocessing-pass-pipeline=builtin.module(korch{{budget=0,cache={folder},plan={plan}}})"
    tool("iree-compile", folder / "model.mlir", flags[0], measuring, *HOST, "-o", folder / "measured.vmfb")
    assert_is_right(folder / "measured.vmfb")  # On so small a model, stock IREE's module may be the faster.
    plan = json.loads(plan.read_text())
    assert not plan["estimated"] and plan["korch_note"] is None
    assert plan["measured_us"] > 0 and plan["stock_us"] > 0
    with Cache(folder) as cache:
        assert len(list(cache)) == plan["trials"] > 0


def test_parts_of_tuning_can_be_left_out(folder):
    flags = tool("korch", "plugin-flags", "--cache", folder, "--without", "droplet", "--without", "luck").stdout.split()
    done = tool("iree-compile", folder / "model.mlir", *flags, *HOST, "-o", folder / "no.vmfb", check=False)
    assert done.returncode == 1 and "tuning has no part called 'luck'" in done.stderr


def test_the_route_with_no_shim(folder):
    before, after = folder / "before.mlir", folder / "after.mlir"
    before.write_text(tool("iree-compile", folder / "model.mlir", *HOST, "--compile-to=preprocessing").stdout)
    done = tool("korch-opt", before, f"--korch=estimate cache={folder}", "-o", after)
    assert "kernels, chosen by estimates" in done.stderr
    tool("iree-compile", after, *HOST, "--compile-from=preprocessing", "-o", folder / "resumed.vmfb")
    assert_is_right_and_ours(folder / "resumed.vmfb")


def test_a_cpu_that_is_not_here_is_estimated_and_said_to_be(folder, flags):
    away = ["--iree-llvmcpu-target-triple=riscv64-unknown-elf", "--iree-llvmcpu-target-cpu=generic-rv64"]
    measuring = f"--iree-preprocessing-pass-pipeline=builtin.module(korch{{cache={folder}}})"
    done = tool("iree-compile", folder / "model.mlir", flags[0], measuring, *LOCAL, *away, "--compile-to=preprocessing")
    assert "chosen by estimates; there is no generic-rv64 device here" in done.stderr
    assert "flow.dispatch @korch_" in done.stdout


def test_iree_opt_names_the_pass_and_fails_with_our_error(folder, flags):
    done = tool(
        "iree-opt", folder / "model.mlir", flags[0], "--pass-pipeline=builtin.module(korch{speed=9})", check=False
    )
    assert done.returncode == 1
    assert "error: korch: korch has no option 'speed'" in done.stderr


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ([*HOST, "--iree-preprocessing-pass-pipeline=builtin.module(cse)"], "korch did not run"),
        ([*HOST, "--iree-preprocessing-pass-pipeline=builtin.module(korch,typo)"], "korch did not run"),
        ([LOCAL[0], "--iree-hal-local-target-device-backends=vmvx"], "the module is compiled for vmvx"),
    ],
)
def test_iree_compile_never_ends_well_without_korch(folder, flags, later, message):
    done = tool("iree-compile", folder / "model.mlir", *flags, *later, "-o", folder / "no.vmfb", check=False)
    assert done.returncode == 1
    assert message in done.stderr
    assert not (folder / "no.vmfb").exists()


def test_a_built_shim_needs_no_compiler_and_a_new_one_does(folder, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert f"--iree-load-plugin={build.find_shim(folder)}" == flags[0]
    with pytest.raises(KorchError, match=r"needs a C\+\+ compiler"):
        build.find_shim(tmp_path)


def test_an_untested_iree_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "IREE_VERSION", "9.0.0")
    with pytest.raises(KorchError, match=r"untested with IREE 9\.0\.0"):
        build.find_shim(tmp_path)
