/* The format that a question to run_grammar or run_reply asks for. */
#pragma once

#include <stdlib.h>

#include "coordinator/text/tools/argument_types.h"
#include "coordinator/text/tools/detect.h"

/* The number of the entry that has this name, as the flags count them. */
static inline int32_t entry_named(const char *names, const char *name)
{
    int32_t entry = 0;
    for (size_t length;
         name && (length = strcspn(names, "|="), length != strlen(name) || strncmp(names, name, length) != 0);
         names += length + 1) {
        CHECK(names[length]);
        entry += names[length] == '|';
    }
    return entry;
}

/* Reads `template`, the texts of the model's end tokens in `ends`, and the flags `calls` and `reasoning`.
 * Each may be absent. The question's `tools` get their tables of types. */
static inline bool choose_format(const cJSON *question, const char *folder, const struct tokenizer *tokenizer,
                                 struct reply_format *format, struct error *error)
{
    struct chat_template *template = NULL;
    if (json_get(question, "template") &&
        !chat_template_load(folder, json_get_string(question, "template"), &template, error))
        return false;
    const char **ends = memory_new((size_t)cJSON_GetArraySize(json_get(question, "ends")) + 1, sizeof *ends);
    const char **next = ends;
    cJSON *item;
    cJSON_ArrayForEach(item, json_get(question, "ends")) *next++ = item->valuestring;
    reply_format_detect(
        format,
        &(struct format_source){template, tokenizer, ends,
                                entry_named(CALL_PARSER_NAMES, json_get_string(question, "calls")),
                                entry_named(REASONING_PARSER_NAMES, json_get_string(question, "reasoning"))});
    cJSON_ArrayForEach(item, json_get(question, "tools"))
        argument_types_add(item, json_get(item, "parameters"));
    free(ends);
    chat_template_free(template);
    return true;
}
