#include "kernels/cpu/reference.h"

#include <stdio.h>
#include <stdlib.h>

#include "kernels/cpu/host_lora.h"

static void destroy(struct backend *backend)
{
    struct reference *reference = (struct reference *)backend;
    free(reference->scores);
    free(reference->lows);
    reference_sampler_free(&reference->sampler);
    host_backend_destroy(backend);
}

static void sample(struct backend *backend, const struct batch *batch, const float *logits)
{
    reference_sampler_draw(&((struct reference *)backend)->sampler, batch, logits);
}

static void for_rows(struct backend *backend, int32_t rows, size_t width,
                     void (*function)(void *job, struct range rows, int32_t thread), void *job)
{
    (void)backend, (void)width;
    function(job, (struct range){0, rows}, 0);
}

static const struct host_hooks hooks = {.for_rows = for_rows,
                                        .find_page = reference_find_page,
                                        .attend_to_pages = reference_attend_to_pages,
                                        .rank_entries = reference_rank_entries,
                                        .attend_to_entries = reference_attend_to_entries};

struct backend *reference_backend_create(const struct backend_options *options)
{
    struct reference *reference = memory_new(1, sizeof *reference);
    host_backend_init(&reference->host, options);
    reference->scores =
        memory_new((size_t)MAX(options->max_context, options->whole_runs.rows), sizeof *reference->scores);
    reference->lows = memory_new(options->max_rows * host_lows_stride(&reference->host), sizeof(float));
    reference_sampler_init(&reference->sampler, &reference->host);

    reference->ops = (struct ops){HOST_BACKEND_OPS, .destroy = destroy, .sample = sample};
    reference_add_attention(&reference->ops);
    reference_add_entries(&reference->ops);
    reference_add_mixture(&reference->ops);
    reference_add_products(&reference->ops);
    reference_add_recurrence(&reference->ops);
    reference_add_rows(&reference->ops);
    reference_add_streams(&reference->ops);
    reference->host.hooks = &hooks;

    struct backend *backend = &reference->host.base;
    backend->ops = &reference->ops;
    snprintf(backend->description, sizeof backend->description, "scalar");
    return backend;
}
