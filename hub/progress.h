/* Shows a download's progress, speed and remaining time. */
#pragma once

#include <stdint.h>

#include "base/progress.h"

struct hub_progress {
    const char *name;
    uint64_t done;
    uint64_t total;
    uint64_t resumed_at;
    double began;
    struct progress display;
};

struct hub_progress hub_progress_begin(const char *name, uint64_t done, uint64_t total);
void hub_progress_update(struct hub_progress *progress, uint64_t done);
/* Removes the bar. */
void hub_progress_end(const struct hub_progress *progress);
