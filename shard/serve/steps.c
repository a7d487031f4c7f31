#include "shard/serve/steps.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/link/socket.h"
#include "shard/serve/adapter_loader.h"
#include "shard/serve/coordinates.h"
#include "shard/serve/drafts.h"
#include "shard/serve/pooling.h"
#include "shard/serve/slots.h"
#include "shard/serve/supply.h"

/* What a step will return. One of the two is 0. */
struct result_counts {
    int32_t samples;
    int32_t vectors;
};

struct steps {
    struct shard_link *link;
    struct collectives *stage;
    struct model *model;
    const struct kv_cache *cache;
    const struct kv_cache *drafter_cache;
    struct slots *slots;
    struct drafts *drafts; /* NULL on a shard without a drafter */
    struct pooling_input pooling;
    int32_t *coordinates;            /* [rows, axes]; NULL without M-RoPE */
    struct adapter_loader *adapters; /* NULL without any */
    struct offload *offload;         /* NULL without any */
    struct plan plan;
    struct buffer out;
    struct sample *samples;              /* [draws] */
    struct result_counts *result_counts; /* [the back end's max_steps] by plan number */
    uint64_t submitted;                  /* plans so far; they are numbered from 0 */
    uint64_t collected;
};

static bool is_leader(const struct steps *steps)
{
    return steps->stage->rank == 0;
}

static void send_frame(struct steps *steps)
{
    link_end_frame(&steps->out, 0);
    monitor_send(steps->link->monitor, &steps->out);
    buffer_truncate(&steps->out, 0);
}

static void submit_step(struct steps *steps)
{
    struct model *model = steps->model;
    struct backend *backend = model->backend;
    struct batch batch = *slots_apply(steps->slots, &steps->plan);
    pooling_input_apply(&steps->pooling, &steps->plan, &batch);
    coordinates_apply(steps->coordinates, &steps->plan, &batch);
    if (!model->slice->partition.samples)
        batch.draw_count = 0;
    steps->result_counts[steps->submitted++ % backend->max_steps] =
        (struct result_counts){steps->plan.defers_draws ? 0 : batch.draw_count, batch.vector_count};
    offload_before_plan(steps->offload, &steps->plan);
    kv_cache_copy(steps->cache, backend, steps->plan.copies.items, (int32_t)steps->plan.copies.count);
    if (steps->drafts)
        kv_cache_copy(steps->drafter_cache, backend, steps->plan.copies.items,
                      (int32_t)steps->plan.copies.count);
    state_pool_copy(&steps->cache->states, backend, steps->plan.state_copies.items,
                    steps->plan.state_copies.count);
    adapter_loader_install(steps->adapters);
    backend->ops->submit(backend, &batch, model_forward, model);
    shard_link_report_times(steps->link, steps->stage);
}

/* Answers the oldest plan that has no answer yet. */
static void send_result(struct steps *steps, struct result_counts counts)
{
    struct backend *backend = steps->model->backend;
    size_t vector_bytes = sizeof(float) * steps->model->slice->ending.spec.vector_width;
    struct link_result result = {steps->collected, (uint64_t)counts.samples};
    steps->collected++;
    if (is_leader(steps) && steps->model->slice->partition.samples) {
        link_begin_frame(&steps->out, LINK_RESULT);
        buffer_append(&steps->out, &result, sizeof result);
        for (uint64_t i = 0; i < result.sample_count; i++)
            link_write_sample(&steps->out, &steps->samples[i]);
        if (counts.vectors > 0)
            buffer_append(&steps->out, backend->vectors, counts.vectors * vector_bytes);
        send_frame(steps);
    }
}

/* A device that has failed ends the process. */
static void fail(const struct steps *steps, const struct error *error)
{
    monitor_send_failure(steps->link->monitor, error);
    _exit(EXIT_FAILURE);
}

/* False if the oldest step still runs. */
static bool collect_result(struct steps *steps, bool wait)
{
    struct backend *backend = steps->model->backend;
    struct error error;
    enum step_state state = backend->ops->collect(backend, wait, steps->samples, &error);
    if (state == STEP_FAILED)
        fail(steps, &error);
    if (state == STEP_DONE)
        send_result(steps, steps->result_counts[steps->collected % backend->max_steps]);
    return state == STEP_DONE;
}

static void collect_all(struct steps *steps)
{
    while (steps->collected < steps->submitted)
        collect_result(steps, true);
}

static void run_drafts(struct steps *steps)
{
    collect_all(steps);
    struct error error;
    int32_t samples = steps->drafts ? drafts_run(steps->drafts, &steps->plan, steps->samples, &error) : 0;
    if (samples < 0)
        fail(steps, &error);
    steps->submitted++;
    send_result(steps, (struct result_counts){.samples = samples});
}

static void take_plan(struct steps *steps)
{
    const struct buffer *in = &steps->link->in;
    CHECK(plan_read(&steps->plan, (struct link_reader){in->data, in->length}) &&
          steps->plan.number == steps->submitted);
    (steps->plan.drafts.count > 0 ? run_drafts : submit_step)(steps);
}

/* Collects results until the next plan should be taken. While the device works, the stage's first shard polls
 * both the device and the link, so that results are sent and plans are queued without delay. */
static void make_room(struct steps *steps)
{
    uint64_t most = (uint64_t)steps->model->backend->max_steps;
    while (steps->collected < steps->submitted) {
        bool full = steps->submitted - steps->collected == most;
        if (!full && (!is_leader(steps) || link_is_readable(steps->link->socket)))
            break;
        if (!collect_result(steps, full))
            sched_yield();
    }
}

enum link_frame steps_run(struct steps *steps)
{
    for (;;) {
        make_room(steps);
        enum link_frame frame = shard_link_receive(steps->link, steps->stage);
        if (frame == LINK_ORDER)
            collect_all(steps);
        if (frame == LINK_PLAN)
            take_plan(steps);
        else if (frame == LINK_ATTACHMENT)
            supply_take(steps->model, (struct link_reader){steps->link->in.data, steps->link->in.length});
        else if (frame == LINK_LOAD_ADAPTER)
            adapter_loader_queue(steps->adapters,
                                 (struct link_reader){steps->link->in.data, steps->link->in.length});
        else if (!offload_take(steps->offload, frame,
                               (struct link_reader){steps->link->in.data, steps->link->in.length}))
            return frame;
    }
}

static void send_answer(void *monitor, const struct buffer *frames)
{
    monitor_send(monitor, frames);
}

struct steps *steps_start(struct shard_link *link, struct started *started, const struct link_setup *setup,
                          struct collectives *stage)
{
    int32_t slots = setup->options.max_sequences;
    struct link_ready most = started->limits;
    most.max_rows = started->model.limits.rows[ROW_PER_TOKEN];
    struct steps steps = {
        .link = link,
        .stage = stage,
        .model = &started->model,
        .cache = &started->cache,
        .drafter_cache = &started->drafter.cache,
        .pooling = pooling_input_create(&started->config, most.max_rows),
        .slots = slots_create(slots, &most, setup->model.vocabulary_size, setup->options.max_loras),
        .adapters = adapter_loader_start(started, &setup->options, link->monitor),
        .offload = started->offload,
        .samples = memory_new((size_t)most.max_draws, sizeof(struct sample)),
        .result_counts = memory_new((size_t)started->model.backend->max_steps, sizeof(struct result_counts)),
    };
    if (started->drafter.slice)
        steps.drafts = drafts_create(&started->drafter.model, steps.slots, &most, SAMPLING_NO_LOGPROBS);
    if (model_config_has_coordinates(&started->config))
        steps.coordinates = memory_new((size_t)most.max_rows * COORDINATE_AXES, sizeof *steps.coordinates);
    shard_link_report_times(link, stage);
    link_begin_frame(&steps.out, LINK_READY);
    buffer_append(&steps.out, &started->limits, sizeof started->limits);
    buffer_append(&steps.out, &started->report, sizeof started->report);
    send_frame(&steps);

    offload_start(steps.offload, (struct offload_answers){send_answer, link->monitor});
    return memory_duplicate(&steps, 1, sizeof steps);
}

void steps_stop(struct steps *steps)
{
    if (!steps)
        return;
    offload_stop(steps->offload);
    adapter_loader_stop(steps->adapters);
    drafts_destroy(steps->drafts);
    slots_destroy(steps->slots);
    pooling_input_free(&steps->pooling);
    plan_free(&steps->plan);
    buffer_free(&steps->out);
    free(steps->coordinates);
    free(steps->samples);
    free(steps->result_counts);
    free(steps);
}
