"""OpenVINO GenAI's ContinuousBatchingPipeline, as a peer of benchmarks/compare. It is timed in its own
process, with no HTTP and no tokenizer."""

import importlib
import os
import random
import sys
import time

from peer import answer_as_peer


def be_the_peer(folder: str) -> None:
    genai, openvino, numpy = map(importlib.import_module, ("openvino_genai", "openvino", "numpy"))
    scheduling = genai.SchedulerConfig()
    scheduling.cache_size = 2  # GB
    scheduling.max_num_batched_tokens = 512
    scheduling.enable_prefix_caching = False
    threads = {"INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0))}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", threads)

    def answer(streams: int, inputs: int, outputs: int, seed: int) -> dict[str, float]:
        """The figures of `trireme bench` that `Workload.speed` reads. Times are of the first stream."""
        sampling = genai.GenerationConfig(max_new_tokens=outputs, ignore_eos=True, do_sample=False)
        generator = random.Random(seed)
        prompts = [generator.choices(range(100, 30000), k=inputs) for _ in range(streams)]
        start = time.perf_counter()
        handles = [
            pipeline.add_request(number, openvino.Tensor(numpy.array([prompt], numpy.int64)), sampling)
            for number, prompt in enumerate(prompts)
        ]
        first_token = None
        while pipeline.has_non_finished_requests():
            pipeline.step()
            if first_token is None and handles[0].can_read():
                first_token = time.perf_counter()
        end = time.perf_counter()
        written = sum(len(output.generated_ids) for handle in handles for output in handle.read_all())
        if first_token is None or written != streams * outputs:
            raise SystemExit(f"OpenVINO wrote {written} tokens, not {streams * outputs}")
        return {
            "median_ttft_ms": (first_token - start) * 1000,
            "median_tpot_ms": (end - first_token) * 1000 / max(outputs - 1, 1),
            "output_throughput": written / (end - start),
        }

    answer_as_peer(answer)


if __name__ == "__main__":
    be_the_peer(sys.argv[1])
