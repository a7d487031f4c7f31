/* The flags that a back end reads as the user gave them. The struct travels whole: from the option table into
 * `engine_options`, over the link to every shard, and into `backend_options`. So a new setting needs a field
 * here, a row in launcher/options.c and the code that reads it. Fields hold no pointers. */
#pragma once

#include <stdbool.h>

#include "base/types/dtype.h"

/* In the order of --kv-cache-dtype's choices. */
enum kv_cache_dtype {
    KV_CACHE_AUTO,
    KV_CACHE_FP8,
};

struct compute_settings {
    enum dtype dtype;
    enum kv_cache_dtype kv_cache_dtype;
    int32_t max_logprobs; /* up to SAMPLING_MAX_LOGPROBS, once the coordinator has it */
    bool deterministic;
    bool enforce_eager;
    double gpu_memory_utilization;
    double step_timeout; /* seconds; a GPU back end takes 0 to mean its own default */
};

/* The format of KV pages, for a back end whose own choice is `automatic`. */
static inline enum dtype compute_kv_dtype(const struct compute_settings *compute, enum dtype automatic)
{
    return compute->kv_cache_dtype == KV_CACHE_FP8 ? DTYPE_FP8 : automatic;
}
