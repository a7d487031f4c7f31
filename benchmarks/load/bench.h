/* `trireme bench`: a load generator for any OpenAI-compatible server. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/name_list.h"

enum bench_backend {
    BENCH_BACKEND_AUTO,
    BENCH_BACKEND_COMPLETIONS,
    BENCH_BACKEND_CHAT,
};

enum bench_dataset {
    BENCH_RANDOM,
    BENCH_PREFIX_REPETITION,
    BENCH_SHAREGPT,
    BENCH_CUSTOM,
};

enum bench_assignment {
    BENCH_AT_RANDOM,
    BENCH_IN_TURN,
};

enum bench_ramp {
    BENCH_RAMP_NONE,
    BENCH_RAMP_LINEAR,
    BENCH_RAMP_EXPONENTIAL,
};

/* The flags as they were given. A flag that has no default is NULL or 0 when absent. */
struct bench_options {
    const char *base_url;
    const char *host;
    int32_t port;
    int32_t backend; /* enum bench_backend */
    const char *endpoint;
    const char *model;
    struct name_list adapters;  /* asked for in place of `model` */
    int32_t adapter_assignment; /* enum bench_assignment */
    const char *tokenizer;      /* not used, only recorded in the results */
    struct name_list headers;
    const char *key;          /* overrides OPENAI_API_KEY */
    const char *loopback_key; /* the fallback after OPENAI_API_KEY; sent only to a server on loopback */
    double ready_seconds;
    double request_seconds;

    const char *dataset_path;
    int32_t dataset; /* enum bench_dataset */
    int32_t prompts;
    int32_t seed;
    int32_t input_tokens; /* this and `output_tokens` override the dataset's own flags */
    int32_t output_tokens;
    bool token_ids;
    bool keep_order;
    struct {
        int32_t input_tokens;
        int32_t output_tokens;
        int32_t prefix_tokens;
        double range_ratio;
    } random;
    struct {
        int32_t prefix_tokens;
        int32_t suffix_tokens;
        int32_t prefixes;
        int32_t output_tokens;
    } repetition;
    int32_t sharegpt_output_tokens;
    int32_t custom_output_tokens;

    double request_rate;
    double burstiness;
    int32_t concurrency;
    int32_t warmups;
    int32_t ramp; /* enum bench_ramp */
    double ramp_start_rate;
    double ramp_end_rate;
    struct name_list sweep;

    /* The server validates these values, so they stay text here. */
    struct bench_sampling {
        const char *temperature;
        const char *top_p;
        const char *top_k;
        const char *min_p;
        const char *frequency_penalty;
        const char *presence_penalty;
        const char *repetition_penalty;
        const char *logprobs;
    } sampling;
    bool ignore_end_tokens;
    const char *extra_body;

    const char *percentile_metrics;
    const char *percentiles;
    struct name_list goodput;
    bool save_result;
    bool save_detailed;
    bool append_result;
    bool quiet;
    const char *result_folder;
    const char *result_name;
    const char *report_name;
    struct name_list metadata;
    const char *label;
};

struct bench;

/* Runs every check that needs no server, so that none is started in vain. `options` must outlive the
 * result. */
struct bench *bench_create(const struct bench_options *options, struct error *error);

/* False if anything failed, even one request. `server_exit` is a descriptor that becomes readable if the
 * server ends, and the run waits for that server however long it loads; -1 if the server is not ours. SIGINT
 * and SIGTERM end the run early, with the figures so far. */
bool bench_run(struct bench *bench, int server_exit, struct error *error);
void bench_destroy(struct bench *bench);
