/* The CUDA back end's statement of its memory: the buffers that grow with a model or with a server's limits.
 * The back end allocates by these sizes, and memory estimates add them up. What else it takes is small, or
 * the same for every model, and is in `cuda_reserved_bytes`. This header needs no CUDA toolkit. */
#pragma once

#include "kernels/adjustments.h"
#include "kernels/ops.h"

enum cuda_buffer {
    SCRATCH_GATE_AND_UP, /* a gated product before its activation, or a recurrent layer's channels */
    SCRATCH_STRETCH,     /* some outputs of a quantized weight: their rows as floats, or their int32 sums */
    SCRATCH_ROUNDED_INPUTS,  /* of an 8-bit product */
    SCRATCH_INPUT_SCALES,    /* theirs */
    SCRATCH_SPLIT_SUMS,      /* of the blocks that share a product's inputs */
    SCRATCH_LORA_LOWS,       /* the inputs times each adapter's first matrix */
    SCRATCH_ROUTER_LOGITS,   /* [rows, experts] */
    SCRATCH_EXPERT_GATED,    /* [rows * experts per token, width] */
    SCRATCH_EXPERT_OUTPUTS,  /* [rows * experts per token, an expert's outputs] */
    SCRATCH_GATHERED_LOGITS, /* [shards, draws, widest vocabulary] */
    SCRATCH_TALLIES,         /* [slots, this shard's vocabulary], for penalties */
    SCRATCH_ADJUSTMENTS,     /* each draw's biases, listed tokens and mask */
    SCRATCH_LOGPROB_LISTS,   /* [draws, the longest list] */
    SCRATCH_SUMS,            /* NCCL's buffer for the largest sum */
    SCRATCH_INBOX,           /* the other shards' terms of a sum in a fixed order */
    SCRATCH_PAGE_TABLES,     /* the largest part of a step's input */
    SCRATCH_COUNT,
};

enum {
    CUDA_MOST_DEQUANTIZED = 32 << 20, /* values */
    /* Of the outputs in a stretch, so that each is as aligned as the first. */
    CUDA_STRETCH_MULTIPLE = 128,
    CUDA_LEAST_SCATTERED_ROWS =
        512, /* below it, a second collective costs more than the norms that it saves */
    CUDA_MOST_SPLITS = 16,
    CUDA_MOST_SPLIT_SUMS = 4 << 20, /* values: a large tile for each of 256 blocks */
    ROUNDING_SPAN = 128,            /* the inputs to a scale in cuBLASLt's block scaling */
    CUDA_MOST_STEP_PAGES = 1 << 26, /* a billion tokens of context in one step */
};

/* The type of its weights and of its activations. */
static inline enum dtype cuda_dtype(const struct backend_options *options)
{
    return options->compute.dtype == DTYPE_AUTO ? options->checkpoint_dtype : options->compute.dtype;
}

static inline enum dtype cuda_kv_dtype(const struct backend_options *options)
{
    return compute_kv_dtype(&options->compute, cuda_dtype(options));
}

/* Of one KV head in one page. In an FP8 pool, each key and each value has a byte for its exponent. */
SHARED_INLINE int32_t cuda_page_head_elements(int32_t key_size, int32_t value_size, bool is_fp8)
{
    return KV_PAGE_TOKENS * (key_size + value_size + (is_fp8 ? 2 : 0));
}

/* One KV page of one layer. */
static inline size_t cuda_page_bytes(const struct backend_options *options, const struct head_layout *heads)
{
    enum dtype dtype = cuda_kv_dtype(options);
    return dtype_size(dtype) * (size_t)heads->kv.count *
           (size_t)cuda_page_head_elements(heads->head_size, head_value_size(heads), dtype == DTYPE_FP8);
}

/* The most entries in all the page tables of a step. */
static inline int32_t cuda_most_step_pages(const struct backend_options *options)
{
    int64_t run_pages = MAX(options->max_run_pages, DIVIDE_UP(options->max_context, KV_PAGE_TOKENS));
    int64_t pages = options->max_slots * run_pages +
                    (int64_t)options->page_tables * DIVIDE_UP(options->max_rows, KV_PAGE_TOKENS);
    return (int32_t)MIN(pages, CUDA_MOST_STEP_PAGES);
}

/* Whether sums must take a fixed order. Two terms have the same sum in either order, whatever NCCL does. */
static inline bool cuda_orders_sums(const struct backend_options *options, int32_t shards)
{
    return options->compute.deterministic && shards > 2;
}

/* One shard's piece of a sum of `count` values, in whole vectors. */
static inline size_t cuda_sum_piece(size_t count, int32_t shards)
{
    return ROUND_UP(DIVIDE_UP(count, (size_t)shards), 8);
}

/* The most token ids that any of the stage's shards has, in whole vectors. */
static inline int32_t cuda_widest_vocabulary(const struct backend_options *options, int32_t shards)
{
    int32_t widest = 0;
    for (int32_t rank = 0; rank < shards; rank++)
        widest = MAX(widest, ROUND_UP(options->vocabulary[rank].count, 8));
    return widest;
}

/* The words of a mask that hold these tokens. */
static inline struct range cuda_mask_words(struct range tokens)
{
    int32_t first = tokens.first / MASK_WORD_BITS;
    return (struct range){first, mask_words(tokens.first + tokens.count) - first};
}

/* The bytes of one buffer on shard `rank` of a stage of `shards`. It is 0 if the back end goes without. */
static inline size_t cuda_scratch_bytes(const struct backend_options *options, int32_t shards, int32_t rank,
                                        enum cuda_buffer buffer)
{
    size_t element = dtype_size(cuda_dtype(options));
    size_t rows = (size_t)options->max_rows;
    size_t slots = (size_t)options->max_slots;
    size_t inputs = (size_t)options->max_linear_inputs;
    size_t outputs = (size_t)options->max_linear_outputs;
    size_t pairs = rows * (size_t)options->mixtures.per_token;
    size_t sum_piece = cuda_sum_piece(backend_largest_sum(options), shards) * sizeof(float);
    bool orders_sums = cuda_orders_sums(options, shards);
    bool rounds = options->quantized && cuda_dtype(options) != DTYPE_FLOAT32;
    size_t scattered_padding = rows >= CUDA_LEAST_SCATTERED_ROWS
                                   ? (size_t)shards * (size_t)options->max_hidden_size * sizeof(float)
                                   : 0;
    switch (buffer) {
    case SCRATCH_GATE_AND_UP:
        return rows * outputs * element;
    case SCRATCH_STRETCH:
        return options->quantized ? MAX(MIN(inputs * outputs, (size_t)CUDA_MOST_DEQUANTIZED) * element,
                                        CUDA_STRETCH_MULTIPLE * MAX(inputs * element, rows * sizeof(int32_t)))
                                  : 0;
    case SCRATCH_ROUNDED_INPUTS:
        return rounds ? rows * quantize_row_bytes(WEIGHT_FP8, options->max_linear_inputs) : 0;
    case SCRATCH_INPUT_SCALES:
        return rounds ? rows * DIVIDE_UP(inputs, ROUNDING_SPAN) * sizeof(float) : 0;
    case SCRATCH_SPLIT_SUMS:
        return options->quantized || pairs > 0
                   ? MIN(CUDA_MOST_SPLITS * MAX(rows, pairs) * outputs, (size_t)CUDA_MOST_SPLIT_SUMS) *
                         sizeof(float)
                   : 0;
    case SCRATCH_LORA_LOWS:
        return rows * LORA_MAX_PARTS * (size_t)options->max_lora_rank * sizeof(float);
    case SCRATCH_ROUTER_LOGITS:
        return rows * (size_t)options->mixtures.experts * sizeof(float);
    case SCRATCH_EXPERT_GATED:
        return pairs * (size_t)options->mixtures.width * element;
    case SCRATCH_EXPERT_OUTPUTS:
        return pairs * (size_t)backend_expert_outputs(options) * element;
    case SCRATCH_GATHERED_LOGITS:
        return (size_t)shards * (size_t)backend_most_draws(options) *
               (size_t)cuda_widest_vocabulary(options, shards) * sizeof(float);
    case SCRATCH_TALLIES:
        return slots * (size_t)options->vocabulary[rank].count * sizeof(tally_t);
    case SCRATCH_ADJUSTMENTS:
        return (size_t)backend_most_draws(options) *
               (SAMPLING_MAX_BIASES * sizeof(struct token_bias) + SAMPLING_MAX_LISTED * sizeof(int32_t) +
                (size_t)cuda_mask_words(options->vocabulary[rank]).count * sizeof(uint32_t));
    case SCRATCH_LOGPROB_LISTS:
        return (size_t)backend_most_draws(options) * (size_t)backend_longest_list(options) *
               sizeof(struct token_logprob);
    case SCRATCH_SUMS:
        return shards > 1 ? sum_piece * (size_t)(shards + orders_sums) + scattered_padding : 0;
    case SCRATCH_INBOX:
        return orders_sums ? sum_piece * (size_t)shards : 0;
    case SCRATCH_PAGE_TABLES:
        return (size_t)cuda_most_step_pages(options) * sizeof(int32_t);
    case SCRATCH_COUNT:
        break;
    }
    return 0;
}

static inline uint64_t cuda_scratch_total(const struct backend_options *options, int32_t shards, int32_t rank)
{
    uint64_t bytes = 0;
    for (int buffer = 0; buffer < SCRATCH_COUNT; buffer++)
        bytes += cuda_scratch_bytes(options, shards, rank, (enum cuda_buffer)buffer);
    return bytes;
}
