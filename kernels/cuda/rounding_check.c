/* The start-up check of the rounding that norms and gates do for the product after them. It must give the
 * bytes of the kernel that does nothing else, which the check of products covers. */
#include "base/clock.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/check_kernels.h"

enum {
    ROWS = 4,
    WIDTH = 3 * ROUNDING_SPAN,
};

struct rounded_copy {
    uint8_t codes[ROWS][WIDTH];
    float scales[WIDTH / ROUNDING_SPAN][ROWS];
    int32_t code_sums[ROWS];
};

/* In device memory. */
struct rounding_trial {
    float sums[ROWS][WIDTH];
    float residual[ROWS][WIDTH];
    uint16_t gate_and_up[ROWS][2 * WIDTH];
    uint16_t out[ROWS][WIDTH];
    struct rounded_copy fused, alone;
};

enum producer {
    RMS_NORM,
    LAYER_NORM,
    GATE,
    PRODUCER_COUNT
};

static struct rounded_rows rounded_in(struct rounded_copy *copy, enum rounding rounding)
{
    return (struct rounded_rows){rounding, ROWS, copy->codes[0], copy->scales[0], copy->code_sums};
}

static void produce(struct cuda_backend *cuda, struct rounding_trial *trial, enum producer producer,
                    struct rounded_rows rounded)
{
    enum dtype dtype = cuda->base.activation_dtype;
    struct gate_arguments gate = {trial->gate_and_up, trial->out, rounded, dtype,
                                  ACTIVATION_SILU,    ROWS,       WIDTH,   .limit = 0};
    struct normalize_arguments norm = {trial->sums,
                                       trial->residual[0],
                                       {.scale = trial->sums[0],
                                        .bias = producer == LAYER_NORM ? trial->sums[1] : NULL,
                                        .epsilon = 1,
                                        .width = WIDTH},
                                       trial->out,
                                       rounded,
                                       DTYPE_FLOAT32,
                                       dtype,
                                       ROWS,
                                       WIDTH};
    if (producer == GATE)
        CUDA_TRY(cuda, launch_gate(&gate, cuda_queue(cuda)));
    else
        CUDA_TRY(cuda, launch_normalize(&norm, cuda_queue(cuda)));
}

static bool rounds_alike(struct cuda_backend *cuda, struct rounding_trial *trial, enum producer producer,
                         enum rounding rounding)
{
    struct rounded_copy copies[2] = {0};
    cuda_upload(&cuda->base, &trial->fused, copies, sizeof copies);
    produce(cuda, trial, producer, rounded_in(&trial->fused, rounding));
    struct rounding_arguments alone = {trial->out, rounded_in(&trial->alone, rounding),
                                       cuda->base.activation_dtype, WIDTH};
    CUDA_TRY(cuda, launch_rounding(&alone, cuda_queue(cuda)));
    cuda_download(&cuda->base, copies, &trial->fused, sizeof copies);
    return memcmp((const char *)&copies[0], (const char *)&copies[1], sizeof copies[0]) == 0;
}

void cuda_check_fused_rounding(struct cuda_backend *cuda)
{
    double started = clock_seconds();
    struct growing_scratch scratch = {0};
    if (!cuda->rounded.codes || cuda->failed)
        return;
    if (!cuda_grow(cuda, &scratch, sizeof(struct rounding_trial))) {
        cuda_fail(cuda, "no room to check the rounding of inputs; free the GPU");
        return;
    }
    struct rounding_trial *trial = scratch.data;
    const struct seed_arguments seeds[] = {
        {trial, DTYPE_FLOAT32, (int64_t)2 * ROWS * WIDTH},
        {trial->gate_and_up, cuda->base.activation_dtype, (int64_t)2 * ROWS * WIDTH}};
    for (size_t i = 0; i < COUNT_OF(seeds); i++)
        CUDA_TRY(cuda, launch_seed(&seeds[i], cuda_queue(cuda)));
    static const enum rounding roundings[] = {ROUNDING_FP8_ROWS, ROUNDING_FP8_SPANS, ROUNDING_INT8_ROWS};
    for (enum producer producer = 0; producer < PRODUCER_COUNT; producer++) {
        for (size_t i = 0; i < COUNT_OF(roundings); i++) {
            if (!rounds_alike(cuda, trial, producer, roundings[i]))
                cuda_replace(cuda, VARIANT_FUSION,
                             "a %s rounded its output to other codes than a launch of its own gives",
                             producer == GATE ? "gate" : "norm");
        }
    }
    cuda_release(cuda, &scratch);
    cuda_note_check(cuda, "rounded inputs", started);
}
