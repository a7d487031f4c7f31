/* The flags that hold lists or JSON, checked and parsed. */
#pragma once

#include "base/json.h"
#include "base/memory.h"
#include "benchmarks/load/bench.h"

enum metric {
    METRIC_TTFT,
    METRIC_TPOT,
    METRIC_ITL,
    METRIC_E2EL,
    METRIC_COUNT,
};

extern const struct metric_name {
    const char *key;
    const char *abbreviation;
    const char *title;
} metric_names[METRIC_COUNT];

struct number_list {
    double *items;
    size_t count;
    size_t capacity;
};

struct settings {
    const struct bench_options *options;
    bool chat;
    bool reported[METRIC_COUNT];
    struct number_list percentiles;
    bool has_goodput;
    double goodput_limits[METRIC_COUNT]; /* milliseconds; infinite where there is none */
    struct number_list sweep;            /* ascending concurrencies */
    cJSON *body;                         /* members for every request; a null one removes that member */
    cJSON *metadata;
};

/* Call settings_free whatever this returns. */
bool settings_parse(struct settings *settings, const struct bench_options *options, struct error *error);
void settings_free(struct settings *settings);

void number_list_sort(struct number_list *list);
