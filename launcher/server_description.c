#include "launcher/server_description.h"

#include <string.h>

#include "base/host.h"
#include "base/json.h"

/* A text may be a key, a path or a URL with a password. So its value is left out unless its kind is known to
 * be harmless, and a new flag cannot leak by default. */
#define HIDDEN "(set)"

static cJSON *describe_text(const struct option *option, const char *text)
{
    bool is_harmless = option_takes_json(option) || strcmp(option->value_name, "REVISION") == 0;
    return cJSON_CreateString(is_harmless ? text : HIDDEN);
}

static cJSON *describe_choice(const char *words, int32_t index)
{
    for (; index > 0; index--)
        words += strcspn(words, "|") + 1;
    char word[64];
    snprintf(word, sizeof word, "%.*s", (int)strcspn(words, "|="), words);
    return cJSON_CreateString(word);
}

/* NULL for a flag that has its default value. */
static cJSON *describe_flag(const struct option *option, const struct options *options,
                            const struct options *usual)
{
    const void *field = (const char *)options + option->field;
    if (option->type == OPTION_TEXTS)
        return ((const struct name_list *)field)->count ? cJSON_CreateString(HIDDEN) : NULL;
    if (option->type == OPTION_SHARES) {
        const struct shares *shares = field;
        return shares->count ? cJSON_CreateFloatArray(shares->items, shares->count) : NULL;
    }
    if (option_is_equal(option, options, usual))
        return NULL;
    switch (option->type) {
    case OPTION_SWITCH:
        return cJSON_CreateBool(*(const bool *)field);
    case OPTION_INTEGER:
    case OPTION_AUTOMATIC:
        return cJSON_CreateNumber(*(const int32_t *)field);
    case OPTION_BYTES:
        return cJSON_CreateNumber((double)*(const int64_t *)field);
    case OPTION_NUMBER:
        return cJSON_CreateNumber(*(const double *)field);
    case OPTION_CHOICE:
        return describe_choice(option->value_name, *(const int32_t *)field);
    case OPTION_TEXT:
        return describe_text(option, *(const char *const *)field);
    default:
        return cJSON_CreateString(HIDDEN);
    }
}

static cJSON *describe_flags(const struct options *options)
{
    struct option_table table = options_for(COMMAND_SERVE);
    struct options usual = {.coordinator.model = options->coordinator.model};
    option_set_defaults(table, &usual);
    cJSON *flags = cJSON_CreateObject();
    for (const struct option *option = table.options; option < table.options + table.count; option++) {
        bool counts =
            option->name && !option->ignored && (!option->commands || option->commands & COMMAND_SERVE);
        cJSON *value = counts ? describe_flag(option, options, &usual) : NULL;
        if (value)
            json_set(flags, option->name, value);
    }
    return flags;
}

const char *server_description(const struct options *options)
{
    cJSON *description = cJSON_CreateObject();
    cJSON_AddStringToObject(description, "version", TRIREME_VERSION);
    cJSON_AddStringToObject(description, "build", link_build_id);
    cJSON_AddItemToObject(description, "hardware", host_describe_hardware());
    cJSON_AddItemToObject(description, "flags", describe_flags(options));
    struct buffer text = {0};
    json_write_value(&text, description);
    cJSON_Delete(description);
    return option_keep(buffer_release(&text));
}
