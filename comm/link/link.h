/* The protocol between the coordinator and shard 0: frames of a header and a payload.
 *
 *   shard 0      LINK_HELLO
 *   coordinator  LINK_SETUP
 *   shard 0      LINK_READY, once every shard has loaded its slices
 *   coordinator  LINK_PLAN ...   several may be unanswered
 *   shard 0      LINK_RESULT ... one per plan, in order
 *
 * Shard 0 may send LINK_FAILURE in place of any later frame. Shards exit when the link closes.
 *
 * Payloads are the structs below, little-endian, as they lie in memory. Change LINK_VERSION with any of them.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/buffer.h"
#include "common/error.h"
#include "common/layout.h"
#include "common/sampling.h"

enum {
    LINK_VERSION = 1,
    LINK_MAX_PAYLOAD = 1 << 30,
};

enum link_frame {
    LINK_HELLO = 1, /* struct link_hello */
    LINK_SETUP,     /* struct link_setup */
    LINK_READY,     /* struct link_ready, then a struct link_shard each */
    LINK_FAILURE,   /* a message for the operator */
    LINK_PLAN,      /* see plan.h */
    LINK_RESULT,    /* struct link_result, a struct link_times per shard, then the samples */
};

struct link_header {
    uint32_t length; /* of the payload */
    uint32_t frame;
};

struct link_hello {
    char magic[8];
    uint32_t version;
    int32_t shard_count;
};

enum device_choice {
    DEVICE_AUTO,
    DEVICE_CPU,
    DEVICE_CUDA,
};

enum load_format {
    LOAD_AUTO,
    LOAD_SAFETENSORS,
    LOAD_DUMMY,
};

/* The command line, as far as shards need it. Zero leaves a number to them. */
struct engine_options {
    int32_t device;       /* enum device_choice */
    int32_t cpu_kernels;  /* enum cpu_kernel_choice */
    int32_t dtype;        /* enum dtype */
    int32_t load_format;  /* enum load_format */
    int32_t quantization; /* enum weight_format */
    int32_t threads;
    int32_t max_sequences;
    int32_t max_rows;
    int32_t max_context;
    int64_t kv_bytes; /* per shard */
    double gpu_memory_utilization;
    double step_timeout;
    struct layout layout; /* decided, by the time it reaches a shard */
    bool deterministic;
    bool enforce_eager;
    bool mpi_collectives; /* even within one host */
};

struct link_setup {
    struct engine_options options;
    struct model_config model;
    char folder[4096];
};

struct link_ready {
    int32_t kv_pages;
    int32_t max_context; /* the model's, or less if the pool holds less */
    int32_t max_rows;
};

struct link_shard {
    char host[72];
    char device[64];
    char description[96];
    int32_t pid;
    int32_t threads;
    int32_t query_heads;
    int32_t kv_heads;
    uint64_t weight_bytes;
    uint64_t kv_bytes;
};

struct link_result {
    uint64_t plan_number;
    uint32_t sample_count;
    uint32_t shard_count;
};

/* Seconds that a shard has spent since it was ready. */
struct link_times {
    double compute;
    double collectives; /* with the wait for slower shards */
    double waiting;     /* for a plan */
};

/* Starts a frame in `out`. Append its payload, then end it with what this returned. */
size_t link_begin_frame(struct buffer *out, enum link_frame frame);
void link_end_frame(struct buffer *out, size_t start);

struct link_hello link_hello(int32_t shard_count);
bool link_check_hello(const struct link_hello *hello, struct error *error);

/* Walks a payload. */
struct link_reader {
    const char *next;
    size_t left;
};

/* False if fewer bytes are left. */
bool link_read(struct link_reader *reader, void *target, size_t bytes);

/* A sample takes 12 bytes, and 8 more for each top token. */
void link_write_sample(struct buffer *out, const struct sample *sample);
bool link_read_sample(struct link_reader *reader, struct sample *sample);
