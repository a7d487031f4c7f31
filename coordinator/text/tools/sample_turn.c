#include "coordinator/text/tools/sample_turn.h"

#define QUESTION "Qquestion"
#define TOOL(name)                                                                                          \
    "{\"type\": \"function\", \"function\": {\"name\": \"" name "\", \"description\": \"A tool\", "         \
    "\"parameters\": {\"type\": \"object\", \"required\": [], \"properties\": {\"" SAMPLE_STRING_KEY "\": " \
    "{\"type\": \"string\", \"description\": \"A text\"}}}}}"

/* `turn` is JSON for the assistant's message, or NULL to render a prompt. Leaves `out` empty if the template
 * raises an error. */
static void render(const struct sampler *sampler, const char *turn, bool thinking, struct buffer *out)
{
    struct buffer text = {0};
    buffer_printf(&text,
                  "{\"tools\": [" TOOL(SAMPLE_NAME) ", " TOOL(
                      SAMPLE_SECOND_NAME) "], \"messages\": [{\"role\": "
                                          "\"user\", \"content\": \"" QUESTION
                                          "\"}%s%s], \"add_generation_prompt\": %s, %s}",
                  turn ? ", " : "", turn ? turn : "", turn ? "false" : "true",
                  thinking ? "\"enable_thinking\": true" : "\"enable_thinking\": false, \"thinking\": false");
    struct error ignored;
    cJSON *variables = json_parse(text.data, text.length, &ignored);
    CHECK(variables);
    chat_template_render(sampler->template, variables, out, &ignored);
    cJSON_Delete(variables);
    buffer_free(&text);
}

static void drop_question(struct buffer *text)
{
    const char *question = strstr(buffer_text(text), QUESTION);
    buffer_consume(text, question ? (size_t)(question - text->data) + strlen(QUESTION) : text->length);
}

void sample_turn_prompt(const struct sampler *sampler, bool thinking, struct buffer *out)
{
    render(sampler, NULL, thinking, out);
    drop_question(out);
}

bool sample_turn_shows_tools(const struct sampler *sampler)
{
    struct buffer prompt = {0};
    render(sampler, NULL, true, &prompt);
    bool shown = strstr(buffer_text(&prompt), SAMPLE_NAME);
    buffer_free(&prompt);
    return shown;
}

static void write_call(const struct sampler *sampler, int index, struct buffer *out)
{
    const char *name = index == 0 ? SAMPLE_NAME : SAMPLE_SECOND_NAME;
    if (sampler->ids == IDS_NAMED)
        buffer_printf(out, "{\"id\": \"functions.%s:%d\"", name, index);
    else
        buffer_printf(out, "{\"id\": \"%s\"", index == 0 ? SAMPLE_ID : SAMPLE_SECOND_ID);
    buffer_printf(out, ", \"type\": \"function\", \"function\": {\"name\": \"%s\", \"arguments\": ", name);
    if (sampler->arguments_as_text)
        json_write_string(out, sampler->arguments);
    else
        buffer_append_string(out, sampler->arguments);
    buffer_append_string(out, "}}");
}

const char *sample_turn_end_mark(const struct sampler *sampler, const char *text)
{
    const char *first = NULL;
    for (const char *const *mark = sampler->end_marks; *mark; mark++) {
        const char *found = **mark ? strstr(text, *mark) : NULL;
        first = found && (!first || found < first) ? found : first;
    }
    return first;
}

static void cut_at_end_mark(const struct sampler *sampler, struct sample_turn *turn)
{
    static const char *const words[] = {SAMPLE_REASONING, SAMPLE_TEXT, SAMPLE_LAST_NUMBER};
    const char *first = NULL;
    const char *last = NULL;
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        for (const char *at = buffer_text(&turn->text); (at = strstr(at, words[i])); at++) {
            first = first && first < at ? first : at;
            last = last && last > at ? last : at;
        }
    }
    const char *end = last ? sample_turn_end_mark(sampler, last) : NULL;
    turn->is_interrupted = first && sample_turn_end_mark(sampler, first) != end;
    turn->has_end_mark = end;
    if (end)
        buffer_truncate(&turn->text, (size_t)(end - turn->text.data));
}

struct sample_turn sample_turn_render(const struct sampler *sampler, struct sample_parts parts)
{
    struct buffer message = {0};
    buffer_printf(&message, "{\"role\": \"assistant\", \"content\": \"%s\"%s", parts.text ? SAMPLE_TEXT : "",
                  parts.reasoning            ? ", \"reasoning\": \"" SAMPLE_REASONING "\""
                  : sampler->needs_reasoning ? ", \"reasoning\": \"\""
                                             : "");
    for (int i = 0; i < parts.calls; i++) {
        buffer_append_string(&message, i == 0 ? ", \"tool_calls\": [" : ", ");
        write_call(sampler, i, &message);
    }
    buffer_append_string(&message, parts.calls > 0 ? "]}" : "}");
    struct sample_turn turn = {0};
    render(sampler, message.data, true, &turn.text);
    buffer_free(&message);
    drop_question(&turn.text);
    cut_at_end_mark(sampler, &turn);

    const char *text = buffer_text(&turn.text);
    turn.shown = (struct sample_parts){strstr(text, SAMPLE_REASONING), strstr(text, SAMPLE_TEXT), 0};
    if (strstr(text, SAMPLE_NAME) && strstr(text, SAMPLE_LAST_NUMBER))
        turn.shown.calls = parts.calls > 1 && strstr(text, SAMPLE_SECOND_NAME) ? 2 : 1;
    return turn;
}
