/* On the wire: the number, a byte for `defers_draws`, then each list as a 32-bit count and its items.
 *
 * A token mask is WHOLE_MASK and all its words; or a count, and as many pairs of a word's index and that
 * word. */
#include "comm/link/plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/mask_scan.h"

#define WHOLE_MASK UINT32_MAX
/* A mask is sent whole once more than its words divided by this are not zero. */
#define SPARSE_MASK_DIVISOR 8

#define EACH_LIST(action)                                                                                \
    action(retired) action(admissions) action(tokens) action(biases) action(copies) action(state_copies) \
        action(runs) action(states) action(repeated) action(proposals) action(pages) action(late_masks)  \
            action(masks) action(pools) action(second_types) action(supplies) action(stretches)          \
                action(drafts) action(listed)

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

void plan_add_mask(struct plan *plan, const uint32_t *mask, int32_t words)
{
    ARRAY_RESERVE(&plan->masks, plan->masks.count + 1 + (size_t)words);
    uint32_t *out = plan->masks.items + plan->masks.count;
    size_t pairs = 0;
    for (int32_t index = 0; (index = mask_next_word(mask, index, words)) < words; index++) {
        if (pairs == (size_t)words / SPARSE_MASK_DIVISOR) {
            out[0] = WHOLE_MASK;
            memcpy(out + 1, mask, words * sizeof *mask);
            plan->masks.count += 1 + (size_t)words;
            return;
        }
        out[1 + 2 * pairs] = (uint32_t)index;
        out[2 + 2 * pairs++] = mask[index];
    }
    out[0] = (uint32_t)pairs;
    plan->masks.count += 1 + 2 * pairs;
}

bool plan_take_mask(const struct plan *plan, size_t *taken, uint32_t *mask, int32_t words)
{
    if (*taken >= plan->masks.count)
        return false;
    const uint32_t *in = plan->masks.items + *taken;
    size_t length = in[0] == WHOLE_MASK ? (size_t)words : 2 * (size_t)in[0];
    if (length >= plan->masks.count - *taken)
        return false;
    *taken += 1 + length;
    if (in[0] == WHOLE_MASK) {
        memcpy(mask, in + 1, words * sizeof *mask);
        return true;
    }
    memset(mask, 0, words * sizeof *mask);
    for (const uint32_t *pair = in + 1; pair < in + 1 + length; pair += 2) {
        if (pair[0] >= (uint32_t)words)
            return false;
        mask[pair[0]] = pair[1];
    }
    return true;
}

static bool is_slot(int32_t slot, int32_t slots)
{
    return slot >= 0 && slot < slots;
}

/* False if there is no such slot, or it is used already. */
static bool use_slot(int32_t slot, int32_t slots, bool *used)
{
    if (!is_slot(slot, slots) || used[slot])
        return false;
    used[slot] = true;
    return true;
}

static bool check_state(const struct plan_state *state, const struct plan_run *run, int32_t slots, bool *used)
{
    if ((state->source == -1) != (run->first_position == 0) || !use_slot(state->target, slots, used) ||
        (state->source != -1 && state->source != state->target && !use_slot(state->source, slots, used)))
        return false;
    return state->snapshot == -1 ||
           (use_slot(state->snapshot, slots, used) && state->snapshot_rows > 0 &&
            state->snapshot_rows <= run->row_count &&
            (run->proposals > 0
                 ? state->snapshot_rows == (int64_t)run->row_count - run->proposals
                 : ((int64_t)run->first_position + state->snapshot_rows) % KV_PAGE_TOKENS == 0));
}

bool plan_check_states(const struct plan *plan, int32_t slots, bool *used)
{
    for (size_t i = 0; i < plan->state_copies.count; i++) {
        struct page_copy copy = plan->state_copies.items[i];
        if (!is_slot(copy.source, slots) || !is_slot(copy.target, slots) || copy.source == copy.target)
            return false;
    }
    if (plan->states.count != (slots > 0 ? plan->runs.count : 0))
        return false;
    memset(used, 0, (size_t)slots * sizeof *used);
    for (size_t i = 0; i < plan->states.count; i++)
        if (!check_state(&plan->states.items[i], &plan->runs.items[i], slots, used))
            return false;
    return true;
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
