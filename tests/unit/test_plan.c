/* Token masks in a plan arrive as they were given, and sparse ones take little room. State slots are checked.
 */
#include "comm/link/plan.h"

#include "tests/unit/unit.h"

enum {
    WORDS = 64
};

/* `used` words are not zero, the last word first. */
static void fill_mask(uint32_t *mask, int32_t used)
{
    memset(mask, 0, WORDS * sizeof *mask);
    for (int32_t i = 0; i < used; i++)
        mask[WORDS - 1 - i * 5 % WORDS] = (uint32_t)random_at((uint64_t)used, (uint64_t)i) | 1;
}

UNIT_TEST(masks_of_every_density_cross_the_link)
{
    struct plan sent = {0};
    uint32_t mask[WORDS];
    for (int32_t used = WORDS; used >= 0; used--) {
        fill_mask(mask, used);
        plan_add_mask(&sent, mask, WORDS);
    }
    struct buffer frame = {0};
    plan_write(&sent, &frame);
    struct plan received = {0};
    size_t header = sizeof(struct link_header);
    assert_true(plan_read(&received, (struct link_reader){frame.data + header, frame.length - header}));

    size_t taken = 0;
    uint32_t got[WORDS];
    for (int32_t used = WORDS; used >= 0; used--) {
        size_t start = taken;
        assert_true(plan_take_mask(&received, &taken, got, WORDS));
        fill_mask(mask, used);
        assert_memory_equal(got, mask, sizeof mask);
        assert_in_range(taken - start, 1, used <= 4 ? 1 + 2 * used : 1 + WORDS);
    }
    assert_false(plan_take_mask(&received, &taken, got, WORDS));
    buffer_free(&frame);
    plan_free(&sent);
    plan_free(&received);
}

static bool takes(uint32_t *items, size_t count)
{
    uint32_t mask[WORDS];
    return plan_take_mask(&(struct plan){.masks = {items, count}}, &(size_t){0}, mask, WORDS);
}

UNIT_TEST(malformed_masks_are_refused)
{
    assert_true(takes((uint32_t[]){1, WORDS - 1, 7}, 3));
    assert_false(takes((uint32_t[]){1, WORDS, 7}, 3));
    assert_false(takes((uint32_t[]){1, 0}, 2));
    assert_false(takes((uint32_t[WORDS]){UINT32_MAX}, WORDS));
}

/* Whether a pool of six slots takes a run of 20 rows from position 30, after one that has slots 0 and 1. */
static bool takes_states(struct plan_state second, struct page_copy copy)
{
    struct plan_run runs[] = {{.row_count = 16}, {.first_position = 30, .row_count = 20}};
    struct plan_state states[] = {{-1, 0, 1, 16}, second};
    struct plan plan = {.runs = {runs, 2}, .states = {states, 2}, .state_copies = {&copy, 1}};
    return plan_check_states(&plan, 6, (bool[6]){0});
}

UNIT_TEST(state_slots_that_break_a_rule_are_refused)
{
    static const struct plan_state good[] = {{2, 2, -1, 0}, {2, 5, -1, 0}, {2, 2, 3, 2}, {2, 3, 4, 18}};
    static const struct plan_state bad[] = {{-1, 2, -1, 0}, {-2, 2, -1, 0}, {6, 2, -1, 0}, {2, 6, -1, 0},
                                            {2, -1, -1, 0}, {0, 2, -1, 0},  {1, 2, -1, 0}, {2, 0, -1, 0},
                                            {2, 2, 1, 2},   {2, 2, 2, 2},   {2, 3, 2, 2},  {2, 2, 6, 2},
                                            {2, 2, 3, 3},   {2, 2, 3, 34},  {2, 2, 3, -14}};
    static const struct page_copy bad_copies[] = {{6, 2}, {2, 6}, {-1, 2}, {2, 2}};
    for (size_t i = 0; i < COUNT_OF(good); i++)
        assert_true(takes_states(good[i], (struct page_copy){5, 2}));
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(takes_states(bad[i], (struct page_copy){5, 2}));
    for (size_t i = 0; i < COUNT_OF(bad_copies); i++)
        assert_false(takes_states(good[0], bad_copies[i]));

    struct plan without_states = {.runs = {&(struct plan_run){.row_count = 1}, 1}};
    assert_true(plan_check_states(&without_states, 0, (bool[1]){0}));
    assert_false(plan_check_states(&without_states, 1, (bool[1]){0}));
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(masks_of_every_density_cross_the_link),
                                       cmocka_unit_test(malformed_masks_are_refused),
                                       cmocka_unit_test(state_slots_that_break_a_rule_are_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
