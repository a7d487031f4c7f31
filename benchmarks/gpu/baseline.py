"""Times PyTorch's attention and transformers' `generate` on the shapes of the other GPU benchmarks.

baseline.py attention|generate [--tiny]

--tiny runs small shapes on the CPU, and only shows that the script works.
"""

import importlib
import importlib.util
import sys
import time
from collections.abc import Callable
from typing import Any

from workloads import LLAMA_8B, TINY, Workload

# Imported by name, because neither is installed where the project is type-checked.
torch: Any = importlib.import_module("torch")

# Runs, rows and context, as in kernel_times.c and path_times.c.
ATTENTION_SHAPES = [(1, 1, 4096), (64, 1, 4096), (256, 1, 256), (1, 4096, 4096), (64, 128, 128)]
ATTENTION_SHAPES += [(1, 1, 32768), (1, 30, 32768), (8, 4, 4096)]
LAYERS = 8


def best_seconds(work: Callable[[], object], device: str, tries: int) -> float:
    """The first run warms up, and does not count."""
    times = []
    for _ in range(tries + 1):
        started = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def time_attention(workload: Workload, device: str, runs: int, rows: int, context: int) -> None:
    heads, kv_heads = workload.config["num_attention_heads"], workload.config["num_key_value_heads"]
    size = workload.config["hidden_size"] // heads
    kind = {"device": device, "dtype": torch.bfloat16}
    queries = torch.randn(runs, heads, rows, size, **kind)
    caches = torch.randn(LAYERS, 2, runs, kv_heads, context, size, **kind)

    # PyTorch aligns its mask with the first key. A few rows at the end of a context see nearly all of it.
    is_causal = rows == context

    def attend() -> None:
        for keys, values in caches:
            torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=is_causal, enable_gqa=True
            )

    seconds = best_seconds(attend, device, 3) / LAYERS
    print(f"PyTorch attention  {runs:5} {rows:5} {context:7} {seconds * 1e6:10.1f} us", flush=True)


def time_generate(workload: Workload, device: str) -> None:
    transformers: Any = importlib.import_module("transformers")
    skipped = ("architectures", "model_type", "torch_dtype")
    config = transformers.LlamaConfig(**{k: v for k, v in workload.config.items() if k not in skipped})
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config).eval()

    def seconds(batch: int, tokens: int) -> float:
        prompts = torch.randint(config.vocab_size, (batch, workload.tokens), device=device)
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
        mask = torch.ones_like(prompts)
        return best_seconds(lambda: model.generate(prompts, attention_mask=mask, **options), device, 1)

    per_token = (seconds(1, workload.tokens) - seconds(1, 1)) / (workload.tokens - 1)
    batch = min(workload.sequences, 256)
    rate = batch * workload.tokens / seconds(batch, workload.tokens)
    print(
        f"transformers, {workload.name}: {per_token * 1e3:.2f} ms per token at batch 1, "
        f"{rate:,.0f} output tokens/s at batch {batch}"
    )


def main() -> None:
    tiny = sys.argv[2:] == ["--tiny"]
    workload, device = (TINY, "cpu") if tiny else (LLAMA_8B, "cuda")
    with torch.inference_mode():
        if sys.argv[1] == "attention":
            for shape in [(2, 1, 32), (1, 32, 32)] if tiny else ATTENTION_SHAPES:
                time_attention(workload, device, *shape)
        elif importlib.util.find_spec("transformers"):
            time_generate(workload, device)
        else:
            print("transformers is not installed")


if __name__ == "__main__":
    main()
