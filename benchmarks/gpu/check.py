"""Checks and times Trireme on this machine's GPUs, from the bundle that scripts/gpu-check makes."""

import argparse
import functools
import importlib.util
import itertools
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_runner import BIN, Failure, Skip, environment, run, run_python
from figures import Result, markdown
from server_checks import against_cpu, embeddings, engine, images, many_adapters, same_bits, verification
from workloads import (
    BERT_BASE,
    LLAMA_8B,
    LLAMA_70B,
    QWEN3_MOE,
    SMOLVLM,
    TINY,
    TINY_BERT,
    TINY_MOE,
    TINY_VISION,
    in_fp8,
    in_int4,
)

# Ending the two servers of a stage that is cut short may take 20 more, and the promise is eight minutes.
TOTAL_SECONDS = 450
PLUGIN = os.environ.get("TRIREME_CUDA_PLUGIN", BIN / "libtrireme_cuda.so")
MPIRUN = [BIN / "mpirun", "--oversubscribe", "--bind-to", "none"]
SUMS = 3000  # eagerly, and as many in graphs


@dataclass
class Stage:
    name: str
    seconds: float  # after which it has failed
    check: Callable[[float], Result]  # takes its deadline


def program(command: list[object], deadline: float) -> Result:
    return Result(run(command, deadline))


def conformance(command: list[object], deadline: float) -> Result:
    return Result(f"{run(command, deadline).count('[       OK ]')} tests passed")


def sanitized_conformance(tool: str, deadline: float) -> Result:
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin")
    if not sanitizer:
        raise Skip("compute-sanitizer is not installed")
    options = ["--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no"]
    try:
        return conformance([sanitizer, *options, BIN / "conformance", PLUGIN], deadline)
    except Failure as failure:
        if "Device not supported" in str(failure):
            raise Skip("compute-sanitizer does not support this device or sandbox") from None
        raise


def nccl(gpus: int, sums: int, deadline: float) -> Result:
    command = [BIN / "check_exchange", sums]
    if gpus > 1:
        return program([*MPIRUN, "-np", gpus, *command], deadline)
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    ranks = [["-np", 1, "env", f"NCCL_HOSTID=trireme-{rank}", *command] for rank in range(2)]
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    try:
        return Result(run([*MPIRUN, *ranks[0], ":", *ranks[1]], deadline, environment() | loopback))
    except Failure as failure:
        # A crash, a hang and any error after the communicator is made are faults.
        refusal = re.search(r"^check_exchange: .*(NCCL failed in start-up: .*)", str(failure), re.M)
        if not refusal or not str(failure).endswith("exit status 1"):
            raise
        raise Skip(f"NCCL refused two ranks on one GPU, as it may: {refusal[1]}") from None


def kernels(arguments: list[str], deadline: float) -> Result:
    return Result(table=run([BIN / "gpu_kernels", *arguments], deadline))


def fast_paths(arguments: list[str], deadline: float) -> Result:
    return Result(table=run([BIN / "gpu_paths", *arguments], deadline))


def large_sums(gpus: int, arguments: list[str], deadline: float) -> Result:
    if gpus == 1:
        raise Skip("there is only one GPU")
    return Result(table=run([*MPIRUN, "-np", gpus, BIN / "gpu_paths", "--sums", *arguments], deadline))


def baseline(arguments: list[str], deadline: float) -> Result:
    if not importlib.util.find_spec("torch"):
        raise Skip("PyTorch is not installed")
    return Result(run_python(Path(__file__).with_name("baseline.py"), *arguments, deadline=deadline))


def stage(name: str, seconds: float, check: Callable[..., Result], *arguments: Any) -> Stage:
    return Stage(name, seconds, functools.partial(check, *arguments))


CPU_STAGES = [
    stage("conformance on the CPU", 120, conformance, [BIN / "conformance"]),
    stage("tiny model on the CPU, 2 shards", 30, against_cpu, "grouped", "cpu", "float32", "-tp 2"),
]


def all_stages(gpus: int, tiny: bool) -> list[Stage]:
    """The most telling first, in case the time runs out. The first three should take three minutes."""
    small = ["--tiny"] if tiny else []
    workload = TINY if tiny else LLAMA_8B
    layouts = [(workload, shards) for shards in (1, 2, 4, 8) if shards <= min(gpus, 2 if tiny else 8)]
    if gpus >= 8 and not tiny:
        layouts.insert(1, (LLAMA_70B, 8))
    layouts.insert(1, (TINY_MOE if tiny else QWEN3_MOE, min(gpus, 2)))
    layouts[1:1] = [(each, 1) for each in (*in_fp8(workload), in_int4(workload))]
    headline, *engines = (
        stage(f"{each.name}, -tp {shards}", 120, engine, each, shards) for each, shards in layouts
    )
    stages = f"-tp {2 if gpus >= 4 else 1} -pp 2"
    ordered = "-tp 3 --deterministic"
    doctor = [*MPIRUN, "-np", gpus, BIN / "trireme", "doctor", "--device", "cuda"]
    return [
        stage("conformance on the GPU", 120, conformance, [BIN / "conformance", PLUGIN]),
        stage("the start-up check, by doctor", 120, program, doctor),
        headline,
        stage("NCCL", 90, nccl, gpus, 6 if tiny else SUMS),
        stage("tiny model in bfloat16, 1 shard", 30, against_cpu, "wide-heads", "cuda", "bfloat16", "-tp 1"),
        stage("tiny model in float16, 2 shards", 45, against_cpu, "grouped", "cuda", "float16", "-tp 2"),
        stage("tiny model in float16, 2 stages", 45, against_cpu, "grouped", "cuda", "float16", stages),
        stage("tiny model, --deterministic", 45, against_cpu, "grouped", "cuda", "float16", ordered),
        stage("kernels", 60, kernels, small),
        stage("fast paths", 180, fast_paths, small),
        stage("hybrid and sparse layers", 240, kernels, ["--layers", *small]),
        stage("PyTorch's attention", 30, baseline, ["attention", *small]),
        stage("large sums", 60, large_sums, gpus, small),
        *engines,
        stage("adapters", 90, many_adapters, workload),
        stage("verifying drafts", 300, verification, workload, [4] if tiny else [*range(1, 8)]),
        stage("embeddings", 45, embeddings, TINY_BERT if tiny else BERT_BASE),
        stage("images", 60, images, TINY_VISION if tiny else SMOLVLM),
        stage("same bits under load", 120, same_bits, workload, min(gpus, 2 if tiny else 4)),
        *CPU_STAGES,
        stage("conformance under memcheck", 300, sanitized_conformance, "memcheck"),
        stage("transformers' generate", 90, baseline, ["generate", *small]),
        stage("conformance under racecheck", 300, sanitized_conformance, "racecheck"),
    ]


def run_stage(each: Stage, patience: float, deadline: float) -> tuple[str, Result]:
    """A verdict and what was found. Running into `deadline` is no fault of the stage's."""
    own_deadline = time.monotonic() + each.seconds * patience
    try:
        return "passed", each.check(min(own_deadline, deadline))
    except Skip as reason:
        return "SKIPPED", Result(str(reason))
    except Failure as reason:
        if deadline < own_deadline and time.monotonic() >= deadline:
            return "LATER", Result("the run's time is up")
        return "FAILED", Result(str(reason))


def run_stages(stages: list[Stage], patience: float, deadline: float) -> dict[str, tuple[str, Result]]:
    """Once the time is up, the rest are left for a later run."""
    outcomes = {}
    for each in stages:
        verdict, result = "LATER", Result()
        if (started := time.monotonic()) < deadline:
            print(f"== {each.name}", flush=True)
            verdict, result = run_stage(each, patience, deadline)
            print(f"{result.text()}\n{verdict} in {time.monotonic() - started:.0f} s\n", flush=True)
        outcomes[each.name] = verdict, result
    return outcomes


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--cpu-only", action="store_true", help="run only the parts that need no GPU")
    parser.add_argument("--tiny", action="store_true", help="benchmark tiny shapes, to try the scripts")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the stages whose names contain TEXT")
    parser.add_argument("--start", default="", metavar="TEXT", help="begin at the first such stage")
    parser.add_argument(
        "--seconds", type=float, default=TOTAL_SECONDS, help="for the whole run (%(default)s)"
    )
    parser.add_argument(
        "--patience", type=float, default=1, metavar="FACTOR", help="scale each stage's own deadline"
    )
    parser.add_argument(
        "--figures",
        type=argparse.FileType("a"),
        default="gpu-check.md",
        metavar="FILE",
        help="append the figures here, as Markdown (%(default)s)",
    )
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    stages, hardware = CPU_STAGES, "the CPU"
    if not options.cpu_only:
        try:
            hardware = run([BIN / "gpu_kernels", "--count"], time.monotonic() + 60).splitlines()[-1]
            stages = all_stages(int(hardware.split()[0]), options.tiny)
        except Failure as failure:
            print(f"There is no usable GPU; --cpu-only runs the rest.\n{failure}")
            return 1
    stages = list(itertools.dropwhile(lambda each: options.start not in each.name, stages))
    outcomes = run_stages([each for each in stages if options.only in each.name], options.patience, deadline)

    results = {name: result for name, (_, result) in outcomes.items()}
    if section := markdown(hardware, shlex.join(["scripts/gpu-check", *sys.argv[1:]]), results):
        options.figures.write(section)
        print(f"The figures are in {options.figures.name}\n")
    for name, (verdict, _) in outcomes.items():
        print(f"{verdict:8}{name}")
    if later := [name for name, (verdict, _) in outcomes.items() if verdict == "LATER"]:
        print(f"To go on, run it again with --start {shlex.quote(later[0])}")
    return int(not outcomes or any(verdict == "FAILED" for verdict, _ in outcomes.values()))


if __name__ == "__main__":
    raise SystemExit(main())
