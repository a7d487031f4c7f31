/* Chooses how to multiply one shape of weight by one number of rows. The methods stand in tiers, and the
 * first tier that has a candidate wins, so timing never decides whether inputs are rounded to 8 bits. Under
 * --deterministic one method serves every row count, and all its plans give the same bits.
 *
 * During warm-up each candidate runs, is compared with plain sums if the start-up check is on, and is timed.
 * A row count that is first met later takes the first candidate. */
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "kernels/cuda/check_kernels.h"
#include "kernels/cuda/linear.h"

enum {
    TIMED_RUNS = 6,
    LEAST_ROWS_WORTH_DEQUANTIZING = 128,
    SPOTS = 512,   /* elements of a product that are compared */
    POISON = 0xFF, /* repeated, a NaN in every type */
};

/* Of a spot's size. Four roundings to bfloat16; FP8 tensor cores also keep fewer bits of a sum. */
static const float TOLERANCE = 0x1p-6F;
static const float FP8_TOLERANCE = 0x1p-4F;
/* Results may be float16, which has no precision below the first and saturates at the second. */
static const float LEAST_ERROR = 0x1p-14F;
static const float LARGEST_COMPARED = 65504;

static const enum linear_method tiers[][2] = {
    {METHOD_THIN, METHOD_BLAS},
    {METHOD_FP8_SCALED, METHOD_FP8_RESCALED},
    {METHOD_FP8_SPANS},
    {METHOD_INT8},
    {METHOD_PIPELINED, METHOD_BLAS},
    {METHOD_BLAS},
    {METHOD_ORDERED},
    {METHOD_PLAIN},
};

static enum variant variant_of(enum linear_method method)
{
    return method == METHOD_THIN         ? VARIANT_THIN_PRODUCT
           : method == METHOD_ORDERED    ? VARIANT_ORDERED_PRODUCT
           : method == METHOD_PIPELINED  ? VARIANT_QUANTIZED_PRODUCT
           : method_is_eight_bit(method) ? VARIANT_EIGHT_BIT_PRODUCT
                                         : VARIANT_BLAS;
}

bool linear_may_use(const struct cuda_backend *cuda, enum linear_method method)
{
    if (method == METHOD_NONE || method == METHOD_PLAIN)
        return method == METHOD_PLAIN;
    if ((method != METHOD_ORDERED && method != METHOD_PIPELINED && cuda->options.compute.deterministic) ||
        (method_is_eight_bit(method) && !cuda_may_use(cuda, VARIANT_BLAS)) ||
        (method == METHOD_FP8_SPANS && !cuda_may_use(cuda, VARIANT_QUANTIZED_PRODUCT)))
        return false;
    return cuda_may_use(cuda, variant_of(method));
}

struct linear_plan linear_own_plan(const struct cuda_backend *cuda, uint32_t alignment)
{
    return (struct linear_plan){linear_may_use(cuda, METHOD_ORDERED) ? METHOD_ORDERED : METHOD_PLAIN,
                                .alignment = alignment};
}

/* Whether the tier that starts with this method can take the call at all. */
static bool tier_applies(const struct cuda_backend *cuda, enum linear_method first,
                         const struct linear_call *call, uint32_t alignment)
{
    struct thin_linear_arguments thin = linear_thin_arguments(call);
    if (!linear_may_use(cuda, first))
        return false;
    if (first == METHOD_THIN)
        return thin_linear_takes(&thin);
    if (first == METHOD_PIPELINED)
        return pipelined_applies(cuda, call);
    return !method_is_eight_bit(first) || eight_bit_applies(cuda, first, call, alignment);
}

static int list_plans(struct cuda_backend *cuda, const enum linear_method tier[2],
                      const struct linear_call *call, uint32_t alignment, struct linear_plan *plans)
{
    int count = 0;
    for (int i = 0; i < 2 && (count == 0 || cuda->tuning); i++) {
        if (!linear_may_use(cuda, tier[i]) || (tier[i] == METHOD_FP8_SCALED && !blas_has_vector_scales(cuda)))
            continue;
        if (tier[0] == METHOD_PIPELINED && i > 0 && call->rows < LEAST_ROWS_WORTH_DEQUANTIZING)
            continue;
        if (tier[i] == METHOD_PIPELINED)
            count += pipelined_list_plans(cuda, call, alignment, plans + count);
        else if (method_is_blas(tier[i]))
            count += blas_list_plans(cuda, tier[i], call, alignment, plans + count);
        else
            plans[count++] = (struct linear_plan){tier[i], .alignment = alignment};
    }
    return count;
}

static bool matches_plain_sums(struct cuda_backend *cuda, enum linear_method method,
                               const struct linear_call *call, struct error *difference)
{
    const struct weight *weight = call->weight;
    struct product_spot spots[SPOTS] = {0};
    if (!cuda->spots)
        cuda->spots = cuda_scratch(cuda, SPOTS, sizeof *spots);
    struct spot_arguments arguments = {.weight = weight->matrix,
                                       .in = call->original,
                                       .out = call->out,
                                       .spots = cuda->spots,
                                       .out_dtype = call->out_dtype,
                                       .gated = call->gated,
                                       .rows = call->rows,
                                       .in_width = weight_input_width(weight),
                                       .spot_count = (int32_t)MIN(linear_result_count(call), (size_t)SPOTS)};
    CUDA_TRY(cuda, launch_spots(&arguments, cuda_queue(cuda)));
    cuda_download(&cuda->base, spots, cuda->spots, (size_t)arguments.spot_count * sizeof *spots);
    float tolerance = method_is_eight_bit(method) ? FP8_TOLERANCE : TOLERANCE;
    for (const struct product_spot *spot = spots; spot < spots + arguments.spot_count; spot++) {
        /* A size that is not finite comes from the weights, and is no kernel's fault. */
        if (spot->size < LARGEST_COMPARED &&
            !(fabsf(spot->found - spot->expected) <= tolerance * spot->size + LEAST_ERROR))
            return FAIL(difference, "output %d of row %d was %g, where a plain sum gives %g", spot->output,
                        spot->row, spot->found, spot->expected);
    }
    return true;
}

enum outcome {
    OUTCOME_RIGHT,
    OUTCOME_REFUSED,
    OUTCOME_WRONG,
};

/* This first run also loads the kernel. */
static enum outcome try_plan(struct cuda_backend *cuda, const struct linear_plan *plan,
                             const struct linear_call *call, struct error *reason)
{
    double started = clock_seconds();
    if (cuda->checking)
        CUDA_TRY(cuda,
                 cudaMemsetAsync(call->out, POISON, linear_result_count(call) * dtype_size(call->out_dtype),
                                 cuda->stream));
    linear_run(cuda, plan, call);
    if (cuda_forgive(cuda, reason))
        return OUTCOME_REFUSED;
    if (!cuda->checking)
        return OUTCOME_RIGHT;
    bool is_right = matches_plain_sums(cuda, plan->method, call, reason);
    cuda_note_check(cuda, "products", started);
    return is_right ? OUTCOME_RIGHT : OUTCOME_WRONG;
}

struct timed_runs {
    const struct linear_plan *plan;
    struct linear_call call;
    size_t next_weight;
};

/* Each run takes the next weight of the same shape, as a step does: one weight alone would sit in L2. */
static void enqueue_runs(struct cuda_backend *cuda, void *context)
{
    struct timed_runs *runs = context;
    const struct linear_shape *shape = runs->call.weight->plans;
    for (int run = 0; run < TIMED_RUNS; run++) {
        do
            runs->call.weight = cuda->weights.items[runs->next_weight++ % cuda->weights.count];
        while (runs->call.weight->plans != shape);
        linear_run(cuda, runs->plan, &runs->call);
    }
}

/* A small step is replayed, and there a launch costs the host nothing. Eager launches of a small product
 * would time the host, and favour the wrong candidate. One that cannot be captured never wins. */
static double time_runs(struct cuda_backend *cuda, struct timed_runs *runs)
{
    if (!cuda_uses_graphs(cuda) || cuda_any_bucket_rows(cuda, runs->call.rows) == 0) {
        cuda_timer_start(cuda);
        enqueue_runs(cuda, runs);
        return cuda_timer_stop(cuda);
    }
    struct error refusal;
    cudaGraphExec_t graph = cuda_capture(cuda, enqueue_runs, runs, &refusal);
    if (!graph)
        return INFINITY;
    cuda_timer_start(cuda);
    CUDA_TRY(cuda, cudaGraphLaunch(graph, cuda->stream));
    double seconds = cuda_timer_stop(cuda);
    cudaGraphExecDestroy(graph);
    return seconds;
}

static void replace(struct cuda_backend *cuda, enum variant variant, const struct linear_call *call,
                    const char *reason)
{
    struct weight_shape shape = call->weight->matrix.shape;
    cuda_replace(cuda, variant, "with %d rows and a weight of [%d, %d], %s", call->rows, shape.outputs,
                 shape.inputs, reason);
}

/* The fastest of the candidates that work, or NULL. cuBLASLt's refusing one algorithm is no news while
 * another works. But one wrong algorithm ends the use of all, since most row counts take theirs unchecked. */
static const struct linear_plan *fastest_right_plan(struct cuda_backend *cuda,
                                                    const struct linear_plan *plans, int count,
                                                    const struct linear_call *call, struct error *reason)
{
    const struct linear_plan *best = NULL;
    double best_seconds = INFINITY;
    struct timed_runs runs = {.call = *call};
    for (runs.plan = plans; !cuda->failed && runs.plan < plans + count; runs.plan++) {
        enum linear_method method = runs.plan->method;
        if (!linear_may_use(cuda, method))
            continue;
        enum outcome outcome = try_plan(cuda, runs.plan, call, reason);
        if (cuda->failed) {
            error_prefix(&cuda->failure, "at the first run of %s, with %d rows",
                         cuda_variant_name(variant_of(method)), call->rows);
        } else if (outcome == OUTCOME_RIGHT) {
            double seconds = count > 1 ? time_runs(cuda, &runs) : 0;
            best = !best || seconds < best_seconds ? runs.plan : best;
            best_seconds = MIN(best_seconds, seconds);
        } else if (method_is_blas(method) ? outcome == OUTCOME_WRONG : method != METHOD_PLAIN) {
            replace(cuda, variant_of(method), call, reason->message);
        }
    }
    return best;
}

struct linear_plan linear_choose_plan(struct cuda_backend *cuda, const struct linear_call *call,
                                      uint32_t alignment)
{
    struct error reason = {""};
    for (size_t tier = 0; !cuda->failed && tier < COUNT_OF(tiers); tier++) {
        enum linear_method first = tiers[tier][0];
        if (!tier_applies(cuda, first, call, alignment))
            continue;
        struct linear_plan plans[2 * BLAS_CANDIDATES];
        int count = list_plans(cuda, tiers[tier], call, alignment, plans);
        const struct linear_plan *chosen = count == 0 ? NULL
                                           : cuda->tuning
                                               ? fastest_right_plan(cuda, plans, count, call, &reason)
                                               : plans;
        if (chosen)
            return *chosen;
        if (method_is_blas(first) && linear_may_use(cuda, first))
            replace(cuda, VARIANT_BLAS_ALGORITHM, call,
                    count > 0                    ? reason.message
                    : method_is_eight_bit(first) ? "cuBLASLt offered no algorithm for 8-bit inputs"
                                                 : "cuBLASLt offered no algorithm");
    }
    cuda_fail(cuda,
              "the start-up check of products failed, and there is no plainer variant: %s; " CUDA_REPORT_HINT,
              reason.message);
    return linear_own_plan(cuda, alignment);
}
