#include "coordinator/telemetry/exposition.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

void exposition_declare(struct exposition *exposition, const char *metric, const char *type, const char *help)
{
    exposition->metric = metric;
    buffer_printf(exposition->out, "# HELP %s %s\n# TYPE %s %s\n", metric, help, metric, type);
}

void exposition_add_label(struct exposition *exposition, const char *name, const char *value)
{
    struct buffer *labels = &exposition->labels;
    buffer_printf(labels, "%s%s=\"", labels->length ? "," : "", name);
    while (*value) {
        size_t plain = strcspn(value, "\\\"\n");
        utf8_append_lossy(labels, value, plain);
        value += plain;
        if (*value) {
            buffer_printf(labels, "\\%c", *value == '\n' ? 'n' : *value);
            value++;
        }
    }
    buffer_append_byte(labels, '"');
}

void exposition_add_number_label(struct exposition *exposition, const char *name, int64_t value)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, value);
    exposition_add_label(exposition, name, text);
}

void exposition_keep_labels(struct exposition *exposition)
{
    exposition->common_length = exposition->labels.length;
}

static void write_sample(const struct exposition *exposition, const char *suffix, double value)
{
    buffer_printf(exposition->out, exposition->labels.length ? "%s%s{%s} %.15g\n" : "%s%s%s %.15g\n",
                  exposition->metric, suffix, buffer_text(&exposition->labels), value);
}

void exposition_write(struct exposition *exposition, double value)
{
    write_sample(exposition, "", value);
    buffer_truncate(&exposition->labels, exposition->common_length);
}

/* A bound is written as Python's client writes it, or buckets would not merge with those of a vLLM server. */
static void write_bucket(struct exposition *exposition, double bound, uint64_t count)
{
    char text[32] = "+Inf";
    if (isfinite(bound))
        snprintf(text, sizeof text, bound == floor(bound) && bound < 1e6 ? "%.1f" : "%g", bound);
    size_t length = exposition->labels.length;
    exposition_add_label(exposition, "le", text);
    write_sample(exposition, "_bucket", (double)count);
    buffer_truncate(&exposition->labels, length);
}

void exposition_write_histogram(struct exposition *exposition, const struct histogram *histogram,
                                double highest)
{
    uint64_t count = 0;
    for (int32_t i = 0; histogram->bounds[i] != 0 && histogram->bounds[i] <= highest; i++) {
        count += histogram->counts[i];
        write_bucket(exposition, histogram->bounds[i], count);
    }
    write_bucket(exposition, INFINITY, histogram->count);
    write_sample(exposition, "_sum", histogram->sum);
    write_sample(exposition, "_count", (double)histogram->count);
    buffer_truncate(&exposition->labels, exposition->common_length);
}
