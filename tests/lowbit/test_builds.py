"""The kernels under AddressSanitizer and UndefinedBehaviorSanitizer, on ARM, and lmkin without them."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from lmkin.engine import native
from lmkin.lowbit import AutoModelForCausalLM, runtime_info
from tests.lowbit.support import assert_same_logits, random_ids
from tests.support import ROOT, write_llama

SOURCES = ROOT / "registry/lmkin/engine/csrc"
_ONE_COPY = "-Dalways_inline=unused"  # A copy of the kernels for each format would take minutes to compile.
_RUN_WITH_THESE_KERNELS = """
import importlib.util, sys, pytest, torch
name = "lmkin.engine._kernels"
sys.modules[name] = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, sys.argv[1]))
from lmkin.engine import native
assert native.kernels.__file__ == sys.argv[1]
sys.exit(pytest.main(["-q", "-x", "-s", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's libasan")
def test_the_kernel_tests_pass_under_the_sanitizers(tmp_path):
    """Without OpenMP, so that they also try the kernels' own pool of threads."""
    library, sources = tmp_path / "_kernels.so", sorted(SOURCES.glob("*.c"))
    flags = ["-std=gnu11", "-Og", _ONE_COPY, "-pthread", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    headers = "-I" + sysconfig.get_paths()["include"]
    subprocess.run(["gcc", *flags, "-shared", "-fPIC", headers, *sources, "-lm", "-o", library], check=True)
    assert b"__asan_report_load" in library.read_bytes()
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "OMP_NUM_THREADS": "1",
    }
    command = [
        sys.executable,
        "-c",
        _RUN_WITH_THESE_KERNELS,
        str(library),
        "tests/lowbit/test_kernels.py",
        "tests/lowbit/test_weight_types.py",
    ]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:4000]


@pytest.mark.skipif(
    not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))),
    reason="needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
)
def test_arm_computes_what_this_cpu_does(tmp_path):
    def build(compiler, *sets):
        sources = [
            Path(__file__).with_name("random_decoder.c"),
            *(SOURCES / f"{name}.c" for name in (*sets, "team", "tiles")),
        ]
        flags = [
            "-std=gnu11",
            "-O2",
            _ONE_COPY,
            f"-I{SOURCES}",
            "-DBUILT=" + ",".join(f"&{name}_kernels" for name in sets),
        ]
        subprocess.run([*compiler, *flags, *sources, "-pthread", "-lm", "-o", tmp_path / compiler[0]], check=True)
        return tmp_path / compiler[0]

    def run(*command):
        name, _, written = subprocess.check_output(command).partition(b"\n")
        start = len(written) - 4 * 3 * 2 * 70 * 50
        return (
            name,
            written[:start],
            torch.frombuffer(bytearray(written[start:]), dtype=torch.float32).view(3, 2, 70, 50),
        )

    # Products are fused as on ARM. Otherwise one early value may round the other way, and stay in the cache.
    _, blocks, logits = run(build(["gcc", *["-mfma"] * (platform.machine() == "x86_64")], "portable"))
    program = build(["aarch64-linux-gnu-gcc", "-static"], "neon", "portable")
    for cpu, instruction_set in (("neoverse-n1", b"neon_dotprod"), ("cortex-a53", b"portable")):
        name, arm_blocks, arm_logits = run("qemu-aarch64", "-cpu", cpu, program)
        assert (name, arm_blocks) == (instruction_set, blocks)
        assert torch.equal(arm_logits[:, 0], arm_logits[:, 1])
        for found, expected in zip(arm_logits, logits, strict=True):
            assert_same_logits(found, expected)


def test_the_package_builds_without_a_compiler(tmp_path):
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CC": "no-such-compiler"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "no-such-compiler" in result.stderr
    assert not list(tmp_path.rglob("*.so"))


def test_without_the_kernels_the_results_are_the_same_and_first_use_warns(tmp_path, monkeypatch, caplog, request):
    source, ids = write_llama(tmp_path / "float", tie_word_embeddings=True), random_ids(2, 9)
    model = AutoModelForCausalLM.from_pretrained(source, load_in_low_bit="asym_int5")
    model.save_low_bit(tmp_path / "native")
    expected = model(ids).logits

    monkeypatch.setattr(native, "kernels", None)
    native.instruction_sets.cache_clear()
    request.addfinalizer(native.instruction_sets.cache_clear)
    slow = AutoModelForCausalLM.from_pretrained(source, load_in_low_bit="asym_int5")
    slow.save_low_bit(tmp_path / "torch")
    with torch.no_grad():
        assert_same_logits(slow(ids).logits, expected)
    assert caplog.text.count("will be slow") == 1
    assert (runtime_info(slow).instruction_set, runtime_info(slow).path) == ("reference", "ordinary")
    assert len({Path(tmp_path, name, "model.safetensors").read_bytes() for name in ("native", "torch")}) == 1
