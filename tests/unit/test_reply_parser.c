#include "base/numbers.h"
#include "coordinator/text/tools/parser.h"
#include "tests/unit/unit.h"

/* Parses `text` in pieces of `piece` bytes, or of random sizes if that is 0, and describes the parts as
 * reasoning|content|name(arguments)... */
static void describe(struct reply_syntax syntax, const char *text, size_t piece, struct buffer *out)
{
    static const char offered[] = "[{\"name\": \"add\"}, {\"name\": \"now\"}]";
    struct error error;
    cJSON *tools = json_parse(offered, strlen(offered), &error);
    struct reply_items items = {0};
    struct reply_parser *parser = reply_parser_create(syntax, tools, &items);
    for (size_t at = 0, size; text[at]; at += size) {
        size = MIN(piece ? piece : 1 + random_at(strlen(text), at) % 9, strlen(text + at));
        reply_parser_feed(parser, text + at, size);
    }
    reply_parser_finish(parser, false);
    buffer_truncate(out, 0);
    for (enum item_kind kind = ITEM_REASONING; kind <= ITEM_CALL; kind++) {
        for (size_t i = 0; i < items.count; i++) {
            const struct reply_item *item = &items.items[i];
            if (item->kind == kind && kind == ITEM_CALL)
                buffer_printf(out, "%s(%s)", item->name, buffer_text(&item->text));
            else if (item->kind == kind)
                buffer_append_string(out, buffer_text(&item->text));
        }
        buffer_append_string(out, kind == ITEM_CALL ? "" : "|");
    }
    reply_parser_free(parser);
    reply_items_free(&items);
    cJSON_Delete(tools);
}

static void expect(struct reply_syntax syntax, const char *text, const char *expected)
{
    struct buffer found = {0};
    for (size_t piece = 0; piece <= strlen(text); piece++) {
        describe(syntax, text, piece, &found);
        assert_string_equal(found.data, expected);
    }
    buffer_free(&found);
}

static void expect_content(struct reply_syntax syntax, const char *text)
{
    struct buffer expected = {0};
    buffer_printf(&expected, "|%s|", text);
    expect(syntax, text, expected.data);
    buffer_free(&expected);
}

#define ADD "{\"name\": \"add\", \"arguments\": {\"a\": [1, {\"b\": \"}\\\"</tool_call>\"}]}}"
#define ADDED "add({\"a\": [1, {\"b\": \"}\\\"</tool_call>\"}]})"
#define HERMES(object) "<tool_call>\n" object "\n</tool_call>"

#define CALLS(name) ((struct reply_syntax){.calls = call_format_named(name)})

UNIT_TEST(two_calls_of_which_one_has_no_arguments)
{
    expect(CALLS("hermes"), HERMES(ADD) "\n" HERMES("{\"name\": \"now\"}") "\n", "||" ADDED "now({})");
    expect(CALLS("llama3_json"), "<|python_tag|>" ADD "; {\"name\": \"now\", \"parameters\": {}}",
           "||" ADDED "now({})");
    expect(CALLS("mistral"),
           "[TOOL_CALLS] [" ADD ", {\"name\": \"now\", \"arguments\": {}, \"id\": \"abcdefghi\"}]",
           "||" ADDED "now({})");
}

UNIT_TEST(content_around_calls_loses_only_the_space_before_them)
{
    expect(CALLS("hermes"), " Let me <<add.\n\n" HERMES(ADD) " Done. ", "| Let me <<add. Done. |" ADDED);
    expect(CALLS("hermes"), HERMES(ADD) "\nDone.", "|Done.|" ADDED);
    expect(CALLS("mistral"), "[So][TOOL_CALLS][" ADD "]", "|[So]|" ADDED);
    expect(CALLS("llama3_json"), " \n" ADD "\nDone {\"name\": \"now\"}", "|Done {\"name\": \"now\"}|" ADDED);
}

UNIT_TEST(arguments_may_come_first_or_as_text)
{
    expect(CALLS("hermes"), HERMES("{\"arguments\": {\"a\": 1.50}, \"name\": \"add\"}"),
           "||add({\"a\":1.50})");
    expect(CALLS("hermes"), HERMES("{\"name\": \"add\", \"arguments\": \"{\\\"a\\\": 1}\"}"),
           "||add({\"a\": 1})");
    expect(CALLS("llama3_json"), "{\"type\": \"function\", \"name\": \"add\", \"parameters\": {\"a\": 1}}",
           "||add({\"a\": 1})");
}

UNIT_TEST(what_only_looks_like_a_call_is_content)
{
    expect_content(CALLS("hermes"), "a <tool_call> is a tag, and so is <tool_cal");
    expect_content(CALLS("hermes"), "x " HERMES("{\"name\": 3}") " ");
    expect_content(CALLS("hermes"), HERMES("{name: add}"));
    expect_content(CALLS("hermes"), "<tool_call>\n{\"name\": \"ad");
    expect_content(CALLS("mistral"), "[TOOL_CALLS] [[1]]");
    expect_content(CALLS("llama3_json"), "{\"name\": \"Ada\", \"parameters\": {}}");
    expect_content(CALLS("llama3_json"), "{\"name\": \"add\", \"age\": 3}");
    expect_content(CALLS("llama3_json"), "Try " ADD);
    expect_content((struct reply_syntax){.calls = call_format_named("hermes"), .calls_alone = true},
                   "\"" HERMES(ADD));
    expect_content((struct reply_syntax){0}, "<think>a</think>" HERMES(ADD));
}

UNIT_TEST(a_call_that_is_cut_short_keeps_what_it_has)
{
    expect(CALLS("hermes"), "<tool_call>{\"name\": \"add\", \"arguments\": {\"a\": [1,",
           "||add({\"a\": [1,)");
    expect(CALLS("hermes"), "<tool_call>" ADD "\n</tool_", "||" ADDED);
    expect(CALLS("hermes"), "<tool_call>" ADD "\n<tool_call>" ADD, "||" ADDED ADDED);
}

UNIT_TEST(later_calls_are_dropped_if_one_is_wanted)
{
    expect((struct reply_syntax){.calls = call_format_named("hermes"), .one_call = true},
           HERMES("{\"name\": \"now\"}") HERMES(ADD) HERMES("{\"name\": \"now\"}"), "||now({})");
}

UNIT_TEST(reasoning_is_split_from_content)
{
    struct reply_syntax syntax = {.reasoning.state = REASONING_OPTIONAL,
                                  .calls = call_format_named("hermes")};
    expect(syntax, "<think>\nIs 1 </ 2?\n\nYes.\n</think>\n\n\nIt is.", "Is 1 </ 2?\n\nYes.|\nIt is.|");
    expect(syntax, "\n<think>" HERMES(ADD) "</think>" HERMES(ADD), HERMES(ADD) "||" ADDED);
    expect(syntax, "<think>\n\n</think>\n\nHi", "|Hi|");
    expect(syntax, "<think>cut </thi", "cut </thi||");
    expect(syntax, HERMES(ADD), "||" ADDED);
    expect_content(syntax, " <thin ice <think>a</think>");
    expect_content(syntax, " <thi");
    expect((struct reply_syntax){.reasoning.state = REASONING_OPEN}, "So.\n</think>\n\nHi </think>",
           "So.|Hi </think>|");
}

UNIT_TEST(whole_calls_may_end_the_reasoning)
{
    struct reply_syntax syntax = {.reasoning.state = REASONING_OPEN, .calls = call_format_named("hermes")};
    expect(syntax, "So.\n\n" HERMES(ADD) "\n" HERMES(ADD) "\n", "So.||" ADDED ADDED);
    expect(syntax, HERMES(ADD), "||" ADDED);
    expect(syntax, "<think>Use <tool_call><tool_call>" ADD, "Use <tool_call>||" ADDED);
    expect(syntax, HERMES(ADD) " No.\n" HERMES("{\"name\": \"now\"}"), HERMES(ADD) " No.||now({})");
    expect(syntax, HERMES(ADD) " No.", HERMES(ADD) " No.||");
    expect(syntax, "<tool_call>{\"name\": \"add\", \"arguments\": {",
           "<tool_call>{\"name\": \"add\", \"arguments\": {||");
    syntax.calls = call_format_named("llama3_json");
    expect(syntax, "Is {\"a\": 1} so?\n" ADD, "Is {\"a\": 1} so?||" ADDED);
    syntax.calls = call_format_named("mistral");
    expect(syntax, "So.[TOOL_CALLS][" ADD "]", "So.||" ADDED);
}

static void expect_so_far(const char *format, const char *text, const char *arguments)
{
    static const char offered[] = "[{\"name\": \"add\", \"other_types\": 16}]";
    struct error error;
    cJSON *tools = json_parse(offered, strlen(offered), &error);
    struct reply_items items = {0};
    struct reply_parser *parser = reply_parser_create(CALLS(format), tools, &items);
    reply_parser_feed(parser, text, strlen(text));
    assert_int_equal(items.count, 2);
    assert_string_equal(items.items[0].text.data, "Hi");
    assert_string_equal(items.items[1].text.data, arguments);
    reply_parser_free(parser);
    reply_items_free(&items);
    cJSON_Delete(tools);
}

UNIT_TEST(arguments_are_given_out_as_they_come)
{
    expect_so_far("hermes", "Hi <tool_call>{\"name\": \"add\", \"arguments\": {\"a\"", "{\"a\"");
    expect_so_far("deepseek_v31", "Hi<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>{\"a",
                  "{\"a");
    expect_so_far("qwen3_coder", "Hi\n<tool_call>\n<function=add>\n<parameter=a>\n1 \"<b>\n",
                  "{\"a\": \"1 \\\"<b>");
    expect_so_far("gemma4", "Hi<|tool_call>call:add{a:[<|\"|>b\nc<|", "{\"a\": [\"b\\nc");
}

UNIT_TEST(any_jumble_of_marks_parses_alike_however_it_is_cut)
{
    static const char *const pieces[] = {"<think>",
                                         "</think>",
                                         "<tool_call>",
                                         "</tool_call>",
                                         "[TOOL_CALLS]",
                                         "<|python_tag|>",
                                         ADD,
                                         "{\"name\": \"now\"",
                                         "{",
                                         "}",
                                         "[",
                                         "]",
                                         "\"",
                                         "\\",
                                         ",",
                                         ";",
                                         "\n",
                                         " ",
                                         "<",
                                         "é",
                                         ", \"arguments\": {"};
    static const char *const formats[] = {"none", "hermes", "llama3_json", "mistral"};
    struct buffer text = {0};
    struct buffer whole = {0};
    struct buffer cut = {0};
    for (uint64_t seed = 0; seed < 3000; seed++) {
        struct reply_syntax syntax = {.reasoning.state = seed % 5,
                                      .calls = call_format_named(formats[seed / 5 % 4]),
                                      .one_call = seed / 20 % 2,
                                      .calls_alone = seed / 40 % 2};
        buffer_truncate(&text, 0);
        for (uint64_t i = 0; i < 12; i++)
            buffer_append_string(&text, pieces[random_at(seed, i) % COUNT_OF(pieces)]);
        describe(syntax, text.data, text.length, &whole);
        describe(syntax, text.data, seed / 80 % 2, &cut);
        assert_string_equal(cut.data, whole.data);
    }
    buffer_free(&text);
    buffer_free(&whole);
    buffer_free(&cut);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_calls_of_which_one_has_no_arguments),
        cmocka_unit_test(content_around_calls_loses_only_the_space_before_them),
        cmocka_unit_test(arguments_may_come_first_or_as_text),
        cmocka_unit_test(what_only_looks_like_a_call_is_content),
        cmocka_unit_test(a_call_that_is_cut_short_keeps_what_it_has),
        cmocka_unit_test(later_calls_are_dropped_if_one_is_wanted),
        cmocka_unit_test(reasoning_is_split_from_content),
        cmocka_unit_test(whole_calls_may_end_the_reasoning),
        cmocka_unit_test(arguments_are_given_out_as_they_come),
        cmocka_unit_test(any_jumble_of_marks_parses_alike_however_it_is_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
