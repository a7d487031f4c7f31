/* The kernels of recurrent layers, in the manner of kernels.h.
 *
 * A sequence's state in one layer is each head's matrix as [value size, key size], and then the convolution's
 * latest inputs, [taps - 1, channels]. Many blocks read those inputs, so only the layer's last launch writes
 * them. */
#pragma once

#include "kernels/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/cuda/recurrence_scratch.h"

/* An entry of all zeros is padding. */
struct recurrent_run {
    struct range rows;
    int32_t shortfall;   /* of its first chunk, in rows, so that a chunk ends at the snapshot */
    int32_t first_chunk; /* among those of the step's long runs */
    struct batch_state slots;
};

SHARED_INLINE int32_t recurrent_chunks(const struct recurrent_run *run)
{
    return DIVIDE_UP(run->shortfall + run->rows.count, CHUNK_ROWS);
}

struct recurrent_counts {
    int32_t long_runs;   /* of several rows */
    int32_t single_runs; /* of one row */
    int32_t chunks;      /* of the long runs */
};

/* A step's runs, for all recurrent layers. */
struct recurrent_work {
    struct recurrent_run *runs; /* the long ones and their padding, then the single ones and theirs */
    int32_t *chunk_runs;        /* [chunks] an index into `runs` */
    struct recurrent_counts counts;
    bool is_sparse; /* the lists may be nearly all padding */
};

/* What the chunked form needs of one head in one chunk, besides its queries, keys and values. With D(t, s) as
 * the decay from just after token s to just after token t, and a token's "write" as the vector that its key
 * is multiplied with: */
struct chunk_factors {
    float decays[CHUNK_ROWS];  /* from the chunk's start to just after each token */
    float carries[CHUNK_ROWS]; /* how much of each token's write is left at the chunk's end */
    /* These two are [token t, token s], as the lanes hold the left operand of `mma`. */
    uint4 mixing[32];  /* write s's share in output t: D(t, s) times query t . key s */
    uint4 solving[32]; /* only in RECURRENCE_DELTA: gives the writes from what the first state lacks */
};

struct recurrence_arguments {
    struct recurrence_shape shape;
    struct recurrence_weights weights;
    struct state_array states;
    struct recurrence_rows rows;
    enum dtype dtype;
    int32_t row_count;
    const struct recurrent_run *runs;
    int32_t run_count;
    int32_t runs_at_once; /* a block takes every so many, up to the first that is padding */

    /* Of the chunked form. */
    const int32_t *chunk_runs;
    int32_t chunk_count;
    void *convolved;               /* [rows, channels] */
    struct chunk_factors *factors; /* [chunks, heads] */
};

/* These two update the heads' matrices, and leave the outputs in `rows.out` before their norm and gate. */

/* recurrence_stepwise.cu. Any sizes and type; no bit depends on how a sequence is cut into runs. */
cudaError_t launch_stepwise_recurrence(const struct recurrence_arguments *arguments,
                                       struct launch_queue queue);

/* recurrence_chunked.cu, on the tensor cores. */
cudaError_t launch_chunked_recurrence(const struct recurrence_arguments *arguments,
                                      struct launch_queue queue);
/* recurrence_factors.cu, before that: fills `convolved` and `factors`. */
cudaError_t launch_chunk_factors(const struct recurrence_arguments *arguments, struct launch_queue queue);

/* recurrence_finish.cu: the norm and the gate of all rows, and the convolution's latest inputs of all runs.
 */
cudaError_t launch_finish_recurrence(const struct recurrence_arguments *arguments, struct launch_queue queue);

#ifdef __cplusplus
}
#endif
