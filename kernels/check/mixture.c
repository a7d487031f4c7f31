/* The case of a mixture's routing, and of what surrounds its products. Its experts are small and in floats:
 * `trial_experts` has the model's weight formats. */
#include <stdlib.h>

#include "kernels/check/cases.h"

enum {
    MOST_ROUTED_EXPERTS = 512, /* the reference takes the square of this */
    DISTINCT_EXPERTS = 5,
    ROUTER_INPUTS = 64,
    TABLED_TOKENS = 30,
};

static struct expert_routing routing_like(const struct mixture_example *example)
{
    struct expert_routing routing = example->routing;
    int32_t groups = MAX(routing.groups, 1);
    routing.experts = MIN(routing.experts, MAX(MOST_ROUTED_EXPERTS / groups, routing.per_token) * groups);
    routing.width = trial_size_like(routing.width, 128); /* with fewer, rows differ much in size */
    return routing;
}

static void allow_mixture(const struct backend_options *model, const void *detail,
                          struct backend_options *small)
{
    (void)model;
    const struct mixture_example *example = detail;
    small->mixtures = mixture_limits_with(small->mixtures, routing_like(example));
    small->max_hidden_size = trial_size_like(example->width, 32);
}

struct mixture_call {
    struct trial *trial;
    struct mixture *mixture;
    struct mixture_rows matrices;
};

static void mix(void *context, const struct batch *batch)
{
    const struct mixture_call *call = context;
    struct mixture_rows matrices = call->matrices;
    matrices.tokens = batch->tokens;
    call->trial->ops->run_mixture(call->trial->backend, batch->row_count, call->mixture, matrices);
}

/* Replaces a vector of the model's, if it has one. */
static void draw_vector(struct trial *trial, const float **vector, size_t count, float scale)
{
    if (*vector)
        *vector = trial_array(trial, count, DTYPE_FLOAT32, scale);
}

/* Some rows' tokens lie past it. */
static void draw_token_table(struct trial *trial, struct expert_routing *routing)
{
    size_t count = (size_t)TABLED_TOKENS * (size_t)routing->per_token;
    float *table = memory_new(count, sizeof *table);
    for (size_t i = 0; i < count; i++)
        table[i] = (float)trial_draw(trial, (uint32_t)routing->experts);
    routing->token_experts = trial_upload(trial, table, count * sizeof *table);
    routing->tabled_tokens = TABLED_TOKENS;
    free(table);
}

/* Logits are exact in any order of sums, and rank biases are whole numbers, which leave no near ties among
 * the sigmoids. So every back end must choose alike. */
static struct mixture *make_mixture(struct trial *trial, int32_t width)
{
    const struct mixture_example *example = trial->detail;
    struct expert_routing routing = routing_like(example);
    size_t count = (size_t)routing.experts;
    draw_vector(trial, &routing.logit_biases, count, 1);
    draw_vector(trial, &routing.rank_biases, count, 8);
    draw_vector(trial, &routing.expert_factors, count, 1);
    draw_vector(trial, &routing.up_biases, 2 * count * (size_t)routing.width, 1);
    draw_vector(trial, &routing.down_biases, count * (size_t)width, 0.25F);
    if (routing.token_experts)
        draw_token_table(trial, &routing);
    routing.function.limit = MIN(routing.function.limit, 1); /* which these small sums reach */

    struct weight *router = trial_weight(
        trial, (struct weight_shape){.outputs = routing.experts, .inputs = ROUTER_INPUTS}, 0.25F);
    struct weight_shape up = {.outputs = (routing.function.form == EXPERT_PLAIN ? 1 : 2) * routing.width,
                              .inputs = width,
                              .gated = routing.function.form == EXPERT_GATED,
                              .activation = routing.function.activation,
                              .gate_limit = MIN(example->gate_limit, 1)};
    struct expert distinct[DISTINCT_EXPERTS];
    for (size_t i = 0; i < DISTINCT_EXPERTS; i++) {
        distinct[i].gate_up = trial_weight(trial, up, 0.5F);
        distinct[i].down =
            trial_weight(trial, (struct weight_shape){.outputs = width, .inputs = routing.width}, 0.25F);
    }
    struct expert *experts = memory_new(count, sizeof *experts);
    size_t lacking = example->lacks_experts ? count / 4 : 0; /* at each end */
    for (size_t i = lacking; i < count - lacking; i++)
        experts[i] = distinct[i % DISTINCT_EXPERTS];
    struct mixture *mixture =
        trial->failed ? NULL : trial->ops->mixture_create(trial->backend, routing, router, experts);
    free(experts);
    return trial_require(trial, mixture);
}

/* Few rows, which one block may route, into a sum; and more than that, into the activation type. */
static void run_routing(struct trial *trial)
{
    enum dtype dtype = trial->backend->activation_dtype;
    int32_t width = trial->options->max_hidden_size;
    struct mixture_call call = {trial, .mixture = make_mixture(trial, width)};
    for (int32_t rows = 3; rows <= 33; rows += 30) {
        size_t count = (size_t)rows * (size_t)width;
        call.matrices = (struct mixture_rows){
            .width = width, .out_dtype = rows == 3 ? DTYPE_FLOAT32 : dtype, .adds = rows == 3};
        call.matrices.router_in = trial_array(trial, (size_t)rows * ROUTER_INPUTS, dtype, 1);
        call.matrices.in = trial_array(trial, count, dtype, 1);
        call.matrices.out = trial_array(trial, count, call.matrices.out_dtype, 0.25F);
        trial_step_rows(trial, rows, mix, &call);
        trial_record(trial, call.matrices.out, count, call.matrices.out_dtype);
    }
}

const struct trial_case trial_routing = {allow_mixture, run_routing};
