/* Reads rows of a shard's slice of a quantized tensor into the form that a back end takes. No value is
 * rounded. */
#pragma once

#include "checkpoint/quantized_tensor.h"
#include "kernels/ops.h"
#include "shard/load/identity.h"

/* Where the columns of a slice are stored in a weight. */
struct arrangement {
    enum weight_format format;
    int32_t places;       /* stored columns */
    int32_t span;         /* how many of them share a scale */
    int32_t *sources;     /* [places] the column of the slice, or -1 for padding */
    int32_t *span_groups; /* [spans] the checkpoint's group */
    bool reordered;
};

/* Works out the arrangement for these columns of a quantized tensor. Free the result even after a failure. */
bool arrangement_read(const struct checkpoint *checkpoint, const struct tensor *tensor, struct range columns,
                      struct arrangement *order, struct error *error);
void arrangement_free(struct arrangement *order);
/* Equal for two arrangements that can fill the same weight, and never 0. */
uint64_t arrangement_hash(const struct arrangement *order);

/* A block of a saved tensor, in the rows and columns of its spec. */
struct piece_source {
    const struct checkpoint *checkpoint;
    const struct tensor *tensor;
    struct range rows;
    struct range columns;
    bool is_first; /* of the blocks that this shard reads for the spec */
    struct holding holding;
};

/* The three arrays are those of `struct weight_codes`. */
struct coded_rows {
    struct arrangement order;
    uint8_t *codes;
    float *scales;
    uint8_t *zeros;
};

/* Fills `out`, which starts as zeros, and hashes what it reads. Free `out` even after a failure. */
bool coded_rows_read(const struct piece_source *source, struct coded_rows *out, struct error *error);
void coded_rows_free(struct coded_rows *rows);
