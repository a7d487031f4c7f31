/* The interpreter against what Jinja renders (tests/reference/golden/jinja.jsonl), and its own limits. */
#include "tests/unit/unit.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/memory.h"
#include "coordinator/text/jinja/jinja.h"

static cJSON *parse(const char *text, size_t length)
{
    struct error error;
    cJSON *json = json_parse(text, length, &error);
    assert_non_null(json);
    return json;
}

static bool render(const char *source, const cJSON *variables, struct jinja_limits limits, struct buffer *out,
                   struct error *error)
{
    struct jinja_template *template = jinja_compile(source, strlen(source), error);
    bool ok = template && jinja_render(template, variables, limits, out, error);
    jinja_free(template);
    return ok;
}

/* `row` is [template, output], with null for an error. */
static bool agrees(const cJSON *row, const cJSON *variables)
{
    const char *source = row->child->valuestring;
    const char *packed = cJSON_GetStringValue(row->child->next);
    struct buffer expected = {0};
    struct buffer out = {0};
    struct error error;
    json_unpack_text(&expected, packed ? packed : "");
    bool ok = render(source, variables, JINJA_DEFAULT_LIMITS, &out, &error);
    bool same = ok == (packed != NULL) && out.length == expected.length &&
                memcmp(buffer_text(&out), buffer_text(&expected), out.length) == 0 &&
                (ok || strncmp(error.message, "line ", 5) == 0);
    if (!same)
        print_error("%s\n  expected: %s\n  got:      %s\n", source, packed ? packed : "an error",
                    ok ? buffer_text(&out) : error.message);
    buffer_free(&expected);
    buffer_free(&out);
    return same;
}

UNIT_TEST(renders_as_jinja_does)
{
    struct buffer golden = {0};
    struct error error;
    assert_true(file_read_text(JINJA_GOLDEN, &golden, &error));
    cJSON *variables = parse(golden.data, strcspn(golden.data, "\n"));
    int cases = 0;
    int failures = 0;
    for (const char *line = strchr(golden.data, '\n') + 1; *line; line = strchr(line, '\n') + 1, cases++) {
        cJSON *row = parse(line, strcspn(line, "\n"));
        failures += !agrees(row, variables);
        cJSON_Delete(row);
    }
    assert_true(cases > 100);
    assert_int_equal(failures, 0);
    cJSON_Delete(variables);
    buffer_free(&golden);
}

/* Small enough to reach quickly, with the real depth, which must fit the stack. */
#define SMALL_LIMITS \
    ((struct jinja_limits){.steps = 2000000, .memory = 32 << 20, .depth = JINJA_DEFAULT_LIMITS.depth})

static void assert_refused(const char *source, const char *reason)
{
    cJSON *variables = cJSON_CreateObject();
    struct buffer out = {0};
    struct error error;
    assert_false(render(source, variables, SMALL_LIMITS, &out, &error));
    assert_contains(error.message, reason);
    assert_int_equal(out.length, 0);
    cJSON_Delete(variables);
}

UNIT_TEST(errors_give_the_line)
{
    assert_refused("a\n{# b\n#}\n{{ 1 | shout }}", "line 4: the filter 'shout' is unknown");
    assert_refused("{{ 'a\nb' }}\n{% extends 'x' %}", "line 3: found 'extends'");
    assert_refused("\n{{ 1\n\n", "line 2: a tag has no closing }}");
    assert_refused("{% macro m() %}\n{{ a.b }}{% endmacro %}\n{{ m() }}", "line 2: 'a' is undefined");
    assert_refused("{% macro m() %}\n{% endmacro %}\n{{ m() + 1 }}", "line 3: `+` does not apply");
    assert_refused("caf\xE9", "byte 4 of the template is not UTF-8");
}

UNIT_TEST(what_python_would_do_differently_is_refused)
{
    assert_refused("{{ 2 ** 64 }}", "does not fit in 64 bits");
    assert_refused("{{ (-9223372036854775807 - 1) // -1 }}", "does not fit in 64 bits");
    assert_refused("{{ 99999999999999999999 }}", "does not fit in 64 bits");
    assert_refused("{{ [1] | select }}", "a generator");
    assert_refused("{{ '\\ud800' }}", "U+D800");
}

UNIT_TEST(runaways_are_stopped)
{
    assert_refused("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps");
    assert_refused("{% set s = 'a' * 999999 %}{% for a in range(99999) %}{{ 'b' in s }}{% endfor %}",
                   "steps");
    assert_refused(
        "{% set n = namespace(a=[]) %}{% for i in range(99) %}{% set n.a = [n.a, n.a] %}{% endfor %}"
        "{{ n.a == n.a + [] }}",
        "steps");
    assert_refused("{{ 'ab' * 9223372036854775807 }}", "memory");
    assert_refused("{{ [1] * 9223372036854775807 }}", "memory");
    assert_refused(
        "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "memory");
    assert_refused("{% for i in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", "memory");
    assert_refused("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nests more than");
    assert_refused("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "nests more than");
    assert_refused("{% set n = namespace() %}{% set n.me = n %}{{ n }}", "nests more than");
    assert_refused("{% set n = namespace(a=[]) %}{% for i in range(9999) %}{% set n.a = [n.a] %}{% endfor %}"
                   "{{ n.a | tojson }}",
                   "nests more than");
}

UNIT_TEST(deep_source_is_refused)
{
    /* The middle part of each is repeated. */
    static const char *const repeats[][3] = {
        {"{{ ", "(", " }}"},    {"{{ ", "[", " }}"},     {"{{ ", "-", " }}"},
        {"{{ ", "not ", " }}"}, {"{{ 1", "+1", " }}"},   {"{{ a", "|trim", " }}"},
        {"", "{% if 1 %}", ""}, {"{% set ", "(", " %}"}, {"{{ ", "a if b else ", " }}"},
    };
    for (size_t i = 0; i < COUNT_OF(repeats); i++) {
        struct buffer source = {0};
        buffer_append_string(&source, repeats[i][0]);
        for (int count = 0; count < 20000; count++)
            buffer_append_string(&source, repeats[i][1]);
        buffer_append_string(&source, repeats[i][2]);
        assert_refused(source.data, "nests more than");
        buffer_free(&source);
    }
}

/* Each of these would pass the small limits many times over if it copied what it had built so far. */
UNIT_TEST(long_loops_are_linear)
{
    cJSON *variables = cJSON_CreateObject();
    struct buffer out = {0};
    struct error error;
    assert_true(render("{% set n = namespace(text='', list=[]) %}{% for i in range(10000) %}"
                       "{% set n.text = n.text + 'twenty bytes of text' %}{% set n.list = n.list + [i] %}"
                       "{% for later in n.list[1:] %}{% break %}{% endfor %}"
                       "{% for earlier in range(i, -1, -1) %}{% break %}{% endfor %}"
                       "{% endfor %}{{ n.text | length }} {{ n.list | unique | sum }}",
                       variables, SMALL_LIMITS, &out, &error));
    assert_string_equal(buffer_text(&out), "200000 49995000");
    buffer_free(&out);
    cJSON_Delete(variables);
}

struct worker {
    pthread_t thread;
    const struct jinja_template *template;
    char name[2];
    int mistakes;
};

static void *render_repeatedly(void *argument)
{
    struct worker *worker = argument;
    cJSON *variables = cJSON_CreateObject();
    cJSON_AddStringToObject(variables, "name", worker->name);
    for (int i = 0; i < 2000; i++) {
        struct buffer out = {0};
        struct error error;
        worker->mistakes += !jinja_render(worker->template, variables, JINJA_DEFAULT_LIMITS, &out, &error) ||
                            out.length != 4 || out.data[3] != worker->name[0];
        buffer_free(&out);
    }
    cJSON_Delete(variables);
    return NULL;
}

UNIT_TEST(threads_share_a_template)
{
    const char *source = "{{ 'Hi' ' ' + name }}";
    struct error error;
    struct jinja_template *template = jinja_compile(source, strlen(source), &error);
    struct worker workers[4];
    for (size_t i = 0; i < COUNT_OF(workers); i++) {
        workers[i] = (struct worker){.template = template, .name = {(char)('a' + i)}};
        assert_int_equal(pthread_create(&workers[i].thread, NULL, render_repeatedly, &workers[i]), 0);
    }
    for (size_t i = 0; i < COUNT_OF(workers); i++) {
        pthread_join(workers[i].thread, NULL);
        assert_int_equal(workers[i].mistakes, 0);
    }
    jinja_free(template);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(renders_as_jinja_does),
        cmocka_unit_test(errors_give_the_line),
        cmocka_unit_test(what_python_would_do_differently_is_refused),
        cmocka_unit_test(runaways_are_stopped),
        cmocka_unit_test(deep_source_is_refused),
        cmocka_unit_test(long_loops_are_linear),
        cmocka_unit_test(threads_share_a_template),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
