#include "shard/slots.h"

#include <stdlib.h>

struct slot {
    struct sampling sampling;
    int32_t token_count; /* 0 while the slot is free */
    int32_t page_count;
    int32_t *tokens; /* [max context] */
    int32_t *pages;  /* [pages in a context] */
};

struct slots {
    int32_t count;
    int32_t vocabulary_size;
    struct link_ready limits;
    struct slot *slots;

    struct batch batch; /* over the arrays below */
    int32_t *tokens;
    int32_t *positions;
    int32_t *kv_rows;
    struct batch_run *runs;
    int32_t *pages;
    int32_t *draw_rows;
    struct batch_draw *draws;
};

static int32_t pages_for(int32_t tokens)
{
    return DIVIDE_UP(tokens, KV_PAGE_TOKENS);
}

struct slots *slots_create(int32_t count, const struct link_ready *limits, int32_t vocabulary_size)
{
    size_t rows = (size_t)limits->max_rows;
    size_t context_pages = (size_t)pages_for(limits->max_context);
    struct slots *slots = memory_new(1, sizeof *slots);
    *slots = (struct slots){
        .count = count,
        .vocabulary_size = vocabulary_size,
        .limits = *limits,
        .slots = memory_new((size_t)count, sizeof(struct slot)),
        .tokens = memory_new(rows, sizeof(int32_t)),
        .positions = memory_new(rows, sizeof(int32_t)),
        .kv_rows = memory_new(rows, sizeof(int32_t)),
        .runs = memory_new((size_t)count, sizeof(struct batch_run)),
        .pages = memory_new(count * context_pages, sizeof(int32_t)),
        .draw_rows = memory_new((size_t)count, sizeof(int32_t)),
        .draws = memory_new((size_t)count, sizeof(struct batch_draw)),
    };
    /* One block each, of which only what is used becomes resident. */
    int32_t *tokens = memory_new((size_t)count * limits->max_context, sizeof *tokens);
    int32_t *pages = memory_new(count * context_pages, sizeof *pages);
    for (size_t i = 0; i < (size_t)count; i++)
        slots->slots[i] =
            (struct slot){.tokens = tokens + i * limits->max_context, .pages = pages + i * context_pages};
    return slots;
}

void slots_destroy(struct slots *slots)
{
    void *const blocks[] = {slots->slots[0].tokens, slots->slots[0].pages, slots->slots, slots->tokens,
                            slots->positions,       slots->kv_rows,        slots->runs,  slots->pages,
                            slots->draw_rows,       slots->draws,          slots};
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
}

static struct slot *slot_at(const struct slots *slots, int32_t index, bool occupied)
{
    CHECK(index >= 0 && index < slots->count && (slots->slots[index].token_count > 0) == occupied);
    return &slots->slots[index];
}

static void admit(struct slots *slots, const struct plan *plan)
{
    size_t taken = 0;
    for (size_t i = 0; i < plan->admissions.count; i++) {
        const struct plan_admission *admission = &plan->admissions.items[i];
        struct slot *slot = slot_at(slots, admission->slot, false);
        CHECK(admission->token_count > 0 && admission->token_count <= slots->limits.max_context &&
              taken + admission->token_count <= plan->tokens.count);
        slot->sampling = admission->sampling;
        slot->page_count = 0;
        for (; slot->token_count < admission->token_count; slot->token_count++) {
            int32_t token = plan->tokens.items[taken++];
            CHECK(token >= 0 && token < slots->vocabulary_size);
            slot->tokens[slot->token_count] = token;
        }
    }
}

static void add_run(struct slots *slots, const struct plan_run *run, const struct slot *slot)
{
    struct batch *batch = &slots->batch;
    int32_t end = run->first_position + run->row_count;
    CHECK(batch->run_count < slots->count && run->first_position >= 0 && run->row_count > 0);
    CHECK(run->row_count <= slots->limits.max_rows - batch->row_count && pages_for(end) <= slot->page_count);
    CHECK(end <= slot->token_count || run->row_count == 1);
    CHECK(run->last_token >= PLAN_LAST_SAMPLED && run->last_token < slots->vocabulary_size);
    int32_t newest = run->last_token == PLAN_LAST_SAMPLED ? BATCH_LAST_SAMPLED(run->slot) : run->last_token;

    slots->runs[batch->run_count++] =
        (struct batch_run){batch->row_count, run->row_count, run->first_position, batch->page_count};
    memcpy(slots->pages + batch->page_count, slot->pages, pages_for(end) * sizeof *slot->pages);
    batch->page_count += pages_for(end);
    for (int32_t position = run->first_position; position < end; position++, batch->row_count++) {
        slots->tokens[batch->row_count] = position < slot->token_count ? slot->tokens[position] : newest;
        slots->positions[batch->row_count] = position;
        slots->kv_rows[batch->row_count] =
            slot->pages[position / KV_PAGE_TOKENS] * KV_PAGE_TOKENS + position % KV_PAGE_TOKENS;
    }
    if (run->draws) {
        slots->draw_rows[batch->draw_count] = batch->row_count - 1;
        slots->draws[batch->draw_count++] = (struct batch_draw){slot->sampling, run->slot, end};
    }
}

const struct batch *slots_apply(struct slots *slots, const struct plan *plan)
{
    for (size_t i = 0; i < plan->retired.count; i++)
        slot_at(slots, plan->retired.items[i], true)->token_count = 0;
    admit(slots, plan);

    slots->batch = (struct batch){.tokens = slots->tokens,
                                  .positions = slots->positions,
                                  .kv_rows = slots->kv_rows,
                                  .runs = slots->runs,
                                  .pages = slots->pages,
                                  .draw_rows = slots->draw_rows,
                                  .draws = slots->draws};
    size_t taken = 0;
    for (size_t i = 0; i < plan->runs.count; i++) {
        const struct plan_run *run = &plan->runs.items[i];
        struct slot *slot = slot_at(slots, run->slot, true);
        for (int32_t added = 0; added < run->new_pages; added++) {
            CHECK(taken < plan->pages.count && slot->page_count < pages_for(slots->limits.max_context));
            int32_t page = plan->pages.items[taken++];
            CHECK(page >= 0 && page < slots->limits.kv_pages);
            slot->pages[slot->page_count++] = page;
        }
        add_run(slots, run, slot);
    }
    return &slots->batch;
}
