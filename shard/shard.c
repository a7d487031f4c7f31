/* Rank 0 reads each frame from the link and broadcasts it. All shards then do the same, and rank 0 answers.
 */
#include "shard/shard.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/host/group.h"
#include "comm/link/socket.h"
#include "common/clock.h"
#include "common/log.h"
#include "shard/slots.h"
#include "shard/start.h"

/* A broadcast's first part carries its length and this much of it, so that most plans take one round. */
#define FIRST_PART_BYTES 1020

struct shard {
    struct collectives *collectives;
    int link;
    struct buffer in;
    struct buffer out;
    struct started started;
    struct slots *slots;
    struct plan plan;
    struct sample *samples; /* [slots] */
    int32_t *draw_counts;   /* [the back end's max_steps] by plan number */
    uint64_t submitted;     /* plans so far; they are numbered from 0 */
    uint64_t collected;
    struct link_times *times; /* [shards] */
    double ready_at;
    double waited;
    double collectives_at_ready;
};

static bool is_leader(const struct shard *shard)
{
    return shard->collectives->rank == 0;
}

/* Brings the coordinator's next frame into `in` on every shard. False once the link is closed. */
static bool share_frame(struct shard *shard, enum link_frame frame)
{
    struct {
        int32_t length;
        char bytes[FIRST_PART_BYTES];
    } first = {.length = -1};
    if (is_leader(shard) && link_receive(shard->link, frame, &shard->in)) {
        first.length = (int32_t)shard->in.length;
        memcpy(first.bytes, shard->in.data, MIN(shard->in.length, sizeof first.bytes));
    }
    shard->collectives->broadcast(shard->collectives, &first, sizeof first);
    if (first.length < 0)
        return false;

    size_t length = (size_t)first.length;
    if (!is_leader(shard)) {
        buffer_truncate(&shard->in, 0);
        memcpy(buffer_extend(&shard->in, length), first.bytes, MIN(length, sizeof first.bytes));
    }
    if (length > sizeof first.bytes)
        shard->collectives->broadcast(shard->collectives, shard->in.data + sizeof first.bytes,
                                      length - sizeof first.bytes);
    return true;
}

/* A send to a closed link is ignored: the next read finds it closed, and tells the other shards. */
static void send_frame(struct shard *shard)
{
    link_end_frame(&shard->out, 0);
    if (is_leader(shard))
        link_send(shard->link, &shard->out);
    buffer_truncate(&shard->out, 0);
}

static void send_failure(const struct shard *shard, const struct error *error)
{
    if (is_leader(shard))
        link_send_frame(shard->link, LINK_FAILURE, error->message, strlen(error->message));
}

static void send_ready(struct shard *shard)
{
    struct collectives *collectives = shard->collectives;
    link_begin_frame(&shard->out, LINK_READY);
    buffer_append(&shard->out, &shard->started.limits, sizeof shard->started.limits);
    collectives->all_gather(collectives, &shard->started.report,
                            buffer_extend(&shard->out, collectives->count * sizeof(struct link_shard)),
                            sizeof(struct link_shard));
    send_frame(shard);
}

static void gather_times(struct shard *shard)
{
    struct link_times mine = {.collectives =
                                  group_collective_seconds(shard->collectives) - shard->collectives_at_ready,
                              .waiting = shard->waited};
    mine.compute = clock_seconds() - shard->ready_at - mine.collectives - mine.waiting;
    shard->collectives->all_gather(shard->collectives, &mine, shard->times, sizeof mine);
}

static void submit_plan(struct shard *shard)
{
    struct decoder *model = &shard->started.model;
    CHECK(plan_read(&shard->plan, (struct link_reader){shard->in.data, shard->in.length}) &&
          shard->plan.number == shard->submitted);
    const struct batch *batch = slots_apply(shard->slots, &shard->plan);
    shard->draw_counts[shard->submitted++ % model->backend->max_steps] = batch->draw_count;
    model->backend->ops->submit(model->backend, batch, decoder_forward, model);
    gather_times(shard);
}

static enum step_state collect_result(struct shard *shard, bool wait, struct error *error)
{
    struct backend *backend = shard->started.model.backend;
    enum step_state state = backend->ops->collect(backend, wait, shard->samples, error);
    if (state != STEP_DONE)
        return state;
    struct link_result result = {shard->collected,
                                 (uint32_t)shard->draw_counts[shard->collected % backend->max_steps],
                                 (uint32_t)shard->collectives->count};
    shard->collected++;
    if (is_leader(shard)) {
        link_begin_frame(&shard->out, LINK_RESULT);
        buffer_append(&shard->out, &result, sizeof result);
        buffer_append(&shard->out, shard->times, result.shard_count * sizeof *shard->times);
        for (uint32_t i = 0; i < result.sample_count; i++)
            link_write_sample(&shard->out, &shard->samples[i]);
        send_frame(shard);
    }
    return state;
}

/* Collects results until the next plan should be taken. While a device works, the leader watches both it and
 * the link, so that a result leaves at once and a plan is queued at once. */
static bool make_room(struct shard *shard, struct error *error)
{
    uint64_t most = (uint64_t)shard->started.model.backend->max_steps;
    while (shard->collected < shard->submitted) {
        bool full = shard->submitted - shard->collected == most;
        if (!full && (!is_leader(shard) || link_is_readable(shard->link)))
            break;
        enum step_state state = collect_result(shard, full, error);
        if (state == STEP_FAILED)
            return false;
        if (state == STEP_RUNNING)
            sched_yield();
    }
    return true;
}

static void serve(struct shard *shard, const struct link_setup *setup)
{
    int32_t slots = setup->options.max_sequences;
    shard->slots = slots_create(slots, &shard->started.limits, setup->model.vocabulary_size);
    shard->samples = memory_new((size_t)slots, sizeof *shard->samples);
    shard->draw_counts =
        memory_new((size_t)shard->started.model.backend->max_steps, sizeof *shard->draw_counts);
    shard->times = memory_new((size_t)shard->collectives->count, sizeof *shard->times);
    send_ready(shard);
    shard->ready_at = clock_seconds();
    shard->collectives_at_ready = group_collective_seconds(shard->collectives);

    for (;;) {
        struct error error;
        if (!make_room(shard, &error)) {
            /* The others may be inside a collective that will never end. Leaving makes mpirun end them. */
            error_prefix(&error, "shard %d on %s", shard->collectives->rank, shard->started.report.host);
            send_failure(shard, &error);
            if (!is_leader(shard))
                log_error("%s", error.message);
            _exit(EXIT_FAILURE);
        }
        double idle_from = clock_seconds();
        if (!share_frame(shard, LINK_PLAN))
            break;
        shard->waited += clock_seconds() - idle_from;
        submit_plan(shard);
    }
    slots_destroy(shard->slots);
    plan_free(&shard->plan);
    free(shard->samples);
    free(shard->draw_counts);
    free(shard->times);
}

bool shard_run(int link_socket, const char *link_address)
{
    struct shard shard = {.collectives = group_join(), .link = link_socket};
    struct error error;
    bool linked = true;
    if (is_leader(&shard)) {
        if (shard.link < 0)
            shard.link = link_connect(link_address, &error);
        linked = shard.link >= 0;
        if (!linked)
            log_error("%s", error.message);
        struct link_hello hello = link_hello(shard.collectives->count);
        link_send_frame(shard.link, LINK_HELLO, &hello, sizeof hello);
    }

    if (share_frame(&shard, LINK_SETUP)) {
        struct link_setup setup;
        CHECK(link_read(&(struct link_reader){shard.in.data, shard.in.length}, &setup, sizeof setup));
        setup.options.layout = layout_even(shard.collectives->count, 1);
        if (!setup.options.mpi_collectives)
            group_use_shared_memory(shard.collectives);
        if (start_model(&shard.started, &setup, shard.collectives, &error))
            serve(&shard, &setup);
        else
            send_failure(&shard, &error);
        start_undo(&shard.started);
    }
    buffer_free(&shard.in);
    buffer_free(&shard.out);
    group_leave(shard.collectives);
    return linked;
}
