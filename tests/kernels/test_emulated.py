"""The tiles of processors that this machine may lack, under emulators, against numpy's products."""

import os
import platform
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from support.environments import need

pytestmark = pytest.mark.emulated
HERE = Path(__file__).parent
ARM_START = """
.text
.globl _start
_start: bl main; mov x0, 0; mov x8, 93; svc 0
write: mov x2, x1; mov x1, x0; mov x0, 1; mov x8, 64; svc 0; ret
"""
BOCHS = """
cpu: model=sapphire_rapids, reset_on_triple_fault=0
floppya: 1_44=boot, status=inserted
boot: floppy
port_e9_hack: enabled=1
display_library: nogui
romimage: file=/usr/share/bochs/BIOS-bochs-latest
vgaromimage: file=/usr/share/vgabios/vgabios.bin
log: log
panic: action=fatal
"""
PIECE = 1 << 17  # Bochs loads no more from one file, and four files


@pytest.fixture
def run(tmp_path):
    return partial(subprocess.check_output, cwd=tmp_path)


def assembly_for(triple, features, folder):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, HERE / "cross.py", triple, folder], env=environment, check=True)
    return (folder / "tiles.s").read_text()


def check(output, folder):
    expected = np.load(folder / "expected.npy")
    errors = np.frombuffer(output[: expected.nbytes], np.float32).reshape(expected.shape) - expected
    assert (abs(errors).max(1) < 1e-4 * abs(expected).max(1)).all()


def test_graviton(run, tmp_path):
    need("qemu-aarch64", "aarch64-linux-gnu-as")
    assembly = assembly_for("aarch64-linux-gnu", "+neon,+dotprod", tmp_path)
    assert "sdot" in assembly and "tbl" in assembly
    run(["aarch64-linux-gnu-as", "-march=armv8.2-a+dotprod"], input=(assembly + ARM_START).encode())
    run(["aarch64-linux-gnu-ld", "-o", "tiles", "a.out"])
    check(run(["qemu-aarch64", "-cpu", "neoverse-n1", "tiles"]), tmp_path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs x86's assembler")
@pytest.mark.parametrize(
    ("more", "instructions"),
    [
        ("", "vpmaddubsw vpmaddwd"),
        (",+avx512vnni", "vpdpbusd vpdpwssd"),
        (",+avx512vnni,+amx-tile,+amx-int8,+amx-bf16", "tdpbsud tdpbf16ps tilerelease"),
    ],
)
def test_avx512(more, instructions, run, tmp_path):
    need("bochs-amx", "as")
    features = "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl" + more
    assembly = assembly_for("x86_64-linux-gnu", features, tmp_path)
    assert all(word in assembly for word in ["zmm", *instructions.split()])
    assert ("vpmaddwd" in assembly) != bool(more)  # LLVM has not split VNNI's products in two
    run(["as"], input=(assembly + (HERE / "boot.s").read_text()).encode())
    run(["ld", "-o", "all", "-e", "main", "--section-start=.boot=0x7c00", "-Ttext=0x100000", "a.out"])
    for flag, name in (("-j", "boot"), ("-R", "tiles")):
        run(["objcopy", "-O", "binary", flag, ".boot", "all", name])
    run(["split", "-d", "-a1", f"-b{PIECE}", "tiles", "piece"])
    pieces = range(len(list(tmp_path.glob("piece*"))))
    loads = (f"optramimage{n + 1}: file=piece{n}, address={0x100000 + n * PIECE:#x}\n" for n in pieces)
    (tmp_path / "bochsrc").write_text(BOCHS + "".join(loads))
    done = subprocess.run(["bochs-amx", "-q"], capture_output=True, cwd=tmp_path, timeout=600)
    check(done.stdout.split(b"=" * 72 + b"\n", 2)[2], tmp_path)  # after the banner


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for x86")
def test_on_intel_a_kernel_s_loops_fill_the_registers():
    script = """import numba
from sagegen.kernels.cpu import intrinsics, rowwise
caller = numba.njit("(int64,)")(lambda x: (intrinsics.fill_registers(), rowwise.log_softmax(x, x, x))[1])
print(caller.inspect_asm(caller.signatures[0]))"""
    environment = os.environ | {"NUMBA_CPU_NAME": "icelake-server", "NUMBA_CPU_FEATURES": "+avx512bw"}
    assembly = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert re.search(r"vfmadd.*zmm", assembly)
