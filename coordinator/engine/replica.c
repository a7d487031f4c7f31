#include "coordinator/engine/replica.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <stdlib.h>

struct replica {
    struct bufferevent *link;
    const struct link_setup *setup;
    struct replica_events events;
    enum link_frame expected;
    int32_t greeted_shards;
    struct replica_report report;
    struct buffer out;
    struct sample *samples; /* [slots] */
};

bool replica_check_shard_count(const struct model_config *model, int32_t shards, struct error *error)
{
    if (shards > model->query_heads)
        return FAIL(
            error,
            "%d shards are too many: each needs a query head and the model has %d; use at most that many",
            shards, model->query_heads);
    return true;
}

static void flush(struct replica *replica)
{
    bufferevent_write(replica->link, replica->out.data, replica->out.length);
    buffer_truncate(&replica->out, 0);
}

static bool malformed(struct error *error)
{
    return FAIL(error, "the shards sent a malformed frame; run one build everywhere");
}

static bool take_hello(struct replica *replica, struct link_reader reader, struct error *error)
{
    struct link_hello hello;
    if (!link_read(&reader, &hello, sizeof hello))
        return malformed(error);
    if (!link_check_hello(&hello, error) ||
        !replica_check_shard_count(&replica->setup->model, hello.shard_count, error))
        return false;
    replica->greeted_shards = hello.shard_count;
    size_t start = link_begin_frame(&replica->out, LINK_SETUP);
    buffer_append(&replica->out, replica->setup, sizeof *replica->setup);
    link_end_frame(&replica->out, start);
    flush(replica);
    replica->expected = LINK_READY;
    return true;
}

static bool take_ready(struct replica *replica, struct link_reader reader, struct error *error)
{
    struct replica_report *report = &replica->report;
    size_t count = (size_t)replica->greeted_shards;
    report->shards = memory_new(count, sizeof *report->shards);
    report->times = memory_new(count, sizeof *report->times);
    if (!link_read(&reader, &report->limits, sizeof report->limits) ||
        !link_read(&reader, report->shards, count * sizeof *report->shards))
        return malformed(error);
    for (struct link_shard *shard = report->shards; shard < report->shards + count; shard++)
        shard->host[sizeof shard->host - 1] = shard->device[sizeof shard->device - 1] =
            shard->description[sizeof shard->description - 1] = '\0';
    report->shard_count = replica->greeted_shards;
    replica->expected = LINK_RESULT;
    replica->events.ready(replica->events.context);
    return true;
}

static bool take_result(struct replica *replica, struct link_reader reader, struct error *error)
{
    struct replica_report *report = &replica->report;
    struct link_result result;
    bool ok = link_read(&reader, &result, sizeof result) &&
              result.sample_count <= (uint32_t)replica->setup->options.max_sequences &&
              result.shard_count == (uint32_t)report->shard_count &&
              link_read(&reader, report->times, result.shard_count * sizeof *report->times);
    for (uint32_t i = 0; ok && i < result.sample_count; i++)
        ok = link_read_sample(&reader, &replica->samples[i]);
    return (ok && replica->events.result(replica->events.context, result.plan_number, replica->samples,
                                         (int32_t)result.sample_count)) ||
           malformed(error);
}

static bool take_frame(struct replica *replica, uint32_t frame, struct link_reader reader,
                       struct error *error)
{
    if (frame == LINK_FAILURE)
        return FAIL(error, "%.*s", (int)reader.left, reader.next);
    if (frame != replica->expected)
        return malformed(error);
    return (frame == LINK_HELLO   ? take_hello
            : frame == LINK_READY ? take_ready
                                  : take_result)(replica, reader, error);
}

static void fail(struct replica *replica, const char *reason)
{
    bufferevent_disable(replica->link, EV_READ | EV_WRITE);
    bufferevent_setcb(replica->link, NULL, NULL, NULL, NULL);
    replica->events.failed(replica->events.context, reason);
}

static void on_readable(struct bufferevent *link, void *argument)
{
    struct evbuffer *input = bufferevent_get_input(link);
    struct link_header header;
    struct error error;
    while (evbuffer_copyout(input, &header, sizeof header) == sizeof header) {
        size_t size = sizeof header + header.length;
        bool ok = header.length <= LINK_MAX_PAYLOAD || malformed(&error);
        if (ok && evbuffer_get_length(input) < size)
            return;
        if (!ok ||
            !take_frame(argument, header.frame,
                        (struct link_reader){(char *)evbuffer_pullup(input, (ssize_t)size) + sizeof header,
                                             header.length},
                        &error)) {
            fail(argument, error.message);
            return;
        }
        evbuffer_drain(input, size);
    }
}

static void on_closed(struct bufferevent *link, short events, void *argument)
{
    (void)link, (void)events;
    struct replica *replica = argument;
    fail(replica,
         replica->expected == LINK_RESULT
             ? "the shards have exited; one crashed or was killed"
             : "the shards exited while loading; one crashed or was killed, perhaps for want of memory");
}

struct replica *replica_create(struct event_base *loop, int socket, const struct link_setup *setup,
                               struct replica_events events)
{
    evutil_make_socket_nonblocking(socket);
    struct replica *replica = memory_new(1, sizeof *replica);
    *replica = (struct replica){
        .link = bufferevent_socket_new(loop, socket, 0),
        .setup = setup,
        .events = events,
        .expected = LINK_HELLO,
        .samples = memory_new((size_t)setup->options.max_sequences, sizeof(struct sample)),
    };
    CHECK(replica->link);
    bufferevent_setcb(replica->link, on_readable, NULL, on_closed, replica);
    bufferevent_enable(replica->link, EV_READ | EV_WRITE);
    return replica;
}

void replica_destroy(struct replica *replica)
{
    int socket = bufferevent_getfd(replica->link);
    bufferevent_disable(replica->link, EV_READ | EV_WRITE);
    bufferevent_free(replica->link);
    evutil_closesocket(socket);
    buffer_free(&replica->out);
    free(replica->report.shards);
    free(replica->report.times);
    free(replica->samples);
    free(replica);
}

void replica_send(struct replica *replica, const struct plan *plan)
{
    plan_write(plan, &replica->out);
    flush(replica);
}

const struct replica_report *replica_report(const struct replica *replica)
{
    return &replica->report;
}
