/* On the wire: the number, a byte for `defers_draws`, then each list as a 32-bit count and its items. */
#include "comm/link/plan.h"

#include <stdlib.h>

#define EACH_LIST(action)                                                                                   \
    action(retired) action(admissions) action(tokens) action(biases) action(copies) action(runs)            \
        action(proposals) action(pages) action(late_masks) action(masks) action(pools) action(second_types) \
            action(supplies)

void plan_clear(struct plan *plan)
{
    plan->defers_draws = false;
#define CLEAR(list) plan->list.count = 0;
    EACH_LIST(CLEAR)
    plan->deliveries.count = 0;
}

void plan_free(struct plan *plan)
{
#define FREE(list) free(plan->list.items);
    EACH_LIST(FREE)
    free(plan->deliveries.items);
    *plan = (struct plan){0};
}

static void write_list(struct buffer *out, const void *items, size_t count, size_t size)
{
    buffer_append(out, &(uint32_t){(uint32_t)count}, sizeof(uint32_t));
    buffer_append(out, items, count * size);
}

void plan_write(const struct plan *plan, struct buffer *out)
{
    size_t start = link_begin_frame(out, LINK_PLAN);
    buffer_append(out, &plan->number, sizeof plan->number);
    buffer_append_byte(out, plan->defers_draws ? 1 : 0);
#define WRITE(list) write_list(out, plan->list.items, plan->list.count, sizeof *plan->list.items);
    EACH_LIST(WRITE)
    link_end_frame(out, start);
}

bool plan_read(struct plan *plan, struct link_reader reader)
{
    uint32_t count;
    char defers_draws;
    if (!link_read(&reader, &plan->number, sizeof plan->number) || !link_read(&reader, &defers_draws, 1))
        return false;
    plan->defers_draws = defers_draws != 0;
#define READ(list)                                                                                   \
    if (!link_read(&reader, &count, sizeof count) || count > reader.left / sizeof *plan->list.items) \
        return false;                                                                                \
    ARRAY_RESERVE(&plan->list, count);                                                               \
    plan->list.count = count;                                                                        \
    link_read(&reader, plan->list.items, count * sizeof *plan->list.items);
    EACH_LIST(READ)
    return reader.left == 0;
}
