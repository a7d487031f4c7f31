/* The input is a template. What it renders is valid text, and the same twice. */
#include "coordinator/text/jinja/jinja.h"

#include "tests/fuzz/fuzz.h"

void fuzz_one(const char *data, size_t size)
{
    static const struct jinja_limits limits = {.steps = 50000, .memory = 1 << 20, .depth = 200};
    static cJSON *variables;
    struct error error;
    if (!variables)
        CHECK((variables = json_parse_file(fuzz_model(), "variables.json", &error)));

    struct jinja_template *template = jinja_compile(data, size, &error);
    if (!template)
        return;
    struct buffer first = {0};
    struct buffer second = {0};
    if (jinja_render(template, variables, limits, &first, &error)) {
        CHECK(fuzz_is_text(&first) && jinja_render(template, variables, limits, &second, &error));
        CHECK(fuzz_equal(&first, &second) || memmem(data, size, "strftime_now", strlen("strftime_now")));
    } else {
        CHECK(first.length == 0);
    }
    buffer_free(&first);
    buffer_free(&second);
    jinja_free(template);
}
