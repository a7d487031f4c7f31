/* Prometheus's text format. A metric is declared, and then its samples follow. */
#pragma once

#include "base/buffer.h"
#include "base/histogram.h"

#define EXPOSITION_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

struct exposition {
    struct buffer *out;
    const char *metric;
    struct buffer labels; /* the labels of the next sample */
    size_t common_length; /* the length of the labels that all samples share */
};

/* `help` has no backslash or line break. */
void exposition_declare(struct exposition *exposition, const char *metric, const char *type,
                        const char *help);
/* The value may contain any bytes. */
void exposition_add_label(struct exposition *exposition, const char *name, const char *value);
void exposition_add_number_label(struct exposition *exposition, const char *name, int64_t value);
/* Makes the current labels the ones that all samples share. */
void exposition_keep_labels(struct exposition *exposition);

/* Each writes a sample with the current labels, and then resets them to the shared ones. Buckets above
 * `highest` are left out. */
void exposition_write(struct exposition *exposition, double value);
void exposition_write_histogram(struct exposition *exposition, const struct histogram *histogram,
                                double highest);
