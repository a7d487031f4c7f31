#include "shard/serve/drafts.h"

#include <stdlib.h>
#include <string.h>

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
    struct batch_run *runs;
    ARRAY(int32_t) pages;
    int32_t *draw_rows;
    struct batch_draw *draws;
    struct sample *samples; /* of one pass */
};

struct drafts *drafts_create(struct model *drafter, const struct slots *slots,
                             const struct link_ready *limits, int32_t logprobs)
{
    size_t rows = (size_t)limits->max_rows;
    size_t runs = (size_t)drafter->limits.rows[ROW_PER_SLOT];
    struct drafts drafts = {drafter,
                            slots,
                            *limits,
                            logprobs,
                            .tokens = memory_new(rows, sizeof(int32_t)),
                            .positions = memory_new(rows, sizeof(int32_t)),
                            .kv_rows = memory_new(rows, sizeof(int32_t)),
                            .runs = memory_new(runs, sizeof(struct batch_run)),
                            .draw_rows = memory_new(runs, sizeof(int32_t)),
                            .draws = memory_new(runs, sizeof(struct batch_draw)),
                            .samples = memory_new(runs, sizeof(struct sample))};
    return memory_duplicate(&drafts, 1, sizeof drafts);
}

void drafts_destroy(struct drafts *drafts)
{
    if (!drafts)
        return;
    void *const blocks[] = {drafts->tokens,      drafts->positions, drafts->kv_rows, drafts->runs,
                            drafts->pages.items, drafts->draw_rows, drafts->draws,   drafts->samples};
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
        CHECK((int64_t)draft->first_position + draft->row_count + MAX(draft->depth - 1, 0) <=
              (int64_t)slots_view(drafts->slots, draft->slot).page_count * KV_PAGE_TOKENS);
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

static void add_run(struct drafts *drafts, const struct plan_draft *draft, int32_t pass)
{
    struct batch *batch = &drafts->batch;
    struct slot_view slot = slots_view(drafts->slots, draft->slot);
    int32_t end = draft->first_position + draft->row_count + pass;
    int32_t first = pass == 0 ? draft->first_position : end - 1;
    drafts->runs[batch->run_count++] =
        (struct batch_run){batch->row_count, end - first, first, (int32_t)drafts->pages.count};
    size_t pages = (size_t)DIVIDE_UP(end, KV_PAGE_TOKENS);
    ARRAY_RESERVE(&drafts->pages, drafts->pages.count + pages);
    memcpy(drafts->pages.items + drafts->pages.count, slot.pages, pages * sizeof *slot.pages);
    drafts->pages.count += pages;

    for (int32_t position = first; position < end; position++, batch->row_count++) {
        int32_t page = slot.pages[position / KV_PAGE_TOKENS];
        drafts->tokens[batch->row_count] = BATCH_LAST_SAMPLED(draft->slot);
        drafts->positions[batch->row_count] = position;
        drafts->kv_rows[batch->row_count] = page < 0 ? -1 : page * KV_PAGE_TOKENS + position % KV_PAGE_TOKENS;
    }
    if (pass >= draft->depth)
        return;
    int32_t guessed = end + drafter_reads_features(&drafts->model->slice->config->drafter);
    drafts->draw_rows[batch->draw_count] = batch->row_count - 1;
    drafts->draws[batch->draw_count++] = draw_of(drafts, slot.sampling, draft->slot, guessed);
}

static void submit_pass(struct drafts *drafts, const struct plan *plan, int32_t pass)
{
    struct batch *batch = &drafts->batch;
    *batch = (struct batch){.tokens = pass == 0 ? plan->tokens.items : drafts->tokens,
                            .positions = drafts->positions,
                            .kv_rows = drafts->kv_rows,
                            .runs = drafts->runs,
                            .draw_rows = drafts->draw_rows,
                            .draws = drafts->draws};
    drafts->pages.count = 0;
    for (size_t i = 0; i < plan->drafts.count && (pass == 0 || pass < plan->drafts.items[i].depth); i++)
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
    int32_t passes = MAX(all[0].depth, 1);
    for (int32_t pass = 0, submitted = 0; pass < passes; pass++) {
        while (submitted < MIN(pass + backend->max_steps, passes))
            submit_pass(drafts, plan, submitted++);
        if (backend->ops->collect(backend, true, drafts->samples, error) != STEP_DONE)
            return -1;
        struct sample *own = samples;
        for (size_t i = 0; i < plan->drafts.count && pass < all[i].depth; own += all[i++].depth)
            own[pass] = drafts->samples[i];
    }
    return count;
}
