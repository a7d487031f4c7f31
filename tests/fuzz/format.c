/* The input is a chat template. Whatever format is found in it, calls that are written in that format can be
 * parsed, and a grammar for it compiles or is refused. */
#include "coordinator/text/grammar/grammar.h"
#include "coordinator/text/tools/call_writer.h"
#include "coordinator/text/tools/detect.h"
#include "coordinator/text/tools/parser.h"
#include "tests/fuzz/fuzz.h"

static void use(const struct reply_format *format, struct grammar_compiler *compiler)
{
    static const char listed[] = "[{\"name\": \"f\", \"arguments\": {\"a\": \"b\", \"c\": [1]}}]";
    struct error error;
    cJSON *calls = json_parse(listed, strlen(listed), &error);
    struct reply_syntax syntax = {.text = &format->text, .calls = reply_format_calls_to_write(format)};
    if (reply_format_reasons(format))
        syntax.reasoning = (struct reasoning_cursor){REASONING_OPTIONAL, 0, &format->reasoning};
    struct buffer text = {0};
    call_writer_write(syntax.calls, calls, &text);
    struct reply_items items = {0};
    struct reply_parser *parser = reply_parser_create(syntax, calls, &items);
    reply_parser_feed(parser, text.data, text.length);
    reply_parser_finish(parser, false);
    grammar_release(
        grammar_compile(compiler, &(struct grammar_request){ANSWER_TEXT, NULL, calls, syntax}, &error));
    reply_parser_free(parser);
    reply_items_free(&items);
    buffer_free(&text);
    cJSON_Delete(calls);
}

void fuzz_one(const char *data, size_t size)
{
    static struct tokenizer *tokenizer;
    static struct grammar_compiler *compiler;
    struct error error;
    if (!tokenizer) {
        CHECK((tokenizer = tokenizer_load(fuzz_model(), &error)));
        compiler = grammar_compiler_create(tokenizer, tokenizer_size(tokenizer), NULL, 0);
    }
    fuzz_write("chat_template.jinja", data, size);
    struct chat_template *template;
    if (!chat_template_load(fuzz_folder(), NULL, &template, &error))
        return;
    struct reply_format format;
    reply_format_detect(&format,
                        &(struct format_source){template, tokenizer, (const char *[]){"</s>", NULL}, 0, 0});
    use(&format, compiler);
    chat_template_free(template);
}
