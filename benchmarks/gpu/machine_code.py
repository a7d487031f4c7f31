"""Reads the CUDA kernels' machine code, which is how they are judged without a GPU.

machine_code.py FILE [TEXT]      prints a table of the kernels in FILE whose names contain TEXT
"""

import importlib.metadata
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ARCHITECTURES = ("sm_80", "sm_90")
MULTIPROCESSOR_REGISTERS = 65536

_FUNCTION = re.compile(r"^\s*Function : (\S+)$", re.M)
_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([\w.]+) ?(.*?) ?;", re.M)
_RESOURCES = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)")


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str  # with its modifiers, such as LDGSTS.E.BYPASS.128
    operands: str

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


@dataclass(frozen=True)
class Kernel:
    name: str
    architecture: str
    registers: int
    local_bytes: int  # spills, and arrays that found no registers
    instructions: tuple[Instruction, ...]

    def resident_warps(self) -> int:
        """As registers allow. Each of four schedulers has a quarter, and gives a thread 8 at a time."""
        return min(MULTIPROCESSOR_REGISTERS // 4 // (32 * -(-self.registers // 8) * 8) * 4, 64)

    def main_loop(self) -> list[Instruction]:
        """The shortest of the loops with the most tensor-core products; empty if no loop has any."""
        loops = [
            [each for each in self.instructions if start <= each.address <= branch.address]
            for branch in self.instructions
            if branch.name == "BRA"
            and (start := int(branch.operands.rpartition("0x")[2], 16)) < branch.address
        ]
        loops = [loop for loop in loops if count(loop, "HMMA")]
        return max(loops, key=lambda loop: (count(loop, "HMMA"), -len(loop)), default=[])

    def tensor_share(self) -> float:
        """Of the main loop's instructions, counting those of every branch."""
        loop = self.main_loop()
        return count(loop, "HMMA") / max(len(loop), 1)


def count(instructions: list[Instruction], name: str) -> int:
    return sum(each.name == name for each in instructions)


def _tool(name: str) -> Path:
    files = importlib.metadata.files(f"nvidia-cuda-{name}") or []
    return next(Path(file.locate()) for file in files if file.name == name)


def _output(*command: object, text: str = "") -> str:
    variables = os.environ | {"NVDISASM_PATH": str(_tool("nvdisasm").parent)}
    arguments = [str(word) for word in command]
    return subprocess.run(
        arguments, input=text, env=variables, capture_output=True, text=True, check=True
    ).stdout


def _plain_names(symbols: list[str]) -> list[str]:
    names = _output("c++filt", "--no-params", text="\n".join(symbols)).splitlines()
    return [re.sub(r"__nv_|__| (?=>)", "", name) for name in names]


def read_kernels(path: Path, architecture: str, text: str = "") -> list[Kernel]:
    """Of a library, an object or a cubin. Empty if it has no code for that architecture."""
    dump = (_tool("cuobjdump"), "--gpu-architecture", architecture, path)
    usage = _RESOURCES.findall(_output(*dump, "--dump-resource-usage"))
    resources = {symbol: [int(number) for number in numbers] for symbol, *numbers in usage if text in symbol}
    if not resources:
        return []
    pieces = _FUNCTION.split(_output(*dump, "--dump-sass", "--function", ",".join(resources)))
    kernels = []
    for symbol, name, code in zip(pieces[1::2], _plain_names(pieces[1::2]), pieces[2::2], strict=True):
        registers, stack, local = resources[symbol]
        instructions = tuple(Instruction(int(at, 16), *rest) for at, *rest in _INSTRUCTION.findall(code))
        kernels.append(Kernel(name, architecture, registers, stack + local, instructions))
    return sorted(kernels, key=lambda kernel: kernel.name)


def main() -> None:
    print("| Kernel | GPU | Registers | Warps | Local bytes | Main loop | Its products | Share |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for architecture in ARCHITECTURES:
        for kernel in read_kernels(Path(sys.argv[1]), architecture, *sys.argv[2:]):
            loop = kernel.main_loop()
            print(
                f"| {kernel.name} | {architecture} | {kernel.registers} | {kernel.resident_warps()} | "
                f"{kernel.local_bytes} | {len(loop)} | {count(loop, 'HMMA')} | {kernel.tensor_share():.0%} |"
            )


if __name__ == "__main__":
    main()
