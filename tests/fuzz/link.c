/* The input is what arrives on a link. It is given to both ends: to the coordinator, as a stranger's greeting
 * and as a shard's frames; and to a shard, as a greeting and as plans, which must be written back the same.
 */
#include <event2/event.h>
#include <sys/socket.h>
#include <unistd.h>

#include "coordinator/cluster/shard_group.h"
#include "tests/fuzz/fuzz.h"

#define SECRET "secret"
#define MOST_BYTES 65536 /* which a socket takes at once */
#define STATE_SLOTS 8

static struct event_base *loop;

/* A socket from which the input can be read, and then its end. Close both. */
static void open_link(const char *data, size_t size, int ends[2])
{
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    CHECK(write(ends[1], data, size) == (ssize_t)size && shutdown(ends[1], SHUT_WR) == 0);
}

static bool on_ready(void *context, struct error *error)
{
    (void)error;
    const struct group_member *member = (*(struct shard_group **)context)->members;
    CHECK(strlen(member->report.device) < sizeof member->report.device);
    CHECK(strlen(member->report.description) < sizeof member->report.description);
    return true;
}

static bool on_result(void *context, const struct step_result *result)
{
    (void)context;
    const struct sample *samples = result->samples;
    for (int32_t i = 0; i < result->sample_count; i++)
        CHECK(samples[i].top_count >= 0 && samples[i].top_count <= SAMPLING_MAX_LOGPROBS);
    return true;
}

static bool on_adapter_answer(void *context, const struct adapter_answer *answer)
{
    (void)context;
    return answer->loaded.slot > 0;
}

static bool on_found(void *context, struct link_reader payload)
{
    (void)context;
    return payload.left > 0;
}

static void on_order_done(void *context, const char *failure)
{
    (void)context;
    CHECK(!failure || *failure);
}

static void on_failed(void *context, const char *reason)
{
    struct shard_group **group = context;
    struct error error;
    shard_group_name_late(*group, &error);
    shard_group_destroy(*group, reason);
    *group = NULL;
}

static void give_to_group(const char *data, size_t size)
{
    int ends[2];
    open_link(data, size, ends);
    CHECK(evutil_make_socket_nonblocking(ends[0]) == 0);
    struct bufferevent *link = bufferevent_socket_new(loop, ends[0], BEV_OPT_CLOSE_ON_FREE);
    struct shard_group *group;
    group = shard_group_create(1, (struct group_events){.ready = on_ready,
                                                        .result = on_result,
                                                        .adapter_answer = on_adapter_answer,
                                                        .found = on_found,
                                                        .order_done = on_order_done,
                                                        .failed = on_failed,
                                                        .context = &group});
    CHECK(shard_group_add(group, link, &(struct link_identity){.count = 1}));
    group->state = GROUP_LOADING;
    group->arrived = 0;
    group->awaited = (int32_t)(size % 2);
    bufferevent_enable(link, EV_READ);
    while (group)
        event_base_loop(loop, EVLOOP_ONCE);
    event_base_loop(loop, EVLOOP_NONBLOCK);
    close(ends[1]);
}

static void give_as_greeting(const char *data, size_t size)
{
    static const struct link_challenge challenge;
    struct link_hello hello = {0};
    memcpy(&hello, data, MIN(size, sizeof hello));
    CHECK(!link_hello_is_signed(&hello, &challenge, SECRET));

    int ends[2];
    struct error error;
    open_link(data, size, ends);
    CHECK(!link_greet(ends[0], &(struct link_identity){.count = 1}, SECRET, &error));
    close(ends[0]);
    close(ends[1]);
}

/* A plan that passes names only slots of the pool, and writes none that another run reads. */
static void check_states(const struct plan *plan)
{
    bool used[STATE_SLOTS];
    if (!plan_check_states(plan, STATE_SLOTS, used))
        return;
    int runs[1 + STATE_SLOTS] = {0}; /* that use each slot, from -1 */
    for (size_t i = 0; i < plan->runs.count; i++) {
        const struct plan_state *state = &plan->states.items[i];
        const int32_t slots[] = {state->target, state->snapshot,
                                 state->source == state->target ? -1 : state->source};
        for (size_t place = 0; place < COUNT_OF(slots); place++)
            CHECK(slots[place] >= (place ? -1 : 0) && slots[place] < STATE_SLOTS &&
                  (runs[1 + slots[place]]++ == 0 || slots[place] < 0));
    }
}

static void give_as_plan(const char *data, size_t size)
{
    struct plan plan = {0};
    struct buffer written = {0};
    size_t lists = sizeof plan.number + 1; /* any byte but 0 is true */
    if (plan_read(&plan, (struct link_reader){data, size})) {
        plan_write(&plan, &written);
        buffer_consume(&written, sizeof(struct link_header));
        CHECK(written.length == size && memcmp(written.data + lists, data + lists, size - lists) == 0);
        check_states(&plan);
    }
    buffer_free(&written);
    plan_free(&plan);
}

void fuzz_one(const char *data, size_t size)
{
    if (!loop)
        CHECK((loop = event_base_new()));
    size = MIN(size, MOST_BYTES);
    give_to_group(data, size);
    give_as_greeting(data, size);
    give_as_plan(data, size);
}
