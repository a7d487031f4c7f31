/* Each way in which bare cJSON would lose or accept something that it should not. */
#include "tests/unit/unit.h"

#include <math.h>

#include "base/json.h"

static cJSON *parse(const char *text)
{
    struct error error;
    cJSON *root = json_parse(text, strlen(text), &error);
    assert_non_null(root);
    return root;
}

static void assert_refused(const char *text, const char *reason)
{
    struct error error;
    assert_null(json_parse(text, strlen(text), &error));
    assert_contains(error.message, reason);
}

UNIT_TEST(nul_survives)
{
    cJSON *root = parse("{\"text\": \"a\\u0000b\\\\u0000\"}");
    struct buffer text = {0};
    json_unpack_text(&text, json_get_string(root, "text"));
    assert_int_equal(text.length, 9);
    assert_memory_equal(text.data, "a\0b\\u0000", 9);
    buffer_free(&text);
    cJSON_Delete(root);
}

UNIT_TEST(numbers_keep_their_spelling)
{
    cJSON *root =
        parse("{\"list\": [1, \"2.5\", {\"x\": 3}], \"float\": 1.0, \"int\": 1, \"big\": 9007199254740993,"
              "\"huge\": 18446744073709551616, \"low\": -Infinity, \"nan\": NaN}");
    int64_t value = 0;
    assert_false(json_is_integer(json_get(root, "float")));
    assert_true(json_is_integer(json_get(root, "int")));
    assert_true(json_to_integer(json_get(root, "big"), &value));
    assert_int_equal(value, 9007199254740993);
    assert_false(json_to_integer(json_get(root, "huge"), &value));
    assert_true(json_get(root, "low")->valuedouble == -INFINITY);
    assert_true(isnan(json_get(root, "nan")->valuedouble));
    cJSON_Delete(root);
}

UNIT_TEST(members_are_exact_and_null_is_absent)
{
    cJSON *root = parse("{\"Key\": 1, \"twice\": 1, \"twice\": 2, \"none\": null}");
    assert_null(json_get(root, "key"));
    assert_null(json_get(root, "none"));
    assert_int_equal(json_get(root, "twice")->valueint, 2);
    struct error error;
    int32_t value = 7;
    assert_true(json_read_int32(root, "none", 0, 1, &value, &error));
    assert_false(json_read_int32(root, "twice", 0, 1, &value, &error));
    assert_int_equal(value, 7);
    assert_string_equal(error.message, "twice is 2; it must be an integer from 0 to 1");
    cJSON_Delete(root);
}

UNIT_TEST(broken_text_is_refused_with_its_place)
{
    char deep[3001] = {0};
    assert_refused(memset(deep, '[', 3000), "nested");
    assert_refused("", "empty");
    assert_refused("{}\n x", "line 2, column 2: more text");
    assert_refused("\"\xFF\"", "not UTF-8");
    assert_refused("\"abc\\", "not closed");
    assert_refused("\"a\\uZZZZb\"", "hex digits");
    assert_refused("\"\\ud800\"", "escape");
    assert_refused("[1, -]", "column 5");
    static const char *const numbers[] = {"01", "1.", "-.5", "1e+", "1eNaN", "NaN5", "5NaN", "Infinity0"};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        assert_refused(numbers[i], "not a number");
}

UNIT_TEST(any_bytes_are_written_as_valid_json)
{
    struct buffer out = {0};
    json_write_bytes(&out, "\"\\\n\0\xC3\xA9\x80\xF0\x9F\x98", 10);
    assert_string_equal(out.data, "\"\\\"\\\\\\n\\u0000\xC3\xA9\xEF\xBF\xBD\xEF\xBF\xBD\"");
    buffer_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nul_survives),
        cmocka_unit_test(numbers_keep_their_spelling),
        cmocka_unit_test(members_are_exact_and_null_is_absent),
        cmocka_unit_test(broken_text_is_refused_with_its_place),
        cmocka_unit_test(any_bytes_are_written_as_valid_json),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
