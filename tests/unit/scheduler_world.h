/* A scheduler, its requests and a model of its shards, which a test takes through the steps. */
#pragma once

#include "tests/unit/shard_model.h"

#include <stdlib.h>

#include "coordinator/schedule/cache/page_pool.h"

enum {
    REQUESTS = 60
};

struct request {
    struct sequence sequence;
    struct world *world;
    int32_t prompt[CONTEXT]; /* and then its output */
    uint64_t hash;           /* of its tokens so far */
    uint32_t mask;
    bool drafts;
    uint64_t hash_ahead; /* these two are for `look_ahead` */
    uint32_t mask_ahead;
    struct sequence_masks masks_ahead;
    uint64_t last_result; /* that gave it a token */
    bool live;
};

struct world {
    struct dice dice;
    struct shard_model shards;
    struct request requests[REQUESTS];
    int arrived;
    int live;
    int32_t priority; /* of those that arrive next */
    int64_t cached_tokens;
    int64_t kept_proposals;
    int64_t overtakings; /* steps in which a later prompt ended, and an earlier one of its priority did not */
};

static struct scheduler_limits roomy_limits(int32_t rows, int32_t stages, int32_t steps_in_flight,
                                            bool prefix_caching)
{
    return (struct scheduler_limits){.slots = MAX_SLOTS,
                                     .rows = rows,
                                     .pages = MAX_PAGES,
                                     .stages = stages,
                                     .steps_in_flight = steps_in_flight,
                                     .prefix_caching = prefix_caching,
                                     .store = {MAX_CELLS, CELL_ROWS, 1}};
}

static void leave(struct request *request)
{
    scheduler_remove(request->world->shards.scheduler, &request->sequence);
    free(request->sequence.progress.output.items);
    span_list_free(request->sequence.request.spans);
    request->world->cached_tokens += request->sequence.progress.cached_tokens;
    request->world->live--;
    request->live = false;
}

/* Like a grammar's, the mask depends on all the tokens so far. */
static uint32_t mask_after(uint64_t hash)
{
    return 1 + (uint32_t)(random_at(hash, 0) % 3) * 12;
}

static void steer(struct request *request)
{
    uint32_t mask = mask_after(request->hash);
    request->sequence.request.masks.changed |= mask != request->mask;
    request->mask = mask;
}

static void start_steering(struct request *request)
{
    request->sequence.request.steering = STEER_MASKS;
    request->sequence.request.masks = (struct sequence_masks){.usual = &request->mask, .words = 1};
    steer(request);
}

static struct sequence_masks *look_ahead(struct sequence *sequence, int32_t index)
{
    struct request *request = (struct request *)sequence;
    uint64_t before = index == 0 ? request->hash : request->hash_ahead;
    request->hash_ahead = random_at(before, (uint64_t)sequence->draft.tokens[index]);
    request->mask_ahead = mask_after(request->hash_ahead);
    request->masks_ahead = (struct sequence_masks){
        .usual = &request->mask_ahead, .words = 1, .changed = request->mask_ahead != mask_after(before)};
    return request->hash_ahead % 23 ? &request->masks_ahead : NULL;
}

/* Mostly the tokens that will be drawn. */
static void write_draft(struct request *request)
{
    struct dice dice = {request->hash, 1};
    struct sequence_draft *draft = &request->sequence.draft;
    uint64_t hash = request->hash;
    *draft = (struct sequence_draft){pick(&dice, 0, SAMPLING_MAX_PROPOSALS), .look_ahead = look_ahead};
    for (int32_t i = 0; i < draft->count; i++) {
        uint32_t mask = mask_after(hash);
        struct batch_draw draw = {.mask = request->sequence.request.masks.usual ? &mask : NULL};
        draft->tokens[i] = pick(&dice, 0, 3) ? shard_model_draw(hash, &draw, NULL).chosen.token
                                             : pick(&dice, 0, VOCABULARY - 1);
        draft->chances[i] = 1 - (float)i / 20;
        hash = random_at(hash, (uint64_t)draft->tokens[i]);
    }
}

static void on_token(struct sequence *sequence, const struct sample *sample)
{
    struct request *request = (struct request *)sequence;
    assert_true(request->live);
    struct batch_draw draw = {.mask = sequence->request.masks.usual};
    assert_int_equal(sample->chosen.token, shard_model_draw(request->hash, &draw, NULL).chosen.token);
    request->hash = random_at(request->hash, (uint64_t)sample->chosen.token);
    request->prompt[sequence_token_count(sequence) - 1] = sample->chosen.token;
    if (sequence->request.steering == STEER_MASKS)
        steer(request);
    if (request->drafts && sequence->progress.verifies_from == 0)
        write_draft(request);
    request->world->kept_proposals += request->last_result == request->world->shards.answered;
    request->last_result = request->world->shards.answered;
    bool end_token = sequence->request.sampling.key && request->hash % 41 == 0;
    if (sequence_token_count(sequence) == sequence->request.max_length || end_token)
        leave(request);
}

/* A prompt of the first `shared` tokens of `start`, and then random ones. */
static struct request *arrive_with(struct world *world, int32_t length, int32_t shared, const int32_t *start,
                                   int32_t max_length, uint64_t salt)
{
    struct request *request = &world->requests[world->arrived++];
    *request = (struct request){.sequence = {.request.prompt = request->prompt,
                                             .request.prompt_length = length,
                                             .request.max_length = max_length,
                                             .request.cache_salt = salt,
                                             .request.priority = world->priority},
                                .world = world,
                                .live = true};
    for (int32_t i = 0; i < length; i++) {
        int32_t token = i < shared ? start[i] : pick(&world->dice, 0, VOCABULARY - 1);
        request->prompt[i] = token;
        request->hash = random_at(request->hash, (uint64_t)token);
    }
    scheduler_add(world->shards.scheduler, &request->sequence);
    world->live++;
    return request;
}

/* The first `shared` tokens are the same for every prompt of one theme. */
static struct request *arrive(struct world *world, int32_t length, int32_t shared, uint64_t theme,
                              int32_t max_length, uint64_t salt)
{
    int32_t start[CONTEXT];
    for (int32_t i = 0; i < CONTEXT; i++)
        start[i] = next_token(random_at(theme, (uint64_t)i));
    return arrive_with(world, length, shared, start, max_length, salt);
}

/* Like a chat's next turn, it begins with an earlier request's prompt and most of its output so far. */
static struct request *arrive_as_next_turn(struct world *world)
{
    int32_t back = pick(&world->dice, 1, MIN(world->arrived, 6));
    const struct request *earlier = &world->requests[world->arrived - back];
    int32_t known = MIN(sequence_token_count(&earlier->sequence), CONTEXT - 1);
    int32_t shared = pick(&world->dice, MAX(known - 3, 1), known);
    int32_t length = pick(&world->dice, shared, MIN(shared + 9, CONTEXT - 1));
    return arrive_with(world, length, shared, earlier->prompt, pick(&world->dice, length + 1, CONTEXT), 0);
}

/* Fills the prompt from `position` on with attachments, with a token after each. Those of one `content` are
 * the same. */
static void attach(struct request *request, int32_t position, enum attachment_kind kind, int32_t rows,
                   int32_t content)
{
    struct sequence *sequence = &request->sequence;
    int32_t inputs[CONTEXT];
    memcpy(inputs, request->prompt, sizeof inputs);
    ARRAY(struct span) spans = {0};
    for (; position + rows <= sequence->request.prompt_length; position += rows + 1) {
        int32_t *own = inputs + position;
        for (int32_t row = 0; row < rows; row++)
            own[row] = VOCABULARY + (content * CONTEXT + (int32_t)spans.count) * CONTEXT + row;
        ARRAY_PUSH(&spans, (struct span){position, kind == ATTACHMENT_TILE
                                                       ? attachment_of_tile(own, rows * sizeof *own, rows, 0)
                                                       : attachment_of_vectors((void *)own, rows, 1)});
    }
    sequence->request.spans = (struct span_list){spans.items, (int32_t)spans.count};
    request->hash = 0;
    for (int32_t i = 0; i < sequence->request.prompt_length; i++)
        request->hash = random_at(request->hash, (uint64_t)inputs[i]);
}

static void attach_at_random(struct request *request, struct dice *dice)
{
    bool tiles = pick(dice, 0, 1);
    int32_t position = pick(dice, 0, 1) * 7;
    int32_t content = pick(dice, 0, 1);
    int32_t tile_rows = CELL_ROWS - position % 5 - 4 * content;
    attach(request, position, tiles ? ATTACHMENT_TILE : ATTACHMENT_VECTORS, tiles ? tile_rows : 20, content);
}

/* Its rows in the last plan, but for proposals. */
static int32_t rows_of(const struct world *world, const struct request *request)
{
    const struct plan *plan = &world->shards.received;
    for (size_t i = 0; request->live && i < plan->runs.count; i++)
        if (plan->runs.items[i].slot == request->sequence.placement.slot)
            return plan->runs.items[i].row_count - plan->runs.items[i].proposals;
    return 0;
}

/* Whether those rows follow its admitted tokens, and so are no prompt's. */
static bool repeats(const struct world *world, const struct request *request)
{
    const struct sequence *sequence = &request->sequence;
    int32_t end =
        sequence->progress.verifies_from ? sequence->progress.verifies_from : sequence->progress.planned;
    return end - rows_of(world, request) >= sequence->placement.admitted_tokens;
}

/* Whether it runs, and the last plan has left it more than a decoding row to do. */
static bool is_cut_short(const struct request *request)
{
    const struct sequence *sequence = &request->sequence;
    return request->live && sequence->placement.slot >= 0 && !sequence_decodes(sequence) &&
           sequence_token_count(sequence) - sequence->progress.planned > 1;
}

/* The rules of rows.c, for the first prompt that the last plan did not finish. Only a decoding sequence is
 * sure to have a run of one row, so longer runs are those that count as prompts. */
static void check_shares(struct world *world)
{
    const struct request *first = NULL;
    int32_t best_priority = INT32_MAX;
    for (const struct request *each = world->requests; each < world->requests + world->arrived; each++) {
        if (is_cut_short(each) && (!first || sequence_precedes(&each->sequence, &first->sequence)))
            first = each;
        if (each->live && each->sequence.placement.slot >= 0)
            best_priority = MIN(best_priority, each->sequence.request.priority);
    }
    if (!first || first->sequence.request.spans.count > 0)
        return; /* the store may be what held it up */
    const struct cache *cache = &world->shards.scheduler->cache;
    if (cache_frees_blocks(cache) && page_pool_available(cache->pool) < cache->entry_pages)
        return; /* or the pool */
    if (first->sequence.placement.tables.state.marks[0] == first->sequence.progress.planned + 1)
        return; /* or a second snapshot */
    int32_t all_rows = (int32_t)world->shards.received.proposals.count;
    int32_t rows_of_later = 0;
    for (const struct request *each = world->requests; each < world->requests + world->arrived; each++) {
        int32_t rows = rows_of(world, each);
        all_rows += rows;
        if (rows < 2 || repeats(world, each) || !sequence_precedes(&first->sequence, &each->sequence))
            continue;
        assert_int_equal(each->sequence.request.priority, first->sequence.request.priority);
        rows_of_later += rows;
        world->overtakings += !is_cut_short(each);
    }
    assert_true(rows_of_later <= rows_of(world, first));
    int32_t draws = 0;
    for (size_t i = 0; i < world->shards.received.runs.count; i++)
        draws += world->shards.received.runs.items[i].draws;
    if (draws == world->shards.limits.draws && world->shards.received.proposals.count > 0)
        return; /* or proposals, which have used up the step's draws */
    if (first->sequence.request.priority == best_priority)
        assert_int_equal(all_rows, world->shards.limits.rows);
    else
        assert_true(rows_of(world, first) + rows_of_later <= DIVIDE_UP(world->shards.limits.rows, 8));
}

static bool plan_once(struct world *world)
{
    bool planned = shard_model_step(&world->shards);
    if (planned && world->shards.received.runs.count > 0)
        check_shares(world);
    return planned;
}

static bool answer_once(struct world *world)
{
    const struct sample *samples = shard_model_result(&world->shards);
    if (samples)
        scheduler_complete(world->shards.scheduler, samples, on_token);
    return samples;
}

static void drain(struct world *world)
{
    while (world->live > 0)
        assert_true(plan_once(world) || answer_once(world));
    assert_int_equal(scheduler_counts(world->shards.scheduler).pages_used, 0);
}
