/* The three forms that results take: text for the terminal, JSON for scripts, and a page for a sweep. */
#pragma once

#include <time.h>

#include "benchmarks/load/summary.h"
#include "benchmarks/load/target.h"

/* What the runs of one command have in common. */
struct report {
    const struct settings *settings;
    const struct target *target;
    struct tm date;
    cJSON *server; /* these two are from conditions.h, and NULL if no file is written */
    cJSON *client;
};

void report_text(const struct report *report, const struct summary *summary, struct buffer *out);
/* A sweep is a table: its heading, then a line as each point ends. */
void report_sweep_heading(const struct report *report, struct buffer *out);
void report_sweep_line(const struct report *report, const struct summary *summary, struct buffer *out);

/* One line, with the fields of `vllm bench serve`. */
void report_json(const struct report *report, const struct summary *summary, const struct run *run,
                 struct buffer *out);

/* A page that needs no other file and runs no script. */
void report_html(const struct report *report, const struct summary *points, size_t count, struct buffer *out);

/* The highest of --metric-percentiles, which sweeps show beside the median. */
static inline double report_tail(const struct report *report)
{
    return report->settings->percentiles.items[report->settings->percentiles.count - 1];
}
