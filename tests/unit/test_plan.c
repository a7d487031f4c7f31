/* Token masks in a plan: they arrive as they were given, and sparse ones take little room. */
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

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(masks_of_every_density_cross_the_link),
                                       cmocka_unit_test(malformed_masks_are_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
