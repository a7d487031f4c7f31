#include "kernels/cuda/variants.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/backend.h"

static const struct {
    const char *name;
    const char *plainer;
} variants[VARIANT_COUNT] = {
    [VARIANT_PREFILL_ATTENTION] = {"prefill attention", "attention without tensor cores"},
    [VARIANT_DECODE_ATTENTION] = {"decode attention", "the kernel that prompts take"},
    [VARIANT_SPLIT_ATTENTION] = {"split attention", "one block for each context"},
    [VARIANT_WHOLE_ATTENTION] = {"encoder attention", "attention without tensor cores"},
    [VARIANT_LATENT_ATTENTION] = {"latent attention", "attention without tensor cores"},
    [VARIANT_HEAD_PRODUCT] = {"the per-head product", "a product without tensor cores"},
    [VARIANT_EXPANDED_LATENTS] = {"expanded latent attention", "the kernels that short runs take"},
    [VARIANT_INDEXER_SCORES] = {"the indexer's scores", "scores without tensor cores"},
    [VARIANT_SPARSE_ATTENTION] = {"sparse attention", "attention without tensor cores"},
    [VARIANT_CHUNKED_RECURRENCE] = {"chunked recurrence", "the kernel that goes token by token"},
    [VARIANT_EXPERT_PRODUCT] = {"the expert product", "a product without tensor cores"},
    [VARIANT_THIN_PRODUCT] = {"the thin product", "cuBLASLt"},
    [VARIANT_QUANTIZED_PRODUCT] = {"the quantized product",
                                   "a product of weights that are dequantized first"},
    [VARIANT_EIGHT_BIT_PRODUCT] = {"the 8-bit product", "a product of 16-bit inputs"},
    [VARIANT_BLAS] = {"cuBLASLt", "the ordered product"},
    [VARIANT_BLAS_ALGORITHM] = {"a cuBLASLt algorithm", "a plainer product for its shape"},
    [VARIANT_ORDERED_PRODUCT] = {"the ordered product", "a product without tensor cores"},
    [VARIANT_FUSION] = {"fused kernels", "a launch for each of their parts"},
    [VARIANT_WINDOW_SUM] = {"the window all-reduce", "NCCL's plain all-reduce"},
    [VARIANT_SCATTERED_SUM] = {"the reduce-scatter", "an all-reduce"},
    [VARIANT_NCCL] = {"NCCL", "an exchange through host memory"},
    [VARIANT_GRAPHS] = {"CUDA graphs", "eager launches"},
    [VARIANT_OVERLAP] = {"overlapping launches", "launches that wait for each other"},
};

/* A refused registration or a capture that failed may have spoiled a communicator. */
static const unsigned CONCERNING_NCCL = VARIANT_BIT(VARIANT_WINDOW_SUM) | VARIANT_BIT(VARIANT_NCCL) |
                                        VARIANT_BIT(VARIANT_GRAPHS) | VARIANT_BIT(VARIANT_OVERLAP);

const char *cuda_variant_name(enum variant variant)
{
    return variants[variant].name;
}

bool cuda_may_use(const struct cuda_backend *cuda, enum variant variant)
{
    return !(cuda->replaced & VARIANT_BIT(variant));
}

void cuda_replace(struct cuda_backend *cuda, enum variant variant, const char *format, ...)
{
    if (!cuda_may_use(cuda, variant))
        return;
    cuda->replaced |= VARIANT_BIT(variant);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cuda->faults[variant], sizeof cuda->faults[variant], format, arguments);
    va_end(arguments);
}

static void list_replacement(struct cuda_backend *cuda, enum variant variant, int32_t rank,
                             const char *reason)
{
    if (cuda->base.replaced.count == MAX_REPLACEMENTS)
        return; /* a report this long says enough */
    struct replacement *entry = &cuda->base.replaced.items[cuda->base.replaced.count++];
    snprintf(entry->variant, sizeof entry->variant, "%s", variants[variant].name);
    snprintf(entry->replaced_by, sizeof entry->replaced_by, "%s", variants[variant].plainer);
    snprintf(entry->reason, sizeof entry->reason, "on shard %d, %s", rank, reason);
}

bool cuda_settle_variants(struct cuda_backend *cuda)
{
    if (!cuda_shards_agree(cuda))
        return false;
    struct collectives *job = collectives_job(cuda->options.collectives);
    __typeof__(cuda->faults) *all = memory_new((size_t)job->count, sizeof *all);
    job->all_gather(job, cuda->faults, all, sizeof *all);
    unsigned added = 0;
    for (enum variant variant = 0; variant < VARIANT_COUNT; variant++) {
        int32_t rank = 0;
        while (rank < job->count && !all[rank][variant][0])
            rank++;
        if (rank == job->count || cuda->settled & VARIANT_BIT(variant))
            continue;
        added |= VARIANT_BIT(variant);
        list_replacement(cuda, variant, rank, all[rank][variant]);
    }
    free(all);
    cuda->settled |= added;
    cuda->replaced |= added;
    if (added & CONCERNING_NCCL) {
        cuda_graphs_stop(cuda);
        cuda_exchange_restart(cuda);
    }
    return added && cuda_shards_agree(cuda);
}
