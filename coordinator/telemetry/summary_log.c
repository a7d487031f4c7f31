#include "coordinator/telemetry/summary_log.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"

struct totals {
    double at;
    uint64_t prompt_tokens;
    uint64_t cached_tokens;
    uint64_t generated_tokens;
    uint64_t ended;
    uint64_t preemptions;
};

struct summary_log {
    const struct engine *engine;
    const struct statistics *statistics;
    struct event *timer;
    struct totals last;
};

static struct totals take_totals(const struct statistics *statistics, const struct scheduler_counts *counts)
{
    struct totals totals = {.at = clock_seconds(),
                            .prompt_tokens = statistics->prompt_tokens,
                            .cached_tokens = statistics->cached_tokens,
                            .generated_tokens = statistics->generated_tokens,
                            .preemptions = counts->preemptions};
    for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++)
        totals.ended += statistics->outcomes[outcome];
    return totals;
}

static double percentage(uint64_t part, uint64_t whole)
{
    return whole ? 100.0 * (double)part / (double)whole : 0;
}

static void summarize(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct summary_log *log = argument;
    struct scheduler_counts counts = engine_counts(log->engine).schedulers;
    struct totals before = log->last;
    struct totals now = log->last = take_totals(log->statistics, &counts);
    if (counts.running + counts.waiting == 0 && now.ended == before.ended)
        return;
    double seconds = now.at - before.at;
    uint64_t prompt_tokens = now.prompt_tokens - before.prompt_tokens;
    log_info("statistics: %.1f prompt and %.1f generated tokens/s; %d running, %d waiting, %" PRIu64
             " ended, %" PRIu64 " preempted; KV cache %.1f%% used; prefix cache %.1f%% hits",
             (double)prompt_tokens / seconds,
             (double)(now.generated_tokens - before.generated_tokens) / seconds, counts.running,
             counts.waiting, now.ended - before.ended, now.preemptions - before.preemptions,
             percentage((uint64_t)counts.pages_used, (uint64_t)counts.pages),
             percentage(now.cached_tokens - before.cached_tokens, prompt_tokens));
}

struct summary_log *summary_log_create(struct event_base *loop, double seconds, const struct engine *engine,
                                       const struct statistics *statistics)
{
    struct summary_log *log = memory_new(1, sizeof *log);
    *log = (struct summary_log){.engine = engine,
                                .statistics = statistics,
                                .timer = event_new(loop, -1, EV_PERSIST, summarize, log),
                                .last.at = clock_seconds()};
    struct timeval interval = clock_timeval(seconds);
    CHECK(log->timer && event_add(log->timer, &interval) == 0);
    return log;
}

void summary_log_destroy(struct summary_log *log)
{
    event_free(log->timer);
    free(log);
}
