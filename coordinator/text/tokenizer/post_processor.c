/* Every supported kind comes down to ids before, between and after the texts. */
#include "coordinator/text/tokenizer/post_processor.h"

#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/text/tokenizer/component.h"

static bool push_id(const cJSON *item, struct token_list *list, struct error *error)
{
    int32_t id;
    if (!component_read_id(item, &id, error))
        return false;
    ARRAY_PUSH(list, id);
    return true;
}

/* Reads a member such as "cls": ["[CLS]", 101]. */
static bool read_marker(const cJSON *json, const char *key, struct token_list *list, struct error *error)
{
    const cJSON *marker = json_get(json, key);
    if (!cJSON_IsArray(marker) || cJSON_GetArraySize(marker) != 2)
        return FAIL(error, "%s must be a token and its id", key);
    return push_id(marker->child->next, list, error);
}

static bool read_special_token(const cJSON *json, const char *name, struct token_list *list,
                               struct error *error)
{
    const cJSON *ids = json_get(json_get(json_get(json, "special_tokens"), name), "ids");
    if (!cJSON_IsArray(ids))
        return FAIL(error, "single uses \"%.60s\"; special_tokens must list its ids", name);
    for (const cJSON *id = ids->child; id; id = id->next)
        if (!push_id(id, list, error))
            return false;
    return true;
}

static bool read_single(struct post_processor *processor, const cJSON *json, struct error *error)
{
    const cJSON *single = json_get(json, "single");
    int texts = 0;
    for (const cJSON *part = cJSON_IsArray(single) ? single->child : NULL; part; part = part->next) {
        const char *sequence = json_get_string(json_get(part, "Sequence"), "id");
        const char *name = json_get_string(json_get(part, "SpecialToken"), "id");
        if (sequence && strcmp(sequence, "A") == 0)
            texts++;
        else if (!name)
            return FAIL(error, "each part of single must be a SpecialToken or the Sequence A");
        else if (!read_special_token(json, name, texts == 0 ? &processor->before : &processor->after, error))
            return false;
    }
    return texts == 1 || FAIL(error, "single has the Sequence A %d times; it must have it once", texts);
}

/* False unless A comes before B, and the type rises to 1 between them or never. */
static bool read_pair(struct pair_layout *pair, const cJSON *json)
{
    const cJSON *parts = json_get(json, "pair");
    struct error ignored;
    int texts = 0;
    int32_t type = 0;
    for (const cJSON *part = cJSON_IsArray(parts) ? parts->child : NULL; part; part = part->next) {
        const cJSON *sequence = json_get(part, "Sequence");
        const cJSON *piece = sequence ? sequence : json_get(part, "SpecialToken");
        const char *name = json_get_string(piece, "id");
        int32_t next_type = 0;
        if (!name || !json_read_int32(piece, "type_id", 0, 1, &next_type, &ignored) ||
            (next_type != type && (texts != 1 || next_type < type)))
            return false;
        type = next_type;
        if (sequence ? texts == 2 || strcmp(name, texts++ == 0 ? "A" : "B") != 0
                     : !read_special_token(json, name, &pair->gaps[texts], &ignored))
            return false;
        if (type == 0)
            pair->first_type_between = pair->gaps[1].count;
    }
    pair->untyped = type == 0;
    return texts == 2;
}

/* RoBERTa doubles the separator, and has no types. */
static bool read_markers(struct post_processor *processor, const cJSON *json, bool roberta,
                         struct error *error)
{
    struct pair_layout *pair = &processor->pair;
    pair->first_type_between = 1;
    pair->untyped = roberta;
    return read_marker(json, "cls", &processor->before, error) &&
           read_marker(json, "sep", &processor->after, error) &&
           read_marker(json, "cls", &pair->gaps[0], error) &&
           read_marker(json, "sep", &pair->gaps[1], error) &&
           (!roberta || read_marker(json, "sep", &pair->gaps[1], error)) &&
           read_marker(json, "sep", &pair->gaps[2], error);
}

static bool read_step(void *target, const char *type, const cJSON *json, struct error *error)
{
    struct post_processor *processor = target;
    if (strcmp(type, "ByteLevel") == 0)
        return true; /* it changes only offsets */
    if (processor->before.count + processor->after.count > 0)
        return FAIL(error, "an earlier step adds tokens too, which is not supported; make them one template");
    if (strcmp(type, "TemplateProcessing") == 0) {
        processor->pair.unsupported |= !read_pair(&processor->pair, json);
        return read_single(processor, json, error);
    }
    if (strcmp(type, "BertProcessing") == 0 || strcmp(type, "RobertaProcessing") == 0)
        return read_markers(processor, json, *type == 'R', error);
    return component_refuse("TemplateProcessing, BertProcessing, RobertaProcessing and ByteLevel", error);
}

bool post_processor_read(struct post_processor *processor, const cJSON *root, struct error *error)
{
    return component_read_all(root, "post_processor", "processors", read_step, processor, error);
}

void post_processor_free(struct post_processor *processor)
{
    free(processor->before.items);
    free(processor->after.items);
    for (size_t i = 0; i < COUNT_OF(processor->pair.gaps); i++)
        free(processor->pair.gaps[i].items);
}
