#include "kernels/check/trial.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/cpu/host_backend.h"

/* A result may be off by this share of its own size plus the results' root mean square. That is eight
 * roundings to bfloat16: the check looks for faults, and leaves precision to the conformance suite. */
#define NARROW_TOLERANCE 0x1p-5
#define FLOAT32_TOLERANCE 0x1p-12
#define REFERENCE_MEMORY (256 * MIB)

int32_t trial_size_like(int32_t size, int32_t small)
{
    return size <= small ? size : small + size % 32;
}

struct team trial_team(int32_t heads)
{
    return (struct team){2, 0, {0, heads, 2 * heads}};
}

void trial_allow_team(const struct team *team, struct backend_options *small)
{
    if (!team_divides(team))
        return;
    small->team_shards = trial_team(1).size;
    small->compute.deterministic = false;
}

/* As an all-gather and as an all-to-all. */
static void echo(struct collectives *team, const void *sent, void *received, size_t bytes)
{
    for (size_t member = 0; member < (size_t)team->count; member++)
        memmove((char *)received + member * bytes, sent, bytes);
}

void trial_set_up(struct trial_setup *setup, const struct backend_options *model,
                  const struct trial_case *tried, const void *detail)
{
    setup->alone = collectives_alone();
    setup->team = (struct collectives){.count = trial_team(1).size, .all_gather = echo, .all_to_all = echo};
    setup->alone.team = &setup->team;
    setup->alone.seat = model->collectives->seat;
    setup->alone.host_memory = REFERENCE_MEMORY;
    /* With a remainder like the model's, and for more than one block of a sampler. */
    setup->vocabulary = (struct range){0, 2112 + model->vocabulary[model->collectives->rank].count % 32};
    struct compute_settings compute = model->compute;
    if (compute.dtype == DTYPE_AUTO)
        compute.dtype = model->checkpoint_dtype;
    compute.enforce_eager = true;
    compute.gpu_memory_utilization = 1;
    compute.step_timeout = 0;
    setup->options = (struct backend_options){
        .collectives = &setup->alone,
        .compute = compute,
        .checkpoint_dtype = compute.dtype,
        .quantized = model->quantized,
        .threads = 1,
        .start_timeout = model->start_timeout,
        .max_rows = TRIAL_ROWS,
        .max_slots = TRIAL_SLOTS,
        .max_context = TRIAL_ROWS,
        .max_hidden_size = trial_size_like(model->max_hidden_size, 32),
        .max_linear_inputs = 512,
        .max_linear_outputs = 512,
        .vocabulary = &setup->vocabulary,
    };
    if (tried->choose_options)
        tried->choose_options(model, detail, &setup->options);
}

static bool agree(const struct trial *got, const struct trial *wanted, struct error *error)
{
    CHECK(got->results.count == wanted->results.count && got->tokens.count == wanted->tokens.count);
    for (size_t i = 0; i < wanted->tokens.count; i++)
        if (got->tokens.items[i] != wanted->tokens.items[i])
            return FAIL(error, "it gave token %d, where the scalar reference gives %d", got->tokens.items[i],
                        wanted->tokens.items[i]);

    size_t count = wanted->results.count;
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += (double)wanted->results.items[i] * wanted->results.items[i];
    bool is_wide = got->is_all_float32 || got->backend->activation_dtype == DTYPE_FLOAT32;
    for (size_t i = 0; i < count; i++) {
        double expected = wanted->results.items[i];
        double size = fabs(expected) + sqrt(squares / (double)count);
        if (!(fabs(got->results.items[i] - expected) <=
              size * (is_wide ? FLOAT32_TOLERANCE : NARROW_TOLERANCE)))
            return FAIL(error, "result %zu of %zu was %g, where the scalar reference gives %g", i, count,
                        got->results.items[i], expected);
    }
    return true;
}

bool trial_compare(const struct trial_setup *setup, struct backend *subject, const struct trial_case *tried,
                   const void *detail, struct error *error)
{
    struct backend *reference = reference_backend_create(&setup->options);
    struct trial sides[] = {{subject, subject->ops, &setup->options, .detail = detail},
                            {reference, reference->ops, &setup->options, .detail = detail}};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(sides); i++) {
        tried->run(&sides[i]);
        ok = !sides[i].failed || FAIL(error, "%s", sides[i].failure.message);
    }
    ok = ok && agree(&sides[0], &sides[1], error);
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        free(sides[i].results.items);
        free(sides[i].tokens.items);
    }
    reference->ops->destroy(reference);
    return ok;
}

uint32_t trial_draw(struct trial *trial, uint32_t below)
{
    return (uint32_t)(random_at(1, trial->drawn++) % below);
}

void trial_fill(struct trial *trial, void *host, enum dtype dtype, size_t count, float scale)
{
    for (size_t i = 0; i < count; i++)
        dtype_store(host, dtype, i, ((float)trial_draw(trial, 17) - 8) / 8 * scale);
}

void *trial_require(struct trial *trial, void *allocated)
{
    if (!allocated && !trial->failed)
        error_format(&trial->failure, "%s has no room left for the check; free some memory",
                     trial->backend->device);
    trial->failed |= !allocated;
    return trial->failed ? NULL : allocated;
}

void *trial_upload(struct trial *trial, const void *host, size_t bytes)
{
    void *device = trial_require(trial, trial->ops->allocate(trial->backend, bytes));
    if (device)
        trial->ops->upload(trial->backend, device, host, bytes);
    return device;
}

void *trial_array(struct trial *trial, size_t count, enum dtype dtype, float scale)
{
    void *host = memory_new(count, dtype_size(dtype));
    trial_fill(trial, host, dtype, count, scale);
    void *device = trial_upload(trial, host, count * dtype_size(dtype));
    free(host);
    return device;
}

struct weight *trial_weight(struct trial *trial, struct weight_shape shape, float scale)
{
    struct weight *weight = trial_require(trial, trial->ops->weight_create(trial->backend, shape));
    size_t count = (size_t)shape.outputs * (size_t)shape.inputs;
    float *values = memory_new(count, sizeof *values);
    trial_fill(trial, values, DTYPE_FLOAT32, count, scale);
    if (weight)
        trial->ops->weight_write(trial->backend, weight, (struct range){0, shape.outputs}, values,
                                 DTYPE_FLOAT32);
    free(values);
    return weight;
}

void trial_step(struct trial *trial, struct batch batch, forward_function forward, void *context)
{
    int32_t counting[TRIAL_ROWS];
    int32_t positions[TRIAL_ROWS];
    int32_t kv_rows[TRIAL_ROWS];
    for (int32_t i = 0; i < TRIAL_ROWS; i++)
        counting[i] = i;
    batch.tokens = batch.tokens ? batch.tokens : counting;
    batch.pages = batch.pages ? batch.pages : counting;
    batch.page_count = TRIAL_ROWS / KV_PAGE_TOKENS;
    batch.positions = positions;
    batch.kv_rows = kv_rows;
    for (const struct batch_run *run = batch.runs; run < batch.runs + batch.run_count; run++) {
        CHECK(run->first_row == batch.row_count && run->first_row + run->row_count <= TRIAL_ROWS);
        for (int32_t position = run->first_position; position < run->first_position + run->row_count;
             position++) {
            positions[batch.row_count] = position;
            kv_rows[batch.row_count++] =
                batch.pages[position / KV_PAGE_TOKENS] * KV_PAGE_TOKENS + position % KV_PAGE_TOKENS;
        }
    }
    if (trial->failed)
        return;
    trial->ops->submit(trial->backend, &batch, forward, context);
    trial->failed = trial->ops->collect(trial->backend, true, trial->samples, &trial->failure) != STEP_DONE;
}

void trial_step_rows(struct trial *trial, int32_t rows, forward_function forward, void *context)
{
    trial_step(trial, (struct batch){.run_count = 1, .runs = &(struct batch_run){.row_count = rows}}, forward,
               context);
}

void trial_record(struct trial *trial, const void *device, size_t count, enum dtype dtype)
{
    if (trial->failed)
        return;
    void *host = memory_new(count, dtype_size(dtype));
    trial->ops->download(trial->backend, host, device, count * dtype_size(dtype));
    ARRAY_RESERVE(&trial->results, trial->results.count + count + 1);
    dtype_convert(trial->results.items + trial->results.count, DTYPE_FLOAT32, host, dtype, count);
    trial->results.count += count;
    free(host);
}
