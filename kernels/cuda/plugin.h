/* What libtrireme_cuda.so exports: one table, found with dlsym. This header needs no CUDA toolkit. */
#pragma once

#include "kernels/ops.h"

#define CUDA_PLUGIN_FILE "libtrireme_cuda.so"
#define CUDA_PLUGIN_SYMBOL "trireme_cuda_plugin"

/* The program and the plug-in share structs, so they must be of one release and agree on their sizes. */
#define CUDA_PLUGIN_LAYOUT                                                                                \
    (sizeof(struct cuda_plugin) << 48 | sizeof(struct ops) << 32 | sizeof(struct backend_options) << 16 | \
     sizeof(struct batch) << 8 | sizeof(struct batch_draw))

enum {
    CUDA_MAX_DEVICES = 64,
    CUDA_MAX_CHECKS = 24,
    CUDA_SLICE_BYTES = 2 << 20, /* of an upload */
    /* From this many values a sum is bound by bandwidth, and a bfloat16 model sends it in bfloat16. */
    CUDA_NARROW_SUM_COUNT = 1 << 18,
};

/* The GPUs that CUDA_VISIBLE_DEVICES leaves visible, in the order in which a host's shards take them. */
struct cuda_devices {
    int32_t count;
    struct cuda_device_memory {
        uint64_t free_bytes; /* with a context already made */
        uint64_t total_bytes;
        uint64_t reserved_bytes; /* about what the back end and its libraries take whatever the model */
        int capability;          /* the major number */
    } memory[CUDA_MAX_DEVICES];
    char names[CUDA_MAX_DEVICES][64];
};

/* The parts of the start-up check that have run. */
struct cuda_checks {
    int32_t count;
    struct {
        const char *name; /* static */
        double seconds;
    } items[CUDA_MAX_CHECKS];
};

/* What cuBLAS's manual recommends for a compute capability. */
static inline size_t cuda_workspace_bytes(int capability)
{
    return capability >= 9 ? 32 * MIB : 4 * MIB;
}

/* Graphs, kernels and NCCL's buffers take about a fiftieth of a GPU. */
static inline uint64_t cuda_reserved_bytes(int capability, uint64_t total_bytes)
{
    return cuda_workspace_bytes(capability) + CUDA_SLICE_BYTES + total_bytes / 50;
}

/* What is left for weights, a step's scratch and the KV cache. */
static inline uint64_t cuda_usable_bytes(struct cuda_device_memory memory, double utilization)
{
    uint64_t usable = MIN((uint64_t)(utilization * (double)memory.total_bytes), memory.free_bytes);
    return usable - MIN(usable, memory.reserved_bytes);
}

struct cuda_plugin {
    /* These two come first in every release. */
    const char *version; /* TRIREME_VERSION */
    uint64_t layout;     /* CUDA_PLUGIN_LAYOUT */

    /* How many GPUs are usable, or 0 with the reason. It makes no context, but it does start the driver,
     * after which the process must not fork. */
    int32_t (*count)(struct error *error);
    /* Whether the driver shows any GPU, usable or not. */
    bool (*sees_any)(void);
    /* As `count`, with their memory, for which it makes a context on each: call it in a process of its own.
     */
    bool (*probe)(struct cuda_devices *devices, struct error *error);
    /* Collective: it fails on every shard or on none. */
    struct backend *(*create)(const struct backend_options *options, struct error *error);
    /* For benchmarks: the same without each variant whose name occurs in `names`. */
    struct backend *(*create_without)(const struct backend_options *options, const char *names,
                                      struct error *error);
    /* For benchmarks: bytes read plus bytes written per second, in a copy between two device buffers. */
    double (*copy_bandwidth)(struct backend *backend, void *target, const void *source, size_t bytes);
    /* One sum of `count` values over the shards; 0 seconds where NCCL is not used. Collective. */
    bool (*time_sum)(struct backend *backend, size_t count, double *seconds, struct error *error);
    /* Makes at least so many sums eagerly and as many in a graph, each after a seeded delay on each shard,
     * with gathers and sends between stages. Fails on a wrong value, and replaces nothing. Collective. */
    bool (*stress_exchange)(struct backend *backend, int32_t sums, uint32_t most_nanoseconds,
                            struct error *error);
    /* These two are for people: the versions of the driver and the libraries, and a shard's GPU among the
     * others. */
    void (*write_versions)(char *text, size_t size);
    void (*write_topology)(struct backend *backend, char *text, size_t size);
    const struct cuda_checks *(*list_checks)(struct backend *backend);
};

extern const struct cuda_plugin trireme_cuda_plugin __attribute__((visibility("default")));
