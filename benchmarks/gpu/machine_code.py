"""Reads the CUDA kernels' machine code, which is how they are judged without a GPU.

machine_code.py FILE [PATTERN]      prints a table of the kernels in FILE whose names start like PATTERN
"""

import importlib.metadata
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ARCHITECTURES = ("sm_80", "sm_90")
MULTIPROCESSOR_REGISTERS = 65536

_FUNCTION = re.compile(r"^\.text\.(\S+):$", re.M)
_LINE = re.compile(r"^(?:(\.L\w+):|\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+ )?([\w.]+) ?(.*?) ?;)", re.M)
_RESOURCES = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)")


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    local_bytes: int  # spills, and arrays that found no registers
    opcodes: list[str]  # with their modifiers, such as LDGSTS.E.BYPASS.128
    main_loop: list[str]  # the shortest of the loops with the most tensor-core products; empty without any
    loading_loop: list[str]  # the shortest around it that loads from device memory, which may be itself

    def resident_warps(self) -> int:
        """As registers allow. Each of four schedulers has a quarter, and gives a thread 8 at a time."""
        return min(MULTIPROCESSOR_REGISTERS // 4 // (32 * -(-self.registers // 8) * 8) * 4, 64)

    def tensor_share(self) -> float:
        """Of the main loop's instructions, counting those of every branch."""
        return count(self.main_loop, "HMMA") / max(len(self.main_loop), 1)


def instruction_name(opcode: str) -> str:
    return opcode.partition(".")[0]


def count(opcodes: list[str], name: str) -> int:
    return sum(instruction_name(opcode) == name for opcode in opcodes)


def _read_code(code: str) -> tuple[list[str], list[str], list[str]]:
    """All opcodes, and those of the two loops. A loop ends in a branch to an earlier label."""
    opcodes: list[str] = []
    labels = {}
    spans = []
    for label, opcode, operands in _LINE.findall(code):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        if (
            instruction_name(opcode) == "BRA"
            and (target := operands.rstrip(")").rpartition("(")[2]) in labels
        ):
            spans.append((labels[target], len(opcodes)))
    spans.sort(key=lambda span: span[1] - span[0])
    start, end = max(spans, key=lambda span: count(opcodes[span[0] : span[1]], "HMMA"), default=(0, 0))
    if not count(opcodes[start:end], "HMMA"):
        return opcodes, [], []
    around = (opcodes[first:last] for first, last in spans if first <= start and end <= last)
    loading: list[str] = next((loop for loop in around if count(loop, "LDG") + count(loop, "LDGSTS")), [])
    return opcodes, opcodes[start:end], loading


def _tool(name: str) -> Path:
    files = importlib.metadata.files(f"nvidia-cuda-{name}") or []
    return next(Path(file.locate()) for file in files if file.name == name)


def _output(*command: object, folder: str | None = None) -> str:
    arguments = [str(word) for word in command]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=True).stdout


def _read_cubin(cubin: Path, pattern: str) -> list[Kernel]:
    usage = _RESOURCES.findall(_output(_tool("cuobjdump"), "--dump-resource-usage", cubin))
    names = _output("c++filt", "--no-params", *(each[0] for each in usage)).splitlines() if usage else []
    names = [re.sub(r"__nv_|__| (?=>)|\(weight_format\)", "", name) for name in names]
    wanted = [(name, *each) for name, each in zip(names, usage, strict=True) if re.match(pattern, name)]
    if not wanted:
        return []
    pieces = _FUNCTION.split(_output(_tool("nvdisasm"), "--print-code", "--no-dataflow", cubin))
    codes = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    return [
        Kernel(name, int(registers), int(stack) + int(local), *_read_code(codes[symbol]))
        for name, symbol, registers, stack, local in wanted
    ]


def read_kernels(path: Path, architecture: str, pattern: str = "") -> list[Kernel]:
    """Of a library or an object. Empty if it has no code for that architecture."""
    if f".{architecture}." not in _output(_tool("cuobjdump"), "--list-elf", path):
        return []
    with tempfile.TemporaryDirectory() as folder:
        _output(_tool("cuobjdump"), "--extract-elf", f".{architecture}.", path.resolve(), folder=folder)
        kernels = [kernel for cubin in Path(folder).iterdir() for kernel in _read_cubin(cubin, pattern)]
    return sorted(kernels, key=lambda kernel: kernel.name)


def main() -> None:
    print("| Kernel | GPU | Registers | Warps | Local bytes | Main loop | Its products | Share |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for architecture in ARCHITECTURES:
        for kernel in read_kernels(Path(sys.argv[1]), architecture, *sys.argv[2:]):
            loop = kernel.main_loop
            print(
                f"| {kernel.name} | {architecture} | {kernel.registers} | {kernel.resident_warps()} | "
                f"{kernel.local_bytes} | {len(loop)} | {count(loop, 'HMMA')} | {kernel.tensor_share():.0%} |"
            )


if __name__ == "__main__":
    main()
