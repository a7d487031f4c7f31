/* Prometheus's text format. A metric is declared, and then its samples follow. */
#pragma once

#include "base/buffer.h"
#include "base/histogram.h"

#define EXPOSITION_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

struct exposition {
    struct buffer *out;
    const char *metric;
    struct buffer labels; /* those of the next samples */
    size_t common_length; /* of the labels that all samples have */
};

/* `help` has no backslash or line break. */
void exposition_declare(struct exposition *exposition, const char *metric, const char *type,
                        const char *help);
/* Any bytes may be in the value. */
void exposition_add_label(struct exposition *exposition, const char *name, const char *value);
void exposition_add_number_label(struct exposition *exposition, const char *name, int64_t value);
/* Makes the present labels the common ones. */
void exposition_keep_labels(struct exposition *exposition);

/* Each writes with the present labels, and goes back to the common ones. Buckets above `highest` are left
 * out. */
void exposition_write(struct exposition *exposition, double value);
void exposition_write_histogram(struct exposition *exposition, const struct histogram *histogram,
                                double highest);
