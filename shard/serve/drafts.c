#include "shard/serve/drafts.h"

#include <stdlib.h>

#include "shard/models/drafter.h"

struct drafts {
    struct model *model;
    const struct slots *slots;
    struct link_ready limits;
    int32_t logprobs;

    struct batch batch; /* over the arrays below */
    int32_t *tokens;
    int32_t *positions;
    int32_t *kv_rows;
    int32_t *page_shifts; /* NULL unless the drafter has a cache group. All zeros, since one table is read */
    struct batch_run *runs;
    ARRAY(int32_t) pages;
    int32_t *draw_rows;
    struct batch_draw *draws;
    struct sample *samples;      /* of one pass */
    struct token_logprob *lists; /* [draws, logprobs] of the samples of all passes */
};

struct drafts *drafts_create(struct model *drafter, const struct slots *slots,
                             const struct link_ready *limits, int32_t logprobs)
{
    size_t rows = (size_t)limits->max_rows;
    size_t runs = (size_t)drafter->limits.rows[ROW_PER_SLOT];
    bool has_group = cache_groups_drafter_group(&limits->groups) > 0;
    size_t tables = has_group ? (size_t)cache_groups_tables(&limits->groups) : 1;
    struct drafts drafts = {
        drafter,
        slots,
        *limits,
        logprobs,
        .tokens = memory_new(rows, sizeof(int32_t)),
        .positions = memory_new(rows, sizeof(int32_t)),
        .kv_rows = memory_new(tables * rows, sizeof(int32_t)),
        .page_shifts = has_group ? memory_new(tables * rows, sizeof(int32_t)) : NULL,
        .runs = memory_new(runs, sizeof(struct batch_run)),
        .draw_rows = memory_new(runs, sizeof(int32_t)),
        .draws = memory_new(runs, sizeof(struct batch_draw)),
        .samples = memory_new(runs, sizeof(struct sample)),
        .lists = memory_new((size_t)limits->max_draws * MAX(logprobs, 0), sizeof(struct token_logprob))};
    return memory_duplicate(&drafts, 1, sizeof drafts);
}

void drafts_destroy(struct drafts *drafts)
{
    if (!drafts)
        return;
    void *const blocks[] = {drafts->tokens,  drafts->positions,   drafts->kv_rows,   drafts->page_shifts,
                            drafts->runs,    drafts->pages.items, drafts->draw_rows, drafts->draws,
                            drafts->samples, drafts->lists};
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
    free(drafts);
}

/* Returns how many samples the plan asks for. */
static int32_t check_plan(const struct drafts *drafts, const struct plan *plan)
{
    int64_t rows = 0;
    int32_t samples = 0;
    CHECK(plan->drafts.count <= (size_t)drafts->model->limits.rows[ROW_PER_SLOT]);
    for (size_t i = 0; i < plan->drafts.count; i++) {
        const struct plan_draft *draft = &plan->drafts.items[i];
        CHECK(draft->first_position >= 0 && draft->row_count > 0 && draft->depth >= 0 &&
              draft->depth <= (i > 0 ? draft[-1].depth : SAMPLING_MAX_PROPOSALS));
        struct held_pages held = slots_view(drafts->slots, draft->slot).held;
        CHECK(draft->first_position / KV_PAGE_TOKENS >= held.first &&
              (int64_t)draft->first_position + draft->row_count + MAX(draft->depth - 1, 0) <=
                  (int64_t)held.end * KV_PAGE_TOKENS);
        rows += draft->row_count;
        samples += draft->depth;
    }
    CHECK(rows == (int64_t)plan->tokens.count && rows <= drafts->limits.max_rows &&
          samples <= drafts->limits.max_draws);
    for (size_t i = 0; i < plan->tokens.count; i++)
        CHECK(plan->tokens.items[i] >= 0 &&
              plan->tokens.items[i] < drafts->model->slice->config->vocabulary_size);
    return samples;
}

/* With the noise that the target will have at that position, the two agree as often as their logits allow.
 * Penalties are left out, since a draw with them is counted in the slot. */
static struct batch_draw draw_of(const struct drafts *drafts, struct sampling asked, int32_t slot,
                                 int32_t position)
{
    return (struct batch_draw){
        {asked.key, asked.temperature, asked.top_p, asked.top_k, drafts->logprobs, .min_p = asked.min_p},
        slot,
        .position = position};
}

/* The positions of a draft's rows in one pass. */
static struct range positions_of(const struct plan_draft *draft, int32_t pass)
{
    return pass == 0 ? (struct range){draft->first_position, draft->row_count}
                     : (struct range){draft->first_position + draft->row_count + pass - 1, 1};
}

/* Gives a run its `first_page`. With a window, the rows before a draft's last may see positions whose pages
 * have been given back. Nothing reads those rows' outputs, so any page will do. */
static void add_pages(struct drafts *drafts, struct held_pages held, struct batch_run *run)
{
    const struct cache_groups *groups = &drafts->limits.groups;
    int32_t first =
        cache_group_first_block(&groups->items[cache_groups_drafter_group(groups)], run->first_position);
    int32_t end = DIVIDE_UP(run->first_position + run->row_count, KV_PAGE_TOKENS);
    run->first_page = (int32_t)drafts->pages.count - first;
    ARRAY_RESERVE(&drafts->pages, drafts->pages.count + (size_t)(end - first));
    for (int32_t entry = first; entry < end; entry++)
        drafts->pages.items[drafts->pages.count++] = held.pages[MAX(entry - held.first, 0)];
}

static void add_kv_rows(struct drafts *drafts, struct held_pages held, const struct batch_run *run)
{
    const struct cache_groups *groups = &drafts->limits.groups;
    int32_t first_table = cache_groups_drafter_table(groups);
    int32_t tables = drafts->page_shifts ? cache_groups_tables(groups) : 1;
    for (int32_t table = 0; table < tables; table++) {
        int32_t *rows = drafts->kv_rows + (size_t)table * drafts->batch.row_count + run->first_row;
        for (int32_t row = 0, position = run->first_position; row < run->row_count; row++, position++) {
            int32_t page = table < first_table ? -1
                                               : held.pages[(table - first_table) * held.capacity +
                                                            position / KV_PAGE_TOKENS - held.first];
            rows[row] = page < 0 ? -1 : page * KV_PAGE_TOKENS + position % KV_PAGE_TOKENS;
        }
    }
}

/* `batch->row_count` is already that of the whole pass. */
static void add_run(struct drafts *drafts, const struct plan_draft *draft, int32_t pass)
{
    struct batch *batch = &drafts->batch;
    struct slot_view slot = slots_view(drafts->slots, draft->slot);
    struct range positions = positions_of(draft, pass);
    struct batch_run *run = &drafts->runs[batch->run_count++];
    *run = (struct batch_run){run > drafts->runs ? run[-1].first_row + run[-1].row_count : 0, positions.count,
                              .first_position = positions.first};
    add_pages(drafts, slot.held, run);
    add_kv_rows(drafts, slot.held, run);
    for (int32_t i = 0; i < positions.count; i++) {
        drafts->tokens[run->first_row + i] = BATCH_LAST_SAMPLED(draft->slot);
        drafts->positions[run->first_row + i] = positions.first + i;
    }
    if (pass >= draft->depth)
        return;
    int32_t guessed =
        positions.first + positions.count + drafter_reads_features(&drafts->model->slice->config->drafter);
    drafts->draw_rows[batch->draw_count] = run->first_row + run->row_count - 1;
    drafts->draws[batch->draw_count++] = draw_of(drafts, slot.sampling, draft->slot, guessed);
}

static void submit_pass(struct drafts *drafts, const struct plan *plan, int32_t pass)
{
    struct batch *batch = &drafts->batch;
    *batch = (struct batch){.tokens = pass == 0 ? plan->tokens.items : drafts->tokens,
                            .positions = drafts->positions,
                            .kv_rows = drafts->kv_rows,
                            .page_shifts = drafts->page_shifts,
                            .runs = drafts->runs,
                            .draw_rows = drafts->draw_rows,
                            .draws = drafts->draws};
    drafts->pages.count = 0;
    size_t runs = 0;
    for (; runs < plan->drafts.count && (pass == 0 || pass < plan->drafts.items[runs].depth); runs++)
        batch->row_count += positions_of(&plan->drafts.items[runs], pass).count;
    for (size_t i = 0; i < runs; i++)
        add_run(drafts, &plan->drafts.items[i], pass);
    batch->pages = drafts->pages.items;
    batch->page_count = (int32_t)drafts->pages.count;
    struct backend *backend = drafts->model->backend;
    backend->ops->submit(backend, batch, pass == 0 ? drafter_first_pass : drafter_later_pass, drafts->model);
}

int32_t drafts_run(struct drafts *drafts, const struct plan *plan, struct sample *samples,
                   struct error *error)
{
    struct backend *backend = drafts->model->backend;
    const struct plan_draft *all = plan->drafts.items;
    int32_t count = check_plan(drafts, plan);
    for (int32_t i = 0; i < count; i++)
        samples[i].top = drafts->lists + (size_t)i * MAX(drafts->logprobs, 0);
    int32_t passes = MAX(all[0].depth, 1);
    for (int32_t pass = 0, submitted = 0; pass < passes; pass++) {
        while (submitted < MIN(pass + backend->max_steps, passes))
            submit_pass(drafts, plan, submitted++);
        if (backend->ops->collect(backend, true, drafts->samples, error) != STEP_DONE)
            return -1;
        struct sample *own = samples;
        for (size_t i = 0; i < plan->drafts.count && pass < all[i].depth; own += all[i++].depth)
            sample_copy(&own[pass], &drafts->samples[i]);
    }
    return count;
}
