/* Making values, the list and dict containers, and what every value answers: type, truth, length and
 * items. */
#include "coordinator/text/jinja/value.h"

#include "base/numbers.h"

enum {
    LARGEST_UNHASHED_DICT = 16
};

void jinja_push(struct context *context, struct list *list, struct value value)
{
    jinja_push_all(context, list, (struct list){&value, 1, NULL});
}

void jinja_push_all(struct context *context, struct list *list, struct list more)
{
    if (more.count == 0)
        return;
    size_t size = sizeof *list->items;
    list->items = jinja_extend(context, list->items, list->count * size, more.count * size, &list->room);
    memcpy(list->items + list->count, more.items, more.count * size);
    list->count += more.count;
}

struct value jinja_generator(struct context *context, struct list items)
{
    struct list *unread = jinja_allocate(context, sizeof *unread);
    *unread = items;
    return (struct value){.kind = VALUE_GENERATOR, .unread = unread};
}

struct value jinja_pair(struct context *context, struct value first, struct value second)
{
    struct value *items = jinja_allocate(context, 2 * sizeof *items);
    items[0] = first;
    items[1] = second;
    return list_value(VALUE_TUPLE, (struct list){items, 2, NULL});
}

struct dict *jinja_dict_new(struct context *context)
{
    return jinja_allocate(context, sizeof(struct dict));
}

/* Equal keys hash alike; tuples and the like merely collide. */
static uint64_t hash_of(struct context *context, struct value key)
{
    uint64_t hash = 0;
    if (key.kind == VALUE_STRING) {
        jinja_spend_bytes(context, key.text.length);
        for (size_t at = 0; at < key.text.length; at++)
            hash = hash * 1000003 + (unsigned char)key.text.bytes[at];
    } else if (is_number(key)) {
        double real = jinja_expect_number(context, key) + 0.0; /* makes -0.0 into 0.0 */
        memcpy(&hash, &real, sizeof hash);
    }
    return random_at(hash, 0);
}

/* The slot that holds `key`, or the empty one where it belongs. */
static uint32_t *find_slot(struct context *context, const struct dict *dict, struct value key)
{
    for (uint64_t at = hash_of(context, key);; at++) {
        uint32_t *slot = &dict->slots[at & (dict->slot_count - 1)];
        if (!*slot || jinja_equal(context, dict->entries[*slot - 1].key, key))
            return slot;
    }
}

struct value *jinja_dict_find(struct context *context, const struct dict *dict, struct value key)
{
    if (key.kind == VALUE_LIST || key.kind == VALUE_DICT)
        jinja_refuse(context, key, "a key that cannot change, such as a string");
    if (dict->slots) {
        uint32_t slot = *find_slot(context, dict, key);
        return slot ? &dict->entries[slot - 1].value : NULL;
    }
    bool short_string = key.kind == VALUE_STRING && key.text.length <= 64;
    for (size_t i = 0; i < dict->count; i++) {
        struct entry *entry = &dict->entries[i];
        if (short_string ? entry->key.kind == VALUE_STRING && text_equal(entry->key.text, key.text)
                         : jinja_equal(context, entry->key, key))
            return &entry->value;
    }
    return NULL;
}

void jinja_dict_set(struct context *context, struct dict *dict, struct value key, struct value value)
{
    struct value *existing = jinja_dict_find(context, dict, key);
    if (existing) {
        *existing = value;
        return;
    }
    size_t size = sizeof *dict->entries;
    dict->entries = jinja_extend(context, dict->entries, dict->count * size, size, &dict->room);
    dict->entries[dict->count++] = (struct entry){key, value};
    if (dict->count <= LARGEST_UNHASHED_DICT)
        return;

    size_t first_unhashed = dict->count - 1;
    if (2 * dict->count > dict->slot_count) {
        dict->slot_count = 4 * MAX(dict->slot_count, LARGEST_UNHASHED_DICT);
        dict->slots = jinja_allocate(context, dict->slot_count * sizeof *dict->slots);
        first_unhashed = 0;
    }
    for (size_t i = first_unhashed; i < dict->count; i++)
        *find_slot(context, dict, dict->entries[i].key) = (uint32_t)i + 1;
}

struct list jinja_dict_view(struct context *context, const struct dict *dict, enum value_kind view)
{
    struct list list = {jinja_allocate(context, dict->count * sizeof *list.items), dict->count, NULL};
    for (size_t i = 0; i < dict->count; i++) {
        const struct entry *entry = &dict->entries[i];
        list.items[i] = view == VALUE_DICT_KEYS     ? entry->key
                        : view == VALUE_DICT_VALUES ? entry->value
                                                    : jinja_pair(context, entry->key, entry->value);
    }
    return list;
}

/* Shares the JSON's bytes unless they hold a packed U+0000. */
static struct value unpack_string(struct context *context, const char *packed)
{
    return string_value(jinja_replace(context, text_of(packed), TEXT("\xC0\x80"), TEXT("\0"), -1));
}

static struct value number_from_json(const cJSON *json)
{
    int64_t integer;
    if (json_is_integer(json) && json_to_integer(json, &integer))
        return integer_value(integer);
    if (json_is_integer(json) && json->valuestring)
        return (struct value){.kind = VALUE_HUGE_INTEGER, .text = text_of(json->valuestring)};
    return float_value(json->valuedouble);
}

struct value jinja_from_json(struct context *context, const cJSON *json)
{
    struct value value = NONE;
    jinja_enter(context);
    if (cJSON_IsString(json)) {
        value = unpack_string(context, json->valuestring);
    } else if (cJSON_IsBool(json)) {
        value = boolean_value(cJSON_IsTrue(json));
    } else if (cJSON_IsNumber(json)) {
        value = number_from_json(json);
    } else if (cJSON_IsArray(json)) {
        value = list_value(VALUE_LIST, (struct list){0});
        for (const cJSON *item = json->child; item; item = item->next)
            jinja_push(context, &value.list, jinja_from_json(context, item));
    } else if (cJSON_IsObject(json)) {
        value = dict_value(jinja_dict_new(context));
        for (const cJSON *member = json->child; member; member = member->next) {
            struct value key = unpack_string(context, member->string);
            jinja_dict_set(context, value.dict, key, jinja_from_json(context, member));
        }
    }
    jinja_leave(context);
    return value;
}

const char *jinja_type_name(struct value value)
{
    static const char *const names[] = {
        [VALUE_MISSING] = "nothing",
        [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",
        [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_FLOAT] = "a float",
        [VALUE_HUGE_INTEGER] = "an integer of more than 64 bits",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_DICT_KEYS] = "a dict's keys",
        [VALUE_DICT_VALUES] = "a dict's values",
        [VALUE_DICT_ITEMS] = "a dict's items",
        [VALUE_RANGE] = "a range",
        [VALUE_GENERATOR] = "a generator (add `| list`)",
        [VALUE_DICT] = "a dict",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_MACRO] = "a macro",
        [VALUE_FUNCTION] = "a function",
        [VALUE_LOOP] = "a loop",
    };
    return names[value.kind];
}

void jinja_refuse(struct context *context, struct value value, const char *wanted)
{
    if (value.kind == VALUE_UNDEFINED)
        jinja_fail(context, "'%.*s' is undefined, where %s is needed", SHOW(value.text), wanted);
    jinja_fail(context, "got %s, where %s is needed", jinja_type_name(value), wanted);
}

int64_t jinja_expect_integer(struct context *context, struct value value)
{
    if (!is_integer(value))
        jinja_refuse(context, value, "an integer");
    return value.integer;
}

double jinja_expect_number(struct context *context, struct value value)
{
    if (!is_number(value))
        jinja_refuse(context, value, "a number");
    return value.kind == VALUE_FLOAT ? value.real : (double)value.integer;
}

struct text jinja_expect_string(struct context *context, struct value value)
{
    if (value.kind != VALUE_STRING)
        jinja_refuse(context, value, "a string");
    return value.text;
}

static size_t range_length(struct value value)
{
    int64_t start = value.range.start;
    int64_t stop = value.range.stop;
    uint64_t step = (uint64_t)value.range.step;
    if (value.range.step > 0)
        return stop > start ? ((uint64_t)stop - (uint64_t)start - 1) / step + 1 : 0;
    return stop < start ? ((uint64_t)start - (uint64_t)stop - 1) / -step + 1 : 0;
}

bool jinja_truth(struct value value)
{
    switch (value.kind) {
    case VALUE_MISSING:
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return false;
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
        return value.integer != 0;
    case VALUE_FLOAT:
        return value.real != 0;
    case VALUE_STRING:
        return value.text.length > 0;
    case VALUE_RANGE:
        return range_length(value) > 0;
    case VALUE_DICT:
        return value.dict->count > 0;
    default:
        return !holds_list(value) || value.list.count > 0;
    }
}

size_t jinja_length(struct context *context, struct value value)
{
    switch (value.kind) {
    case VALUE_UNDEFINED:
        return 0;
    case VALUE_STRING:
        return jinja_count_characters(context, value.text);
    case VALUE_RANGE:
        return range_length(value);
    case VALUE_DICT:
        return value.dict->count;
    case VALUE_LOOP:
        return (size_t)jinja_attribute(context, value, TEXT("length")).integer;
    default:
        if (!holds_list(value))
            jinja_refuse(context, value, "something with a length");
        return value.list.count;
    }
}

struct list jinja_items(struct context *context, struct value value)
{
    struct list items = {0};
    if (holds_list(value)) {
        items = value.list;
    } else if (value.kind == VALUE_DICT) {
        items = jinja_dict_view(context, value.dict, VALUE_DICT_KEYS);
    } else if (value.kind == VALUE_GENERATOR) {
        items = *value.unread;
        *value.unread = (struct list){0};
    } else if (value.kind == VALUE_RANGE) {
        for (size_t i = 0, count = range_length(value); i < count; i++)
            jinja_push(context, &items, jinja_item(context, value, integer_value((int64_t)i)));
    } else if (value.kind == VALUE_STRING) {
        items.items = jinja_allocate(context, value.text.length * sizeof *items.items);
        for (size_t start = 0, end = 0; start < value.text.length; start = end) {
            jinja_next_code(value.text, &end);
            items.items[items.count++] = string_value(text_part(value.text, start, end));
        }
    } else if (value.kind != VALUE_UNDEFINED) {
        jinja_refuse(context, value, "something to iterate over");
    }
    jinja_spend(context, items.count);
    return items;
}
