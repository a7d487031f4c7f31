/* A mixture of experts. Rows are grouped by expert, so each chosen expert's weights are read once. A row adds
 * its experts' outputs in the order of their numbers, whatever shares its batch. Every shard has the same
 * rows and so makes the same calls, as a collective `linear` requires. */
#include <math.h>

#include "kernels/cpu/tuned.h"

struct mixture_scratch {
    float *shares;   /* [rows, experts] the router's logits, then each expert's share, or NOT_CHOSEN */
    int32_t *chosen; /* [threads, per_token] */
    int32_t *rows;   /* [rows] that chose one expert */
    float *gathered; /* [rows, hidden] their inputs, then their outputs */
    float *gated;    /* [rows, width] */
};

#define NOT_CHOSEN (-1.0F)

void tuned_mixture_init(struct tuned *tuned)
{
    const struct backend_options *options = &tuned->host.options;
    size_t rows = (size_t)options->max_rows;
    if (options->mixtures.experts == 0)
        return;
    struct mixture_scratch scratch = {
        .shares = tuned_allocate(tuned, rows * options->mixtures.experts, sizeof(float)),
        .chosen =
            tuned_allocate(tuned, (size_t)tuned->threads * options->mixtures.per_token, sizeof(int32_t)),
        .rows = tuned_allocate(tuned, rows, sizeof(int32_t)),
        .gathered = tuned_allocate(tuned, rows * options->max_hidden_size, sizeof(float)),
        .gated = tuned_allocate(tuned, rows * options->mixtures.width, sizeof(float)),
    };
    tuned->mixture = tuned_allocate(tuned, 1, sizeof scratch);
    if (tuned->mixture)
        *tuned->mixture = scratch;
}

/* chosen[per_token] = the largest logits' experts, best first, the lower number on a tie. */
static void choose(struct expert_routing routing, const float *logits, int32_t *chosen)
{
    for (int32_t expert = 0; expert < routing.experts; expert++) {
        int32_t place = MIN(expert, routing.per_token);
        for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; place--)
            if (place < routing.per_token)
                chosen[place] = chosen[place - 1];
        if (place < routing.per_token)
            chosen[place] = expert;
    }
}

static bool is_among(int32_t expert, const int32_t *chosen, int32_t count)
{
    for (int32_t i = 0; i < count; i++)
        if (chosen[i] == expert)
            return true;
    return false;
}

struct expert_job {
    const struct tuned *tuned;
    struct expert_routing routing;
    size_t hidden;
    const float *in;
    float *out;
    int32_t expert;
};

static void route_rows(void *argument, struct range rows, int32_t thread)
{
    const struct expert_job *job = argument;
    const struct tuned *tuned = job->tuned;
    struct expert_routing routing = job->routing;
    int32_t *chosen = tuned->mixture->chosen + (size_t)thread * routing.per_token;
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        float *values = tuned->mixture->shares + (size_t)row * routing.experts;
        choose(routing, values, chosen);
        float peak = values[chosen[0]];
        float total = 0;
        for (int32_t expert = 0; expert < routing.experts; expert++) {
            bool is_chosen = is_among(expert, chosen, routing.per_token);
            float weight = is_chosen || !routing.renormalize ? expf(values[expert] - peak) : 0;
            total += weight;
            values[expert] = is_chosen ? weight : NOT_CHOSEN;
        }
        for (int32_t i = 0; i < routing.per_token; i++)
            values[chosen[i]] /= total;
    }
}

static void gather_rows(void *argument, struct range places, int32_t thread)
{
    (void)thread;
    const struct expert_job *job = argument;
    const struct mixture_scratch *scratch = job->tuned->mixture;
    size_t hidden = job->hidden;
    for (int32_t i = places.first; i < places.first + places.count; i++)
        memcpy(scratch->gathered + i * hidden, job->in + scratch->rows[i] * hidden, hidden * sizeof(float));
}

static void add_outputs(void *argument, struct range places, int32_t thread)
{
    (void)thread;
    const struct expert_job *job = argument;
    const struct mixture_scratch *scratch = job->tuned->mixture;
    size_t hidden = job->hidden;
    for (int32_t i = places.first; i < places.first + places.count; i++) {
        float share = scratch->shares[(size_t)scratch->rows[i] * job->routing.experts + job->expert];
        float *restrict out = job->out + scratch->rows[i] * hidden;
        const float *restrict output = scratch->gathered + i * hidden;
        for (size_t column = 0; column < hidden; column++)
            out[column] += share * output[column];
    }
}

void tuned_mix_experts(struct backend *backend, int32_t rows, const void *in, const struct mixture *mixture,
                       float *out)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct mixture_scratch *scratch = tuned->mixture;
    struct expert_routing routing = mixture->routing;
    size_t hidden = (size_t)mixture->router->shape.inputs;
    struct expert_job job = {tuned, routing, hidden, in, out, 0};
    tuned_linear(backend, rows, in, mixture->router, scratch->shares, DTYPE_FLOAT32);
    tuned_for_rows(tuned, rows, (size_t)routing.experts * routing.per_token, route_rows, &job);
    memset(out, 0, rows * hidden * sizeof *out);

    for (; job.expert < routing.experts; job.expert++) {
        int32_t count = 0;
        for (int32_t row = 0; row < rows; row++)
            if (scratch->shares[(size_t)row * routing.experts + job.expert] != NOT_CHOSEN)
                scratch->rows[count++] = row;
        if (count == 0)
            continue;
        const struct expert *expert = &mixture->experts[job.expert];
        tuned_for_rows(tuned, count, hidden, gather_rows, &job);
        tuned_gated_linear(backend, count, scratch->gathered, expert->gate_up, scratch->gated);
        tuned_linear(backend, count, scratch->gated, expert->down, scratch->gathered, DTYPE_FLOAT32);
        tuned_for_rows(tuned, count, hidden, add_outputs, &job);
    }
}
