/* The reference back end's mixture of experts. */
#include <math.h>
#include <stdlib.h>

#include "kernels/cpu/reference.h"

/* Whether values[index] is among the `wanted` largest of `count`, the lower index winning a tie. */
static bool is_among_best(const float *values, int32_t count, int32_t index, int32_t wanted)
{
    int32_t better = 0;
    for (int32_t other = 0; other < count; other++)
        better += values[other] > values[index] || (values[other] == values[index] && other < index);
    return better < wanted;
}

static void strike_out_groups(const struct expert_routing *routing, float *ranks)
{
    int32_t size = routing->experts / routing->groups;
    float *group_ranks = memory_new((size_t)routing->groups, sizeof *group_ranks);
    for (int32_t expert = 0; expert < routing->experts; expert++)
        if (is_among_best(ranks + (size_t)(expert / size) * size, size, expert % size, 2))
            group_ranks[expert / size] += ranks[expert];
    for (int32_t expert = 0; expert < routing->experts; expert++)
        if (!is_among_best(group_ranks, routing->groups, expert / size, routing->chosen_groups))
            ranks[expert] = -INFINITY;
    free(group_ranks);
}

static double score_of(enum expert_scoring scoring, double logit, double peak)
{
    if (scoring == SCORING_ROOT_OF_SOFTPLUS)
        return sqrt(fmax(logit, 0) + log1p(exp(-fabs(logit))));
    return scoring == SCORING_SIGMOID ? reference_activate(ACTIVATION_SIGMOID, logit) : exp(logit - peak);
}

/* Fills chosen[experts] and shares[experts] for one row. `listed` is NULL, or its token's experts. */
static void route(const struct expert_routing *routing, const float *listed, float *logits, bool *chosen,
                  double *shares)
{
    bool is_softmax = routing->scoring == SCORING_SOFTMAX;
    float *ranks = memory_new((size_t)routing->experts, sizeof *ranks);
    double peak = -INFINITY;
    for (int32_t expert = 0; expert < routing->experts; expert++) {
        logits[expert] += routing->logit_biases ? routing->logit_biases[expert] : 0;
        peak = fmax(peak, logits[expert]);
    }
    for (int32_t expert = 0; expert < routing->experts; expert++) {
        shares[expert] = score_of(routing->scoring, logits[expert], peak);
        ranks[expert] =
            routing->rank_biases ? (float)shares[expert] + routing->rank_biases[expert] : logits[expert];
    }
    if (routing->groups > 1)
        strike_out_groups(routing, ranks);

    double total = !is_softmax && !routing->renormalize ? 1 : 1e-20;
    for (int32_t expert = 0; expert < routing->experts; expert++) {
        chosen[expert] = is_among_best(ranks, routing->experts, expert, routing->per_token);
        if (listed) {
            int32_t times = 0;
            for (int32_t i = 0; i < routing->per_token; i++)
                times += (int32_t)listed[i] == expert;
            chosen[expert] = times > 0;
            shares[expert] *= times;
        }
        if (routing->renormalize ? chosen[expert] : is_softmax)
            total += shares[expert];
    }
    for (int32_t expert = 0; expert < routing->experts; expert++)
        shares[expert] *= (routing->factor != 0 ? routing->factor : 1) / total *
                          (routing->expert_factors ? routing->expert_factors[expert] : 1);
    free(ranks);
}

static void gate_pairs(const struct expert_routing *routing, int32_t expert, float *values)
{
    double limit = routing->function.limit;
    for (size_t i = 0; i < 2 * (size_t)routing->width && routing->up_biases; i++)
        values[i] += routing->up_biases[(size_t)expert * 2 * routing->width + i];
    for (size_t i = 0; i < (size_t)routing->width; i++) {
        double gate = values[2 * i] > limit ? limit : values[2 * i];
        double up = fabsf(values[2 * i + 1]) > limit ? copysign(limit, values[2 * i + 1]) : values[2 * i + 1];
        values[i] = (float)((up + 1) * gate / (1 + exp(-routing->function.steepness * gate)));
    }
}

/* Replaces row[width] by this shard's part of an expert's output for it. */
static void run_expert(struct backend *backend, const struct mixture *mixture, int32_t number, float *row,
                       int32_t width)
{
    const struct expert_routing *routing = &mixture->routing;
    const struct expert *expert = &mixture->experts[number];
    if (!expert->down) {
        host_backend_sum_nothing((struct host_backend *)backend, (size_t)width, row);
        return;
    }
    float *inner = memory_new(2 * (size_t)routing->width, sizeof *inner);
    if (routing->function.form == EXPERT_GATED)
        backend->ops->gated_linear(backend, 1, row, expert->gate_up, inner);
    else
        backend->ops->linear(backend, 1, row, expert->gate_up, inner, DTYPE_FLOAT32);
    for (int32_t i = 0; routing->function.form == EXPERT_PLAIN && i < routing->width; i++)
        inner[i] = (float)reference_activate(routing->function.activation, inner[i]);
    if (routing->function.form == EXPERT_CLAMPED_PAIRS)
        gate_pairs(routing, number, inner);
    backend->ops->linear(backend, 1, inner, expert->down, row, DTYPE_FLOAT32);
    free(inner);
}

static void run_mixture(struct backend *backend, int32_t rows, const struct mixture *mixture,
                        struct mixture_rows matrices)
{
    const struct expert_routing *routing = &mixture->routing;
    size_t width = (size_t)matrices.width;
    float *logits = memory_new((size_t)routing->experts, sizeof *logits);
    bool *chosen = memory_new((size_t)routing->experts, sizeof *chosen);
    double *shares = memory_new((size_t)routing->experts, sizeof *shares);
    float *values = memory_new(width, sizeof *values);
    if (!matrices.adds)
        memset(matrices.out, 0, rows * width * sizeof(float));
    for (size_t row = 0; row < (size_t)rows; row++) {
        const float *in = (const float *)matrices.in + row * width;
        float *out = (float *)matrices.out + row * width;
        backend->ops->linear(backend, 1,
                             (const float *)matrices.router_in + row * mixture->router->shape.inputs,
                             mixture->router, logits, DTYPE_FLOAT32);
        route(routing,
              host_backend_token_experts((struct host_backend *)backend, routing, matrices.tokens, row),
              logits, chosen, shares);
        for (int32_t expert = 0; expert < routing->experts; expert++) {
            if (!chosen[expert])
                continue;
            for (size_t i = 0; i < width; i++)
                values[i] = routing->scales_input ? (float)(shares[expert] * in[i]) : in[i];
            run_expert(backend, mixture, expert, values, matrices.width);
            for (size_t i = 0; i < width; i++) {
                double output =
                    (double)values[i] + (routing->down_biases ? routing->down_biases[expert * width + i] : 0);
                out[i] += (float)(routing->scales_input ? output : shares[expert] * output);
            }
        }
    }
    free(logits);
    free(chosen);
    free(shares);
    free(values);
}

void reference_add_mixture(struct ops *ops)
{
    ops->run_mixture = run_mixture;
}
