#!/usr/bin/env python3
"""Builds plans with the real NVRTC, reads their machine code, and exits with 1 if it is slow.

It needs no GPU. NVIDIA's disassembler is installed into --tools, unless it is there already.
"""

import argparse
import ctypes
import ctypes.util
import math
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

NVDISASM = "nvidia-cuda-nvdisasm==13.2.86"
LLAMA_8B_LAYER = (
    "--layers 1 --hidden 4096 --ffn 14336 --heads 32 --kv-heads 8 --vocab 128256 --seq 4096"
    " --batch 2"
)
LLAMA_FLAGS = "--amp bf16 --optimizer adamw --clip-norm 1 --micro-batches 2"

# BERT's and GPT-2's attention, a deep one of an odd length, one of packed documents in a window,
# and the sine for its reduction.
DROPOUT = """
!q = tensor<8x12x512x64xbf16>
!padding = tensor<8x1x1x512xbf16>
!deep = tensor<2x4x1000x128xbf16>
!ids = tensor<2x1000xi64>
func.func @main(%q: !q {ap.name = "q", ap.param}, %padding: !padding {ap.name = "padding"},
                %deep: !deep {ap.name = "deep", ap.param}, %ids: !ids {ap.name = "ids"})
    -> tensor<f32> {
  %bert = ap.attention %q, %q, %q, %padding {p = 0.1} : (!q, !q, !q, !padding) -> !q
  %gpt = ap.attention %bert, %q, %q {causal, p = 0.1} : (!q, !q, !q) -> !q
  %sine = ap.sin %deep : (!deep) -> !deep
  %packed = ap.attention %sine, %deep, %deep, %ids, %ids {causal, window = 512, documents}
      : (!deep, !deep, !deep, !ids, !ids) -> !deep
  %last = ap.attention %packed, %deep, %deep {causal, p = 0.1} : (!deep, !deep, !deep) -> !deep
  %a = ap.reduce %gpt {kind = "sum", dims = [0, 1, 2, 3]} : (!q) -> tensor<f32>
  %b = ap.reduce %last {kind = "sum", dims = [0, 1, 2, 3]} : (!deep) -> tensor<f32>
  %loss = ap.add %a, %b : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %loss : tensor<f32>
}
"""

# What some kernel of each plan must say.
EXPECTED = {
    "Llama": ["ap_exp", "ap_sum_linked", "ap_power", "ap_add", r"(?s)ap_fma\(.*ap_sqrt"],
    "dropout": ["ap_sin", "ap_flash_forward", "ap_flash_dq", "ap_flash_dkv", "has_mask = 1"],
}

# Each has the fault that is its key. A comment stands for what a generated kernel would say.
PLANTED = {
    "local memory": "float a[99]; for (int i = 0; i < 99; i++) a[i] = b1[i]; b1[0] = a[b0[0]];",
    "double arithmetic": "double s = 0; for (int i = 0; i < b0[0]; i++) s += b1[i]; b1[0] = s;",
    "2-byte accesses": "b2[threadIdx.x] = b0[threadIdx.x];",
    "a wide access in pieces": "for (int i = 0; i < 4; i++) b1[4 * threadIdx.x + i] = i;",
    "no 16-byte load": "b1[threadIdx.x] = ((const float *)b0)[threadIdx.x];",
    "no 16-byte store": "((float *)b2)[threadIdx.x] = 1;",
    "no hardware rounding": "((uint4 *)b2)[threadIdx.x] = ((const uint4 *)b0)[threadIdx.x];",
    "no fused multiply-add": "b1[0] = b1[1] * b1[2] + b1[3]; /* ap_fma() */",
    "no tensor cores": "b1[0] = 0; /* ap_attention a */",
}
PLANTED_KERNEL = """extern "C" __global__ void ap_kernel_{number}(
    const ap_bf16 *b0, float *b1, ap_bf16 *b2) {{
  {body}
}}
"""


@dataclass
class Kernel:
    name: str
    source: str
    code: str

    def has(self, opcode: str) -> bool:
        return re.search(rf"\*/\s+(@!?U?P\w+ )?({opcode})[. ]", self.code) is not None

    def says(self, pattern: str) -> bool:
        return re.search(pattern, self.source) is not None

    def uses_bf16(self, qualifier: str) -> bool:
        """More of a buffer than its first element, which is how a scalar is used."""
        head, body = self.source.split("{", 1)
        names = re.findall(rf"[(,]\s*{qualifier}ap_bf16 \*(b\d+)", head)
        return not re.search("ap_link_ids|ap_find_tile_documents", body) and any(
            re.search(rf"\b{n}\b(?!\[v0])", body) for n in names
        )

    def splits_an_access(self) -> bool:
        """Whether two 4-byte accesses that are near in the code are adjacent in memory."""
        found = re.findall(r"/\*(\w+)\*/.* (LDG|STG)\.E .*\[(R\d+)\.64(?:\+0x(\w+))?\]", self.code)
        places = [(int(at, 16), op, base, int(to or "0", 16)) for at, op, base, to in found]
        return any(
            a[1:3] == b[1:3] and a[3] % 8 == 0 and b[3] == a[3] + 4 and abs(a[0] - b[0]) < 0x200
            for a in places
            for b in places
        )

    def faults(self) -> Iterator[str]:
        loop = re.search(r"AP_FOR_ITEMS\(\w+, item, ([\d *]+),", self.source)
        items = math.prod(map(int, loop[1].split("*"))) if loop else 0
        is_large_map = items >= 1 << 16 and self.says(r"AP_FOR_ITEMS\(.*, 1\)")
        finds_step_scalars = items == 1 and self.says("ap_power|learning_rate")
        is_attention = self.says(r"ap_attention a\b") and not self.says("ap_find_tile_documents")
        writes_bf16 = self.uses_bf16("")
        if self.has("LDL|STL"):
            yield "local memory"
        if self.has(r"DADD|DMUL|DFMA|DSETP|\w+(\.\w+)*\.F64") and not finds_step_scalars:
            yield "double arithmetic"
        if (self.has(r"STG\.E\.[US]16") and items != 1) or (
            self.has(r"LDG\.E\.[US]16") and not self.says(r"has_mask = 1|ap_widen\(b\d+\[v0]")
        ):
            yield "2-byte accesses"
        if self.splits_an_access() and not is_attention and items != 1 and not self.says("scratch"):
            yield "a wide access in pieces"
        if self.uses_bf16("const ") and not self.has(r"LDG(STS)?\.E(\.\w+)*\.128"):
            yield "no 16-byte load"
        if (writes_bf16 or is_large_map) and not self.has(r"STG\.E\.128"):
            yield "no 16-byte store"
        if writes_bf16 and not self.has(r"F2FP\.BF16"):
            yield "no hardware rounding"
        if self.says(r"ap_(fma|exp|sin|cos)\(") and not self.has("FFMA"):
            yield "no fused multiply-add"
        if is_attention and not (self.has(r"HMMA\.16816\.F32\.BF16") and self.has("LDSM")):
            yield "no tensor cores"


def run(*words: object) -> str:
    """Never on the stand-ins, whose cubins are no machine code of a GPU."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    real = ":".join(folder for folder in folders if not folder.endswith("stand_ins"))
    command = [str(word) for word in words]
    done = subprocess.run(
        command,
        env=os.environ | {"LD_LIBRARY_PATH": real},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def install_nvdisasm(tools: Path) -> Path:
    program = tools / NVDISASM.replace("==", "-")
    if not program.exists():
        print(f"Installing {NVDISASM} from PyPI into {tools}", flush=True)
        tools.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=tools) as folder:
            run(sys.executable, "-m", "venv", folder)
            run(f"{folder}/bin/pip", "install", "--quiet", "--no-deps", NVDISASM)
            shutil.move(next(Path(folder).glob("lib/**/bin/nvdisasm")), program)
    return program


def disassemble(nvdisasm: Path, cubin: bytes, sources: list[str]) -> list[Kernel]:
    """The copy kernel has no source in a plan, and comes last."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        parts = re.split(r"\n\.text\.(\w+):", run(nvdisasm, "--print-code", file.name))
    codes = dict(zip(parts[1::2], parts[2::2], strict=True))
    names = [f"ap_kernel_{number}" for number in range(len(sources))]
    kernels = [Kernel(n, source, codes.pop(n)) for n, source in zip(names, sources, strict=True)]
    return kernels + [Kernel(name, "", code) for name, code in codes.items()]


def cubins_in(plan: bytes) -> Iterator[bytes]:
    for start in (found.start() for found in re.finditer(rb"\x7fELF", plan)):
        segments, sections = struct.unpack_from("<QQ", plan, start + 32)
        sizes = struct.unpack_from("<4H", plan, start + 54)
        size = max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
        yield plan[start : start + size]


def faults_of_copy(kernel: Kernel) -> Iterator[str]:
    """It chooses its width at run time, so it has narrow accesses too."""
    if kernel.has("LDL|STL"):
        yield "local memory"
    for opcode in (r"LDG\.E\.128", r"STG\.E\.128", r"F2FP\.BF16"):
        if not kernel.has(opcode):
            yield f"no {opcode}"


def check_plan(
    nvdisasm: Path, autopar: Path, name: str, program: str, flags: str, archs: list[str]
) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "program.mlir"), Path(folder, "plan")
        source.write_text(program)
        target = ["--target", "cuda", "--arch", ",".join(archs)]
        run(autopar, "compile", source, *flags.split(), *target, "-o", output)
        plan = output.read_bytes()
    texts = re.findall(rb'extern "C" __global__ .*?\n}\n', plan, re.DOTALL)
    for arch, cubin in zip(archs, cubins_in(plan), strict=True):
        *kernels, copy = disassemble(nvdisasm, cubin, [text.decode() for text in texts])
        print(f"{name}, {arch}: {len(kernels)} kernels", flush=True)
        for kernel in kernels:
            for fault in kernel.faults():
                yield f"{name}, {arch}, {kernel.name}: {fault}\n{kernel.source}"
        yield from (f"{name}, {arch}, {copy.name}: {fault}" for fault in faults_of_copy(copy))
        for wanted in EXPECTED[name]:
            if not any(kernel.says(wanted) for kernel in kernels):
                yield f"{name}: no kernel has {wanted}, so that went unchecked"


def load_nvrtc() -> ctypes.CDLL:
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    for root in filter(None, roots):
        for path in sorted(Path(root).glob("lib*/libnvrtc.so.*")):
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    return ctypes.CDLL(ctypes.util.find_library("nvrtc") or "libnvrtc.so")


def build(source: str, arch: str) -> bytes:
    nvrtc, program, size = load_nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    options = (ctypes.c_char_p * 2)(f"--gpu-architecture={arch}".encode(), b"--fmad=false")
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"planted.cu", 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(f"NVRTC could not build the planted kernels for {arch}")
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    cubin = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return cubin.raw


def check_planted(nvdisasm: Path, arch: str) -> Iterator[str]:
    sources = [PLANTED_KERNEL.format(number=i, body=b) for i, b in enumerate(PLANTED.values())]
    cubin = build("typedef unsigned short ap_bf16;\n" + "".join(sources), arch)
    print(f"planted faults, {arch}: {len(sources)} kernels", flush=True)
    for fault, kernel in zip(PLANTED, disassemble(nvdisasm, cubin, sources), strict=True):
        if fault not in kernel.faults():
            yield f"{arch}: the planted fault '{fault}' was not found"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--autopar", type=Path, required=True)
    parser.add_argument("--write-llama", type=Path, required=True)
    parser.add_argument("--tools", type=Path, required=True, help="the disassembler's folder")
    parser.add_argument("--arch", default="sm_80,sm_90a", help="from sm_80 on")
    arguments = parser.parse_args()
    archs = arguments.arch.split(",")
    nvdisasm = install_nvdisasm(arguments.tools.resolve())
    autopar = arguments.autopar.resolve()
    llama = run(arguments.write_llama.resolve(), *LLAMA_8B_LAYER.split())
    faults = [fault for arch in archs for fault in check_planted(nvdisasm, arch)]
    faults += check_plan(nvdisasm, autopar, "Llama", llama, LLAMA_FLAGS, archs)
    faults += check_plan(nvdisasm, autopar, "dropout", DROPOUT, "--optimizer sgd", archs)
    print("\n".join(faults) or "no faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
