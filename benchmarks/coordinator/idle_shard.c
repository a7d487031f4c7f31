/* A shard that computes nothing, for measuring the coordinator alone. It stands in for mpirun, reads the
 * link's address from mpirun's arguments, and answers each plan with random tokens. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"
#include "base/types/kv_page.h"
#include "comm/link/greeting.h"
#include "comm/link/plan.h"
#include "comm/link/socket.h"

/* As on a GPU. */
#define ROWS_PER_STEP 8192
/* A step takes a device some time. Answered at once, several steps would share each write to a client, and
 * the coordinator would seem cheaper than it is. */
#define STEP_MICROSECONDS 10000

static bool send_ready(int link, const struct link_setup *setup)
{
    int32_t context = setup->options.max_context ? setup->options.max_context : setup->model.max_context;
    struct link_ready ready = {
        .kv_pages = setup->options.max_sequences * DIVIDE_UP(context, KV_PAGE_TOKENS),
        .groups = cache_groups_plain(),
        .max_context = context,
        .max_rows = setup->options.max_rows ? setup->options.max_rows : ROWS_PER_STEP,
    };
    struct link_shard shard = {.device = "none", .description = "computes nothing"};
    struct buffer payload = {0};
    buffer_append(&payload, &ready, sizeof ready);
    buffer_append(&payload, &shard, sizeof shard);
    bool sent = link_send_frame(link, LINK_READY, payload.data, payload.length);
    buffer_free(&payload);
    return sent;
}

static void write_result(const struct plan *plan, int32_t vocabulary_size, struct buffer *out)
{
    struct link_result result = {plan->number, plan->late_masks.count};
    for (size_t i = 0; !plan->defers_draws && i < plan->runs.count; i++)
        result.sample_count += (uint64_t)plan->runs.items[i].draws;
    size_t start = link_begin_frame(out, LINK_RESULT);
    buffer_append(out, &result, sizeof result);
    for (uint64_t i = 0; i < result.sample_count; i++) {
        int32_t token = (int32_t)(random_at(plan->number, i) % (uint64_t)vocabulary_size);
        link_write_sample(out, &(struct sample){.chosen.token = token});
    }
    link_end_frame(out, start);
}

static void answer(int link)
{
    struct buffer in = {0};
    struct buffer out = {0};
    struct plan plan = {0};
    struct link_setup setup;
    bool open = link_receive(link, LINK_MAX_PAYLOAD, &in) == LINK_SETUP &&
                link_read(&(struct link_reader){in.data, in.length}, &setup, sizeof setup) &&
                send_ready(link, &setup);
    while (open && link_receive(link, LINK_MAX_PAYLOAD, &in) == LINK_PLAN) {
        CHECK(plan_read(&plan, (struct link_reader){in.data, in.length}));
        buffer_truncate(&out, 0);
        write_result(&plan, setup.model.vocabulary_size, &out);
        usleep(STEP_MICROSECONDS);
        open = link_send(link, &out);
    }
    plan_free(&plan);
    buffer_free(&in);
    buffer_free(&out);
}

int main(int count, char **arguments)
{
    const char *group = getenv("TRIREME_LINK_GROUP");
    const char *secret = getenv(LINK_SECRET_VARIABLE);
    if (!group || !secret || count < 3 || strcmp(arguments[count - 2], "--coordinator") != 0) {
        log_error(
            "this is not Open MPI's mpirun but a test shard, whose arguments must end with --coordinator "
            "ADDRESS; benchmarks/coordinator/step_cost.py runs it");
        return EXIT_FAILURE;
    }
    struct error error;
    int link = link_connect(arguments[count - 1], &error);
    struct link_identity identity = {strtoull(group, NULL, 10), .count = 1, .pid = getpid(),
                                     .host = "localhost"};
    if (link < 0 || !link_greet(link, &identity, secret, &error)) {
        log_error("%s", error.message);
        return EXIT_FAILURE;
    }
    answer(link);
    close(link);
    return EXIT_SUCCESS;
}
