/* Renders a chat template for the tests in Python.
 *
 *     render_template MODEL_FOLDER [TEMPLATE] < variables.json > prompt
 *
 * TEMPLATE is what --chat-template takes. An error goes to standard error, with status 1. */
#include <stdio.h>

#include "base/file.h"
#include "coordinator/text/jinja/chat_template.h"

int main(int count, char **arguments)
{
    struct error error;
    struct chat_template *template = NULL;
    struct buffer input = {0};
    struct buffer prompt = {0};
    cJSON *variables = NULL;
    bool ok = (count == 2 || count == 3 || FAIL(&error, "usage: render_template MODEL_FOLDER [TEMPLATE]")) &&
              chat_template_load(arguments[1], arguments[2], &template, &error) &&
              chat_template_fall_back(arguments[1], &template, &error) &&
              (template || FAIL(&error, "the model has no chat template")) &&
              file_read_text("/dev/stdin", &input, &error) &&
              (variables = json_parse(input.data, input.length, &error)) != NULL &&
              chat_template_render(template, variables, &prompt, &error);
    if (ok)
        fwrite(buffer_text(&prompt), 1, prompt.length, stdout);
    else
        fprintf(stderr, "%s\n", error.message);
    cJSON_Delete(variables);
    buffer_free(&prompt);
    buffer_free(&input);
    chat_template_free(template);
    return !ok;
}
