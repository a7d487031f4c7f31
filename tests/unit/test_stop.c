/* Stop strings against a plain search of the whole text, however the text is cut. */
#include "tests/unit/unit.h"

#include "base/numbers.h"
#include "coordinator/text/stop.h"

static void random_text(uint64_t key, char *text, size_t length)
{
    for (size_t i = 0; i < length; i++)
        text[i] = "aab"[random_at(key, i) % 3];
    text[length] = '\0';
}

/* The length of the text before the stop string that ends first, the longest of those; -1 if there is none.
 */
static int search(const char *text, const struct stop_set *set)
{
    for (size_t end = 1; end <= strlen(text); end++)
        for (size_t start = 0; start < end; start++)
            for (size_t i = 0; i < set->strings.count; i++)
                if (set->strings.items[i].length == end - start &&
                    memcmp(text + start, set->strings.items[i].text, end - start) == 0)
                    return (int)start;
    return -1;
}

UNIT_TEST(any_cuts_give_the_text_before_the_first_stop)
{
    int stopped_count = 0;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        char text[32];
        struct stop_set set = {0};
        for (uint64_t i = 0; i < seed % 4; i++) {
            random_text(random_at(seed, i), text, 3 + random_at(seed, 10 + i) % 6);
            stop_set_add(&set, text, strlen(text));
        }
        random_text(random_at(seed, 20), text, 30);

        struct stop_scanner scanner;
        struct buffer out = {0};
        bool stopped = false;
        stop_scanner_init(&scanner, &set);
        for (size_t at = 0, cut = 0; at < 30 && !stopped; cut++) {
            size_t length = MIN(random_at(seed, 30 + cut) % 5, 30 - at);
            stopped = stop_scanner_feed(&scanner, text + at, length, &out);
            at += length;
        }
        stop_scanner_flush(&scanner, &out);

        int wanted = search(text, &set);
        assert_int_equal(stopped, wanted >= 0);
        text[stopped ? wanted : 30] = '\0';
        assert_string_equal(buffer_text(&out), text);
        stopped_count += stopped;
        buffer_free(&out);
        stop_scanner_free(&scanner);
        stop_set_free(&set);
    }
    assert_in_range(stopped_count, 500, 1500);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_cuts_give_the_text_before_the_first_stop)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
