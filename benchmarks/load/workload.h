/* Makes the bodies of requests, the same for the same seed.
 *
 * A warm-up and each point of a sweep is a phase of its own. Phases have the same lengths and, from a file,
 * the same rows, but no prompt of one begins like a prompt of another, so none gains from another's prefix
 * cache. */
#pragma once

#include "benchmarks/load/dataset.h"
#include "benchmarks/load/request.h"
#include "benchmarks/load/target.h"

enum {
    PHASE_ONLY_RUN = 0, /* a point of a sweep uses its concurrency as its phase */
    PHASE_WARM_UP = -1,
};

struct workload {
    const struct settings *settings;
    struct dataset dataset;
    const char *model;
    ARRAY(int32_t) tokens; /* what random prompts draw from; empty if they are text */
};

/* Call workload_free whatever this returns. */
bool workload_init(struct workload *workload, const struct settings *settings, struct error *error);
/* Asks the server for what needs a tokenizer, enough for phases of `most_requests`. */
bool workload_prepare(struct workload *workload, struct target *target, size_t most_requests,
                      struct error *error);
void workload_fill(const struct workload *workload, int32_t phase, struct run *run);
void workload_free(struct workload *workload);
