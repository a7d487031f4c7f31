/* Shows a download's progress, speed and remaining time. */
#pragma once

#include <stdint.h>

#include "base/progress.h"

struct hub_progress {
    const char *name;
    uint64_t done;
    uint64_t total;
    uint64_t received; /* in this run */
    double began;
    struct progress display;
};

struct hub_progress hub_progress_begin(const char *name, uint64_t total);
/* `found` bytes were there already, or if negative have been lost. They do not count for the speed. */
void hub_progress_add(struct hub_progress *progress, uint64_t received, int64_t found);
/* Removes the bar. */
void hub_progress_end(const struct hub_progress *progress);
