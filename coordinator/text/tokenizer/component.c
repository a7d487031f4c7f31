/* Walks sequences, and checks the members that several kinds of component share. */
#include "coordinator/text/tokenizer/component.h"
#include "base/memory.h"

struct walk {
    const char *list_key;
    component_reader *read;
    void *target;
    int steps;
};

static bool read_component(struct walk *walk, const cJSON *json, struct error *error)
{
    const char *type = json_get_string(json, "type");
    if (!type)
        return FAIL(error, "it must be an object with a \"type\"");
    if (strcmp(type, "Sequence") != 0) {
        if (++walk->steps > COMPONENT_MAX_STEPS)
            return FAIL(error, "it has more than %d steps, which is the limit", COMPONENT_MAX_STEPS);
        if (walk->read(walk->target, type, json, error))
            return true;
        error_prefix(error, "%.60s", type);
        return false;
    }
    const cJSON *list = json_get(json, walk->list_key);
    if (!cJSON_IsArray(list))
        return FAIL(error, "a Sequence must have a list called \"%s\"", walk->list_key);
    for (const cJSON *member = list->child; member; member = member->next)
        if (!read_component(walk, member, error))
            return false;
    return true;
}

bool component_read_all(const cJSON *root, const char *key, const char *list_key, component_reader *read,
                        void *target, struct error *error)
{
    const cJSON *section = json_get(root, key);
    struct walk walk = {list_key, read, target, 0};
    if (!section || read_component(&walk, section, error))
        return true;
    error_prefix(error, "%s", key);
    return false;
}

bool component_refuse(const char *supported, struct error *error)
{
    return FAIL(error, "this type is not supported; use a tokenizer built from %s", supported);
}

bool component_read_text(const cJSON *json, const char *key, const char *fallback, struct buffer *out,
                         struct error *error)
{
    const char *packed = fallback;
    if (!json_read_string(json, key, &packed, error))
        return false;
    if (!packed)
        return FAIL(error, "%s is missing; it must be a string", key);
    json_unpack_text(out, packed);
    return true;
}

bool component_read_character(const cJSON *json, const char *key, struct buffer *out, struct error *error)
{
    int32_t code;
    if (!component_read_text(json, key, NULL, out, error))
        return false;
    if (out->length == 0 || utf8_next(out->data, out->length, &code) != out->length)
        return FAIL(error, "%s is \"%.40s\"; it must be one character", key, buffer_text(out));
    return true;
}

bool component_read_id(const cJSON *item, int32_t *id, struct error *error)
{
    int64_t value;
    if (!json_to_integer(item, &value) || value < 0 || value > COMPONENT_MAX_ID)
        return FAIL(error, "a token id must be an integer from 0 to %d", COMPONENT_MAX_ID);
    *id = (int32_t)value;
    return true;
}

struct slice component_unpack(const char *packed, struct buffer *scratch)
{
    if (!strchr(packed, '\xC0'))
        return (struct slice){packed, strlen(packed)};
    buffer_truncate(scratch, 0);
    json_unpack_text(scratch, packed);
    return slice_of(scratch);
}

bool component_read_prepend_scheme(const cJSON *json, enum prepend_scheme *scheme, struct error *error)
{
    static const char *const names[] = {
        [PREPEND_ALWAYS] = "always", [PREPEND_FIRST] = "first", [PREPEND_NEVER] = "never"};
    bool add_prefix_space = true;
    const char *name = "always";
    if (!json_read_bool(json, "add_prefix_space", &add_prefix_space, error) ||
        !json_read_string(json, "prepend_scheme", &name, error))
        return false;
    for (enum prepend_scheme i = 0; i < COUNT_OF(names); i++) {
        if (strcmp(name, names[i]) == 0) {
            *scheme = add_prefix_space ? i : PREPEND_NEVER;
            return true;
        }
    }
    return FAIL(error, "prepend_scheme is \"%.40s\"; it must be always, first or never", name);
}
