#include "shard/serve/shard_link.h"

#include <string.h>

#include "base/clock.h"
#include "comm/host/group.h"
#include "comm/link/socket.h"

/* The first round of a broadcast carries the frame's length and this many of its bytes, so that most plans
 * need only one round. */
#define FIRST_PART_BYTES 1016

static enum link_frame share_frame(struct shard_link *link, struct collectives *stage)
{
    struct buffer *in = &link->in;
    struct {
        struct link_header header;
        char bytes[FIRST_PART_BYTES];
    } first = {0};
    if (stage->rank == 0) {
        first.header.frame = link_receive(link->socket, LINK_MAX_PAYLOAD, in);
        first.header.length = (uint32_t)in->length;
        memcpy(first.bytes, buffer_text(in), MIN(in->length, sizeof first.bytes));
    }
    stage->broadcast(stage, &first, sizeof first);

    size_t length = first.header.length;
    if (stage->rank > 0) {
        buffer_truncate(in, 0);
        memcpy(buffer_extend(in, length), first.bytes, MIN(length, sizeof first.bytes));
    }
    if (length > sizeof first.bytes)
        stage->broadcast(stage, in->data + sizeof first.bytes, length - sizeof first.bytes);
    return (enum link_frame)first.header.frame;
}

/* An order comes over every link, since the coordinator does not know the stages of an idle group. */
enum link_frame shard_link_receive(struct shard_link *link, struct collectives *stage)
{
    double idle_from = clock_seconds();
    enum link_frame frame = share_frame(link, stage);
    if (frame == LINK_ORDER && stage->rank > 0)
        frame = link_receive(link->socket, LINK_MAX_PAYLOAD, &link->in);
    link->waited += link->ready_at > 0 ? clock_seconds() - idle_from : 0;
    return frame;
}

void shard_link_send(const struct shard_link *link, enum link_frame frame, const void *payload, size_t bytes)
{
    struct buffer out = {0};
    link_begin_frame(&out, frame);
    buffer_append(&out, payload, bytes);
    link_end_frame(&out, 0);
    monitor_send(link->monitor, &out);
    buffer_free(&out);
}

void shard_link_report_times(struct shard_link *link, const struct collectives *stage)
{
    if (link->ready_at == 0) {
        link->ready_at = clock_seconds();
        link->collectives_at_ready = group_collective_seconds(stage);
        return;
    }
    struct link_times times = {.collectives = group_collective_seconds(stage) - link->collectives_at_ready,
                               .waiting = link->waited};
    times.compute = clock_seconds() - link->ready_at - times.collectives - times.waiting;
    monitor_set_times(link->monitor, times);
}
