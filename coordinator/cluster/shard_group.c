#include "coordinator/cluster/shard_group.h"

#include <event2/buffer.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
/* The time of several heartbeats. */
#define QUIET_SECONDS 1.0
/* The most that a link takes in one turn of the event loop. libevent's own 16 KiB is less than one token
 * mask. */
#define WRITE_BYTES ((size_t)1024 * 1024)

static bool malformed(const struct group_member *member, struct error *error)
{
    return FAIL(error, "shard %d on %s sent a malformed frame", member->identity.rank, member->identity.host);
}

static bool take_status(struct group_member *member, struct link_reader reader, struct error *error)
{
    struct link_status before = member->status;
    if (!link_read(&reader, &member->status, sizeof member->status))
        return malformed(member, error);
    member->status.phase_name[sizeof member->status.phase_name - 1] = '\0';
    if (member->status.activity != before.activity)
        member->group->idle_seconds = 0;
    if (member->status.phase != before.phase || member->phase_began_at == 0) {
        member->phase_began_at = clock_seconds();
        member->share_at_first = member->status.share_done;
    }
    return true;
}

#define END_TEXT(array) ((array)[sizeof(array) - 1] = '\0')

static bool end_texts(struct link_shard *report)
{
    END_TEXT(report->device);
    END_TEXT(report->description);
    END_TEXT(report->why_no_gpu);
    for (int i = 0; i < MAX_REPLACEMENTS; i++) {
        END_TEXT(report->replaced.items[i].variant);
        END_TEXT(report->replaced.items[i].replaced_by);
        END_TEXT(report->replaced.items[i].reason);
    }
    return report->dtype >= DTYPE_AUTO && report->dtype <= DTYPE_FP8 && report->replaced.count >= 0 &&
           report->replaced.count <= MAX_REPLACEMENTS;
}

static bool take_ready(struct group_member *member, struct link_reader reader, struct error *error)
{
    struct shard_group *group = member->group;
    struct link_shard *report = &member->report;
    if (group->state != GROUP_LOADING || member->ready ||
        !link_read(&reader, &group->limits, sizeof group->limits) ||
        !link_read(&reader, report, sizeof *report) || !end_texts(report))
        return malformed(member, error);
    member->ready = true;
    if (++group->arrived < group->count)
        return true;
    if (report->on_gpu && group->gpu_layout.stages != group->layout.stages) {
        group->stages_follow_hosts = true;
        group->layout = group->gpu_layout;
    }
    group->layout.team_shards = cache_groups_team(&group->limits.groups);
    group->state = GROUP_READY;
    group->was_ready = true;
    group->awaited = 0;
    group->idle_seconds = 0;
    return group->events.ready(group->events.context, error);
}

static bool take_result(struct group_member *member, struct link_reader reader, struct error *error)
{
    struct shard_group *group = member->group;
    struct link_result result;
    if (group->state != GROUP_READY || !link_read(&reader, &result, sizeof result))
        return malformed(member, error);
    ARRAY_RESERVE(&group->lists, reader.left / sizeof *group->lists.items + 1);
    struct token_logprob *top = group->lists.items;
    for (group->samples.count = 0; group->samples.count < result.sample_count;) {
        struct sample sample = {.top = top};
        if (!link_read_sample(&reader, &sample))
            return malformed(member, error);
        ARRAY_PUSH(&group->samples, sample);
        top += sample.top_count;
    }
    group->unanswered--;
    group->idle_seconds = 0;
    size_t value_count = reader.left / sizeof(float);
    ARRAY_RESERVE(&group->values, value_count + 1);
    link_read(&reader, group->values.items, value_count * sizeof(float));
    struct step_result step = {result.plan_number, group->samples.items, (int32_t)result.sample_count,
                               group->values.items, value_count};
    return group->events.result(group->events.context, &step) || malformed(member, error);
}

static bool take_adapter_answer(const struct group_member *member, struct link_reader reader,
                                struct error *error)
{
    struct shard_group *group = member->group;
    struct adapter_answer answer = {.member = member};
    if (group->state != GROUP_READY || !link_read(&reader, &answer.loaded, sizeof answer.loaded))
        return malformed(member, error);
    error_format(&answer.reason, "%.*s", (int)reader.left, reader.next);
    group->unanswered_loads--;
    group->load_seconds = 0;
    return group->events.adapter_answer(group->events.context, &answer) || malformed(member, error);
}

static bool take_order_done(const struct group_member *member, struct link_reader reader, struct error *error)
{
    struct shard_group *group = member->group;
    if (group->awaited == 0)
        return malformed(member, error);
    if (!group->refusal.message[0])
        error_format(&group->refusal, "%.*s", (int)reader.left, reader.next);
    if (--group->awaited > 0)
        return true;
    group->idle_seconds = 0;
    if (group->state == GROUP_LOADING)
        group->state = GROUP_IDLE;
    group->events.order_done(group->events.context,
                             group->refusal.message[0] ? group->refusal.message : NULL);
    return true;
}

/* Whether the frame answers work that was sent before an order to load or unload. */
static bool is_outdated(const struct shard_group *group, uint32_t frame)
{
    return group->state != GROUP_READY && group->awaited > 0 &&
           (frame == LINK_RESULT || frame == LINK_ADAPTER_LOADED || frame == LINK_OFFLOAD_FOUND);
}

static bool take_frame(struct group_member *member, uint32_t frame, struct link_reader reader,
                       struct error *error)
{
    if (is_outdated(member->group, frame))
        return true;
    switch (frame) {
    case LINK_STATUS:
        return take_status(member, reader, error);
    case LINK_READY:
        return take_ready(member, reader, error);
    case LINK_RESULT:
        return take_result(member, reader, error);
    case LINK_ADAPTER_LOADED:
        return take_adapter_answer(member, reader, error);
    case LINK_OFFLOAD_FOUND:
        return (member->group->state == GROUP_READY &&
                member->group->events.found(member->group->events.context, reader)) ||
               malformed(member, error);
    case LINK_ORDER_DONE:
        return take_order_done(member, reader, error);
    case LINK_FAILURE:
        error_format(error, "%.*s", (int)reader.left, reader.next);
        /* While loading, the shards agree on a message that already names the shard. */
        if (member->ready)
            error_prefix(error, "shard %d on %s", member->identity.rank, member->identity.host);
        return false;
    default:
        return malformed(member, error);
    }
}

static void on_readable(struct bufferevent *link, void *argument)
{
    struct group_member *member = argument;
    struct evbuffer *input = bufferevent_get_input(link);
    struct link_header header;
    struct error error;
    member->silent_seconds = 0;
    while (evbuffer_copyout(input, &header, sizeof header) == sizeof header) {
        size_t size = sizeof header + header.length;
        bool ok = header.length <= LINK_MAX_PAYLOAD || malformed(member, &error);
        if (ok && evbuffer_get_length(input) < size)
            return;
        const char *frame = ok ? (char *)evbuffer_pullup(input, (ssize_t)size) : NULL;
        if (!ok || !take_frame(member, header.frame,
                               (struct link_reader){frame + sizeof header, header.length}, &error)) {
            member->group->events.failed(member->group->events.context, error.message);
            return;
        }
        evbuffer_drain(input, size);
    }
}

static void on_closed(struct bufferevent *link, short events, void *argument)
{
    (void)link, (void)events;
    const struct group_member *member = argument;
    struct error error;
    error_format(&error, "shard %d on %s has exited%s", member->identity.rank, member->identity.host,
                 member->ready || member->group->state == GROUP_IDLE
                     ? "; it crashed or was killed"
                     : " while loading; it crashed or was killed, perhaps for want of memory");
    member->group->events.failed(member->group->events.context, error.message);
}

struct shard_group *shard_group_create(int32_t count, struct group_events events)
{
    struct shard_group *group = memory_new(1, sizeof *group);
    *group = (struct shard_group){
        .count = count, .members = memory_new((size_t)count, sizeof(struct group_member)), .events = events};
    return group;
}

void shard_group_destroy(struct shard_group *group, const char *reason)
{
    for (int32_t rank = 0; rank < group->count; rank++)
        if (group->members[rank].link)
            gate_dismiss(group->members[rank].link, reason);
    buffer_free(&group->out);
    free(group->samples.items);
    free(group->lists.items);
    free(group->values.items);
    free(group->members);
    free(group);
}

bool shard_group_add(struct shard_group *group, struct bufferevent *link,
                     const struct link_identity *identity)
{
    if (identity->count != group->count || identity->rank < 0 || identity->rank >= group->count ||
        group->members[identity->rank].link)
        return false;
    struct group_member *member = &group->members[identity->rank];
    *member = (struct group_member){.group = group, .link = link, .identity = *identity};
    bufferevent_setcb(link, on_readable, NULL, on_closed, member);
    bufferevent_set_max_single_write(link, WRITE_BYTES);
    group->idle_seconds = 0;
    if (++group->arrived == group->count)
        group->state = GROUP_GATHERED;
    return true;
}

void shard_group_load(struct shard_group *group, struct link_setup setup)
{
    group->state = setup.stays_idle ? GROUP_IDLE : GROUP_LOADING;
    group->arrived = 0;
    group->layout = setup.options.layout;
    group->gpu_layout = setup.gpu_layout;
    const struct link_trial *trials = setup.trials;
    size_t trial_bytes = setup.trial_count * sizeof *trials;
    struct link_header header = {(uint32_t)(sizeof setup + trial_bytes), LINK_SETUP};
    setup.trials = NULL;
    for (struct group_member *member = group->members; member < group->members + group->count; member++) {
        setup.seat = member->seat;
        bufferevent_write(member->link, &header, sizeof header);
        bufferevent_write(member->link, &setup, sizeof setup);
        if (trial_bytes > 0)
            bufferevent_write(member->link, trials, trial_bytes);
    }
}

void shard_group_order(struct shard_group *group, const struct link_order *order)
{
    struct link_header header = {sizeof *order, LINK_ORDER};
    bool clears = order->kind == ORDER_LOAD || order->kind == ORDER_UNLOAD;
    for (struct group_member *member = group->members; member < group->members + group->count; member++) {
        bufferevent_write(member->link, &header, sizeof header);
        bufferevent_write(member->link, order, sizeof *order);
        member->ready &= !clears;
    }
    if (order->kind == ORDER_FORGET)
        return;
    CHECK(!shard_group_is_busy(group));
    group->awaited = group->count;
    group->refusal.message[0] = '\0';
    group->idle_seconds = 0;
    if (!clears)
        return;
    group->state = order->kind == ORDER_LOAD ? GROUP_LOADING : GROUP_IDLE;
    group->arrived = 0;
    group->unanswered = group->unanswered_loads = 0;
    group->load_seconds = 0;
}

static void send_attachment(struct bufferevent *link, const struct plan_delivery *delivery)
{
    struct link_header header = {(uint32_t)(sizeof delivery->header + delivery->size), LINK_ATTACHMENT};
    bufferevent_write(link, &header, sizeof header);
    bufferevent_write(link, &delivery->header, sizeof delivery->header);
    bufferevent_write(link, delivery->data, delivery->size);
}

void shard_group_send_frames(const struct shard_group *group, struct buffer *frames)
{
    for (int32_t rank = 0; frames->length > 0 && rank < group->count; rank += group->layout.tensor_shards)
        bufferevent_write(group->members[rank].link, frames->data, frames->length);
    buffer_truncate(frames, 0);
}

void shard_group_send(struct shard_group *group, const struct plan *plan)
{
    for (size_t i = 0; i < plan->deliveries.count; i++)
        send_attachment(group->members[0].link, &plan->deliveries.items[i]);
    plan_write(plan, &group->out);
    shard_group_send_frames(group, &group->out);
    group->unanswered++;
}

void shard_group_load_adapter(struct shard_group *group, const struct link_adapter *order)
{
    size_t start = link_begin_frame(&group->out, LINK_LOAD_ADAPTER);
    buffer_append(&group->out, order, sizeof *order);
    link_end_frame(&group->out, start);
    shard_group_send_frames(group, &group->out);
    group->unanswered_loads += group->count;
}

static const struct group_member *most_silent(const struct shard_group *group)
{
    const struct group_member *found = group->members;
    for (const struct group_member *member = found; member < group->members + group->count; member++)
        found = member->silent_seconds > found->silent_seconds ? member : found;
    return found;
}

static bool name_silent(const struct group_member *member, struct error *error)
{
    return FAIL(error, "shard %d on %s has been silent for %.1f s; it is stopped or cut off",
                member->identity.rank, member->identity.host, member->silent_seconds);
}

bool shard_group_tick(struct shard_group *group, double step_timeout, struct error *error)
{
    for (struct group_member *member = group->members; member < group->members + group->count; member++)
        member->silent_seconds += member->link ? TICK_SECONDS : 0;
    if ((group->state != GROUP_READY && group->state != GROUP_IDLE) || group->unanswered > 0 ||
        group->awaited > 0)
        group->idle_seconds += TICK_SECONDS;
    if (group->unanswered_loads > 0)
        group->load_seconds += TICK_SECONDS;

    bool stuck = group->state == GROUP_READY && group->awaited == 0 && group->idle_seconds > step_timeout;
    const struct group_member *silent = most_silent(group);
    if (silent->silent_seconds > (stuck ? MIN(QUIET_SECONDS, step_timeout / 2) : step_timeout))
        return name_silent(silent, error);
    return !stuck || FAIL(error, "no shard has got on with a step for %g s (--step-timeout)", step_timeout);
}

const struct group_member *shard_group_slowest(const struct shard_group *group)
{
    const struct group_member *found = group->members;
    for (const struct group_member *member = found; member < group->members + group->count; member++)
        if (member->status.phase < found->status.phase ||
            (member->status.phase == found->status.phase &&
             member->status.share_done < found->status.share_done))
            found = member;
    return found;
}

void shard_group_name_late(const struct shard_group *group, struct error *error)
{
    for (int32_t rank = 0; rank < group->count; rank++) {
        if (!group->members[rank].link) {
            error_format(error, "shard %d has not connected, though %d of the %d have", rank, group->arrived,
                         group->count);
            return;
        }
    }
    const struct group_member *late = most_silent(group);
    if (late->silent_seconds > QUIET_SECONDS) {
        name_silent(late, error);
        return;
    }
    late = shard_group_slowest(group);
    error_format(error, "shard %d on %s is still %s", late->identity.rank, late->identity.host,
                 late->status.phase_name);
}
