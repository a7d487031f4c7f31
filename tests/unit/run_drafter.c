/* run_drafter MODEL SPECULATIVE_CONFIG DEVICE STAGES TEAM TOKEN...
 *
 * Continues the prompt greedily on all ranks of an MPI job, as a server with that drafter would. A second
 * choice joins later, and shares or copies the pages of the first. For each drafted token it prints a line of
 * JSON: the slot, the tokens that the sequence had, the token's place in its draft, and the drafter's top
 * logprobs. */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/log.h"
#include "comm/host/group.h"
#include "coordinator/drafter_choice.h"
#include "coordinator/schedule/scheduler.h"
#include "hub/hub.h"
#include "shard/serve/drafts.h"
#include "shard/serve/start.h"

enum {
    FIRST_TOKEN_ARGUMENT = 6,
    NEW_TOKENS = 12,
    STEP_ROWS = 16,
    DEPTH = 3,
    CHOICES = 2,
    DRAWS = CHOICES * (DEPTH + 1),
    SECOND_CHOICE_FROM = 3, /* tokens of the first */
    TOP_TOKENS = 5,
};

static struct scheduler *scheduler;
static struct sequence choices[CHOICES];
static int32_t unfinished = CHOICES;

static void require(bool ok, const struct error *error)
{
    if (ok)
        return;
    log_error("%s", error->message);
    exit(EXIT_FAILURE);
}

static void read_setup(char **arguments, int32_t shards, struct link_setup *setup)
{
    int32_t stages = (int32_t)strtol(arguments[4], NULL, 10);
    setup->options = (struct engine_options){
        .compute = {.dtype = DTYPE_FLOAT32, .gpu_memory_utilization = 0.9, .step_timeout = 60},
        .device = strcmp(arguments[3], "cuda") == 0 ? DEVICE_CUDA : DEVICE_CPU,
        .threads = 1,
        .max_sequences = CHOICES,
        .max_rows = STEP_ROWS,
        .max_context = 64,
        .kv_bytes = 8 * MIB,
        .layout = layout_even(shards / stages, stages),
        .speculates = true};
    setup->options.layout.team_shards = (int32_t)strtol(arguments[5], NULL, 10);
    setup->seat = (struct link_seat){.count = shards, .loading = shards};
    setup->config_hash = file_hash(arguments[1], "config.json");
    snprintf(setup->folder, sizeof setup->folder, "%s", arguments[1]);
    struct generation_config unused;
    struct speculative_config config = {0};
    struct error error;
    require(model_config_load(setup->folder, &setup->model, &unused, &error), &error);
    setup->model.tower = (struct tower_config){0};
    require(speculative_config_read(&config, arguments[2], &error) &&
                drafter_choose(&config, setup->folder, HUB_CONFIG, setup, &error),
            &error);
    speculative_config_free(&config);
}

static void on_token(struct sequence *sequence, const struct sample *sample)
{
    (void)sample;
    if (sequence == &choices[0] && sequence->progress.output.count == SECOND_CHOICE_FROM)
        scheduler_add(scheduler, &choices[1]);
    if (sequence_token_count(sequence) < sequence->request.max_length)
        return;
    scheduler_remove(scheduler, sequence);
    unfinished--;
}

static void print_drafts(const struct plan *plan, int32_t lead, const struct sample *sample)
{
    for (const struct plan_draft *draft = plan->drafts.items; draft < plan->drafts.items + plan->drafts.count;
         draft++) {
        for (int32_t place = 0; place < draft->depth; place++, sample++) {
            printf("{\"slot\": %d, \"known\": %d, \"place\": %d, \"top\": [", draft->slot,
                   draft->first_position + draft->row_count + lead, place);
            for (int32_t i = 0; i < sample->top_count; i++)
                printf("%s[%d, %.6f]", i ? ", " : "", sample->top[i].token, sample->top[i].logprob);
            puts("]}");
        }
    }
}

static void run_step(struct started *started, struct slots *slots, const struct plan *plan,
                     struct sample *samples)
{
    struct backend *backend = started->backend;
    struct batch batch = *slots_apply(slots, plan);
    batch.draw_count = started->slice->partition.samples ? batch.draw_count : 0;
    kv_cache_copy(&started->cache, backend, plan->copies.items, (int32_t)plan->copies.count);
    kv_cache_copy(&started->drafter.cache, backend, plan->copies.items, (int32_t)plan->copies.count);
    state_pool_copy(&started->cache.states, backend, plan->state_copies.items, plan->state_copies.count);
    backend->ops->submit(backend, &batch, model_forward, &started->model);
    struct error error;
    require(backend->ops->collect(backend, true, samples, &error) == STEP_DONE, &error);
}

/* Each rank has a scheduler of its own, and all get the samples of the last rank. */
static void generate(struct started *started, struct collectives *job)
{
    struct slots *slots = slots_create(CHOICES, &started->limits, started->config.vocabulary_size, 0);
    struct drafts *drafts = started->drafter.slice
                                ? drafts_create(&started->drafter.model, slots, &started->limits, TOP_TOKENS)
                                : NULL;
    struct sample *all = memory_new((size_t)job->count * DRAWS, sizeof *all);
    while (unfinished > 0) {
        const struct plan *plan = scheduler_plan(scheduler);
        struct sample samples[DRAWS] = {0};
        struct error error;
        if (plan->drafts.count == 0)
            run_step(started, slots, plan, samples);
        else if (drafts)
            require(drafts_run(drafts, plan, samples, &error) >= 0, &error);
        if (job->rank == job->count - 1)
            print_drafts(plan, drafter_reads_features(&started->drafter.config.drafter), samples);
        job->all_gather(job, samples, all, sizeof samples);
        scheduler_complete(scheduler, all + (size_t)(job->count - 1) * DRAWS, on_token);
    }
    free(all);
    drafts_destroy(drafts);
    slots_destroy(slots);
}

int main(int count, char **arguments)
{
    static struct link_setup setup;
    static struct started started;
    CHECK(count > FIRST_TOKEN_ARGUMENT);
    struct collectives *stage = group_join();
    read_setup(arguments, stage->count, &setup);
    stage = group_enter_stage(stage, setup.options.layout.stages);
    struct error error;
    require(start_once(&started, &setup, stage, &error), &error);
    scheduler = scheduler_create((struct scheduler_limits){
        .slots = CHOICES,
        .rows = STEP_ROWS,
        .draws = DRAWS,
        .pages = started.limits.kv_pages,
        .groups = started.limits.groups,
        .state_slots = started.limits.state_slots,
        .context = started.limits.max_context,
        .stages = 1,
        .steps_in_flight = 1,
        .speculation = {DEPTH, STEP_COST_GPU,
                        .drafter = {0.001F, drafter_reads_features(&setup.drafter.model.drafter),
                                    MODEL_MAX_CONTEXT, setup.drafter.model.drafter.window}}});

    int32_t length = count - FIRST_TOKEN_ARGUMENT;
    int32_t *prompt = memory_new((size_t)length, sizeof *prompt);
    for (int32_t i = 0; i < length; i++)
        prompt[i] = (int32_t)strtol(arguments[FIRST_TOKEN_ARGUMENT + i], NULL, 10);
    for (int i = 0; i < CHOICES; i++)
        choices[i].request = (struct sequence_request){
            prompt, length, length + NEW_TOKENS, .sampling = {.top_p = 1, .logprobs = SAMPLING_NO_LOGPROBS},
            .fork_group = 1};
    scheduler_add(scheduler, &choices[0]);
    generate(&started, collectives_job(stage));

    for (int i = 0; i < CHOICES; i++)
        free(choices[i].progress.output.items);
    free(prompt);
    scheduler_destroy(scheduler);
    start_undo(&started);
    group_leave(stage);
    return EXIT_SUCCESS;
}
