/* Shows a long job's progress on standard error: a bar on a terminal, otherwise an occasional log line. */
#pragma once

#include <stdbool.h>

struct progress {
    double last_shown;
    bool on_terminal;
    bool bar_drawn;
};

struct progress progress_begin(void);
/* Whether it is time to call progress_show again. */
bool progress_is_due(const struct progress *progress);
/* `name` opens a log line; the bar has only the figures. */
void progress_show(struct progress *progress, const char *name, double fraction, const char *figures);
/* Removes the bar. */
void progress_end(const struct progress *progress);
