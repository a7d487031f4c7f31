/* How far a download is, on standard error: a bar on a terminal, otherwise a log line now and then. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct hub_progress {
    const char *name;
    uint64_t total;
    uint64_t resumed_at;
    double began;
    double last_shown;
    bool on_terminal;
    bool bar_drawn;
};

struct hub_progress hub_progress_begin(const char *name, uint64_t done, uint64_t total);
void hub_progress_update(struct hub_progress *progress, uint64_t done);
/* Removes the bar. */
void hub_progress_end(const struct hub_progress *progress);
