"""Writes golden/vllm-recipes.txt: a `vllm serve` line from each of some recipes, after a tiny model's name.

    python tests/reference/make_vllm_recipes.py CLONE

CLONE is a clone of github.com/vllm-project/recipes (Apache 2.0), whose HEAD is read. Needs PyYAML.
"""

import re
import subprocess
import sys
from pathlib import Path

import yaml

GOLDEN = Path(__file__).parent / "golden/vllm-recipes.txt"

# The recipe, which of its guide's lines, and the tiny model of its family.
CHOSEN = [
    ("meta-llama/Llama-3.3-70B-Instruct", 0, "biased-llama"),
    ("meta-llama/Llama-4-Scout-17B-16E-Instruct", 0, "llama4"),
    ("microsoft/Phi-4-mini-instruct", 1, "phi4-mini"),
    ("Google/gemma-4-31B-it", 5, "gemma4"),
    ("Qwen/Qwen2.5-32B", 1, "qwen2"),
    ("Qwen/Qwen3-32B", 1, "qwen3"),
    ("Qwen/Qwen3-235B-A22B-Instruct-2507", 0, "qwen3-moe"),
    ("Qwen/Qwen3-Coder-480B-A35B-Instruct", 0, "qwen3-moe"),
    ("Qwen/Qwen3-Next-80B-A3B-Instruct", 0, "qwen3-next"),
    ("Qwen/Qwen3-VL-235B-A22B-Instruct", 0, "qwen3-vl-moe"),
    ("Qwen/Qwen3.5-397B-A17B", 4, "qwen3.5-moe"),
    ("Qwen/Qwen3.6-27B", 0, "qwen3.5"),
    ("openai/gpt-oss-120b", 4, "gpt-oss"),
    ("MiniMaxAI/MiniMax-M2.5", 0, "minimax-m2"),
    ("XiaomiMiMo/MiMo-V2-Flash", 1, "mimo-v2-flash"),
    ("nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16", 0, "nemotron-h"),
    ("zai-org/GLM-4.6", 0, "glm4-moe"),
    ("zai-org/GLM-5.2", 5, "glm-5"),
    ("moonshotai/Kimi-K2.5", 0, "kimi-k2.5"),
    ("deepseek-ai/DeepSeek-R1", 0, "deepseek-v3"),
    ("deepseek-ai/DeepSeek-V3.2", 0, "deepseek-v3.2"),
    ("deepseek-ai/DeepSeek-V4-Flash", 0, "deepseek-v4"),
]


def main(clone):
    def git(*arguments):
        return subprocess.check_output(["git", "-C", clone, *arguments], text=True)

    lines = [f"# vllm-project/recipes at {git('rev-parse', '--short', 'HEAD')}"]
    for recipe, place, model in CHOSEN:
        guide = yaml.safe_load(git("show", f"HEAD:models/{recipe}.yaml"))["guide"]
        command = re.findall(r"vllm serve [^\n`]*", re.sub(r"\\\s*\n", " ", guide))[place]
        lines.append(f"{model}: {' '.join(command.split())}\n")
    GOLDEN.write_text("".join(lines))


if __name__ == "__main__":
    main(sys.argv[1])
