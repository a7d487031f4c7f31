/* The kernels of LoRA adapters, in the manner of kernels.h. They find each row's slot, and its ranks, in
 * device memory, so a recorded graph serves any mix of adapters. */
#pragma once

#include "kernels/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

struct lora_arguments {
    struct lora_site site;
    const int32_t *slots; /* [rows] */
    const void *in;       /* [rows, site.inputs] */
    float *lows;          /* [rows, LORA_MAX_PARTS, max_rank] */
    void *out;            /* [rows, outputs], which hold the base weight's products */
    enum dtype in_dtype;
    enum dtype out_dtype;
    int32_t rows;
    int32_t outputs;
    int32_t max_rank;

    /* An embedding has these in place of `in`. */
    const int32_t *tokens;
    const int32_t *last_sampled;
    int32_t first_token;
};
/* Fills `lows`. */
cudaError_t launch_lora_shrink(const struct lora_arguments *arguments, struct launch_queue queue);
/* Overwrites the products of rows whose adapter has a whole matrix. */
cudaError_t launch_lora_replace(const struct lora_arguments *arguments, struct launch_queue queue);
cudaError_t launch_lora_expand(const struct lora_arguments *arguments, struct launch_queue queue);
cudaError_t launch_lora_embed(const struct lora_arguments *arguments, struct launch_queue queue);

#ifdef __cplusplus
}
#endif
