/* A mixture of experts. Rows are grouped by expert, so each chosen expert's weights are read once. A row adds
 * its experts' outputs in the order of their numbers, whatever shares its batch. Every shard has the same
 * rows and so makes the same calls, as a collective `linear` requires. */
#include "kernels/cpu/tuned.h"

/* A row's choice of its i-th expert is pick number row * per_token + i. */
struct mixture_scratch {
    float *logits;   /* [rows, experts] */
    float *ranks;    /* [threads, 2 * experts] */
    int32_t *chosen; /* [picks] the expert */
    float *shares;   /* [picks] */
    int32_t *ends;   /* [experts] of each expert's picks in `sorted` */
    int32_t *sorted; /* [picks] by expert */
    float *gathered; /* [rows, hidden] the inputs of one expert's picks, then their outputs */
    float *inner;    /* [rows, width] between an expert's two products; pairs come after that */
};

void tuned_mixture_init(struct tuned *tuned)
{
    const struct backend_options *options = &tuned->host.options;
    size_t rows = (size_t)options->max_rows;
    size_t experts = (size_t)options->mixtures.experts;
    size_t picks = rows * options->mixtures.per_token;
    if (experts == 0)
        return;
    struct mixture_scratch scratch = {
        .logits = tuned_allocate(tuned, rows * experts, sizeof(float)),
        .ranks = tuned_allocate(tuned, 2 * experts * tuned->threads, sizeof(float)),
        .chosen = tuned_allocate(tuned, picks, sizeof(int32_t)),
        .shares = tuned_allocate(tuned, picks, sizeof(float)),
        .ends = tuned_allocate(tuned, experts, sizeof(int32_t)),
        .sorted = tuned_allocate(tuned, picks, sizeof(int32_t)),
        .gathered = tuned_allocate(tuned, rows * options->max_hidden_size, sizeof(float)),
        .inner = tuned_allocate(tuned, rows * options->mixtures.width, sizeof(float)),
    };
    tuned->mixture = tuned_allocate(tuned, 1, sizeof scratch);
    if (tuned->mixture)
        *tuned->mixture = scratch;
}

struct expert_job {
    struct tuned *tuned;
    const struct expert_routing *routing;
    struct mixture_rows matrices;
    size_t expert;
    const int32_t *picks; /* of that expert */
    float *pairs;         /* [its picks, 2 * width] */
};

static void route_rows(void *argument, struct range rows, int32_t thread)
{
    const struct expert_job *job = argument;
    const struct mixture_scratch *scratch = job->tuned->mixture;
    size_t experts = (size_t)job->routing->experts;
    size_t per_token = (size_t)job->routing->per_token;
    for (int32_t row = rows.first; row < rows.first + rows.count; row++)
        tuned_route(
            job->tuned, job->routing,
            host_backend_token_experts(&job->tuned->host, job->routing, job->matrices.tokens, (size_t)row),
            scratch->logits + row * experts, scratch->ranks + 2 * experts * thread,
            scratch->chosen + row * per_token, scratch->shares + row * per_token);
}

static void sort_picks(const struct mixture_scratch *scratch, int32_t experts, int32_t picks)
{
    memset(scratch->ends, 0, experts * sizeof *scratch->ends);
    for (int32_t pick = 0; pick < picks; pick++)
        if (scratch->chosen[pick] != NO_EXPERT)
            scratch->ends[scratch->chosen[pick]]++;
    /* Each end starts where its expert does, and moves on as that expert's picks are placed. */
    for (int32_t expert = 0, first = 0; expert < experts; expert++) {
        int32_t count = scratch->ends[expert];
        scratch->ends[expert] = first;
        first += count;
    }
    for (int32_t pick = 0; pick < picks; pick++)
        if (scratch->chosen[pick] != NO_EXPERT)
            scratch->sorted[scratch->ends[scratch->chosen[pick]]++] = pick;
}

static void gather_rows(void *argument, struct range places, int32_t thread)
{
    (void)thread;
    const struct expert_job *job = argument;
    const struct mixture_scratch *scratch = job->tuned->mixture;
    size_t width = (size_t)job->matrices.width;
    for (int32_t i = places.first; i < places.first + places.count; i++) {
        float *row = scratch->gathered + i * width;
        float share = scratch->shares[job->picks[i]];
        memcpy(row, (const float *)job->matrices.in + job->picks[i] / job->routing->per_token * width,
               width * sizeof *row);
        for (size_t column = 0; job->routing->scales_input && column < width; column++)
            row[column] *= share;
    }
}

/* g * sigmoid(s * g) is silu(s * g) / s. */
static void gate_pairs(void *argument, struct range places, int32_t thread)
{
    const struct expert_job *job = argument;
    const struct cpu_kernels *kernels = job->tuned->kernels;
    struct expert_function function = job->routing->function;
    size_t width = (size_t)job->routing->width;
    float *restrict ups = tuned_spare_row(job->tuned, thread);
    for (int32_t i = places.first; i < places.first + places.count; i++) {
        float *restrict pairs = job->pairs + 2 * width * i;
        float *restrict gates = job->tuned->mixture->inner + width * i;
        if (job->routing->up_biases)
            kernels->add(pairs, job->routing->up_biases + 2 * width * job->expert, 2 * width);
        for (size_t column = 0; column < width; column++) {
            float gate = pairs[2 * column];
            float up = pairs[2 * column + 1];
            gates[column] = (gate > function.limit ? function.limit : gate) * function.steepness;
            up = up > function.limit ? function.limit : up;
            ups[column] = ((up < -function.limit ? -function.limit : up) + 1) / function.steepness;
        }
        kernels->gate(gates, gates, ups, width, ACTIVATION_SILU);
    }
}

static void run_expert(struct expert_job *job, const struct expert *expert, int32_t count)
{
    struct backend *backend = &job->tuned->host.base;
    const struct mixture_scratch *scratch = job->tuned->mixture;
    struct expert_function function = job->routing->function;
    int32_t width = job->routing->width;
    tuned_for_rows(job->tuned, count, (size_t)job->matrices.width, gather_rows, job);
    switch (function.form) {
    case EXPERT_GATED:
        tuned_gated_linear(backend, count, scratch->gathered, expert->gate_up, scratch->inner);
        break;
    case EXPERT_PLAIN:
        tuned_linear(backend, count, scratch->gathered, expert->gate_up, scratch->inner, DTYPE_FLOAT32);
        tuned_pointwise(
            backend, count, width, scratch->inner, DTYPE_FLOAT32,
            (struct pointwise){.function = POINTWISE_ACTIVATE, .activation = function.activation});
        break;
    case EXPERT_CLAMPED_PAIRS:
        job->pairs = scratch->inner + (size_t)count * width;
        tuned_linear(backend, count, scratch->gathered, expert->gate_up, job->pairs, DTYPE_FLOAT32);
        tuned_for_rows(job->tuned, count, 2 * (size_t)width, gate_pairs, job);
        break;
    }
    tuned_linear(backend, count, scratch->inner, expert->down, scratch->gathered, DTYPE_FLOAT32);
}

static void add_outputs(void *argument, struct range places, int32_t thread)
{
    (void)thread;
    const struct expert_job *job = argument;
    const struct expert_routing *routing = job->routing;
    const struct mixture_scratch *scratch = job->tuned->mixture;
    size_t width = (size_t)job->matrices.width;
    for (int32_t i = places.first; i < places.first + places.count; i++) {
        float share = routing->scales_input ? 1 : scratch->shares[job->picks[i]];
        float *restrict out = (float *)job->matrices.out + job->picks[i] / routing->per_token * width;
        float *restrict output = scratch->gathered + i * width;
        if (routing->down_biases)
            job->tuned->kernels->add(output, routing->down_biases + job->expert * width, width);
        for (size_t column = 0; column < width; column++)
            out[column] += share * output[column];
    }
}

void tuned_run_mixture(struct backend *backend, int32_t rows, const struct mixture *mixture,
                       struct mixture_rows matrices)
{
    struct tuned *tuned = (struct tuned *)backend;
    const struct mixture_scratch *scratch = tuned->mixture;
    const struct expert_routing *routing = &mixture->routing;
    size_t width = (size_t)matrices.width;
    struct expert_job job = {tuned, routing, .matrices = matrices};
    tuned_linear(backend, rows, matrices.router_in, mixture->router, scratch->logits, DTYPE_FLOAT32);
    tuned_for_rows(tuned, rows, (size_t)routing->experts * routing->per_token, route_rows, &job);
    sort_picks(scratch, routing->experts, rows * routing->per_token);
    if (!matrices.adds)
        memset(matrices.out, 0, rows * width * sizeof(float));

    for (int32_t first = 0; job.expert < (size_t)routing->experts; first = scratch->ends[job.expert++]) {
        const struct expert *expert = &mixture->experts[job.expert];
        int32_t count = scratch->ends[job.expert] - first;
        if (count == 0 || !(expert->down || routing->down_biases || tuned->host.grid_units))
            continue;
        job.picks = scratch->sorted + first;
        if (expert->down)
            run_expert(&job, expert, count);
        else
            host_backend_sum_nothing(&tuned->host, count * width, scratch->gathered);
        tuned_for_rows(tuned, count, width, add_outputs, &job);
    }
}
