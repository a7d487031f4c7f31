/* Joins a target to libFuzzer. Most changes of bytes break JSON, so an input that is JSON is mostly changed
 * as a tree, with the words of the file in TRIREME_FUZZ_WORDS. */
#include "base/file.h"
#include "tests/fuzz/fuzz.h"

typedef ARRAY(cJSON *) node_list;

static ARRAY(char *) words;
static uint64_t key;
static uint64_t draws;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_one((const char *)data, size);
    return 0;
}

static size_t below(size_t count)
{
    return random_at(key, draws++) % count;
}

static const char *any_word(void)
{
    static struct buffer text;
    if (words.count == 0) {
        struct error error;
        const char *path = getenv("TRIREME_FUZZ_WORDS");
        CHECK(path && file_read_text(path, &text, &error));
        for (char *word = strtok(text.data, "\"\n"); word; word = strtok(NULL, "\"\n"))
            ARRAY_PUSH(&words, word);
    }
    return words.items[below(words.count)];
}

static void gather(cJSON *node, node_list *nodes)
{
    ARRAY_PUSH(nodes, node);
    for (cJSON *child = node->child; child; child = child->next)
        gather(child, nodes);
}

static cJSON *changed_string(const char *text)
{
    char bytes[1024];
    size_t length = MIN(strlen(text), sizeof bytes - 1);
    memcpy(bytes, text, length);
    bytes[LLVMFuzzerMutate((uint8_t *)bytes, length, MIN(length + 32, sizeof bytes - 1))] = '\0';
    return cJSON_CreateString(bytes);
}

static cJSON *new_value(const cJSON *old, const node_list *nodes)
{
    static const char *const edges[] = {
        "null",  "true",  "false", "[]",         "{}",          "\"\"",       "0",
        "1",     "2",     "-1",    "0.5",        "1e-40",       "1e39",       "NaN",
        "1e999", "65536", "[[]]",  "2147483647", "-2147483648", "4294967296", "9223372036854775807",
    };
    switch (below(6)) {
    case 0:
        return cJSON_CreateString(any_word());
    case 1:
        return cJSON_Duplicate(nodes->items[below(nodes->count)], true);
    case 2:
    case 3:
        if (cJSON_IsString(old))
            return changed_string(old->valuestring);
        return cJSON_CreateNumber((cJSON_IsNumber(old) ? old->valuedouble : 0) + (double)below(33) - 16);
    default:
        return cJSON_CreateRaw(edges[below(COUNT_OF(edges))]);
    }
}

/* Replaces, removes or adds one child of some list or object. */
static void change_tree(cJSON *root)
{
    node_list nodes = {0};
    gather(root, &nodes);
    cJSON *parent = root;
    for (int tries = 0; tries < 8 && parent == root; tries++) {
        cJSON *node = nodes.items[below(nodes.count)];
        parent = node->child || cJSON_IsObject(node) || cJSON_IsArray(node) ? node : root;
    }
    parent = below(4) == 0 ? root : parent;
    cJSON *child = parent->child ? cJSON_GetArrayItem(parent, (int)below(cJSON_GetArraySize(parent))) : NULL;
    size_t action = child ? below(8) : 0;
    cJSON *value = action == 7 ? NULL : new_value(child, &nodes);
    if (value && cJSON_IsObject(parent))
        cJSON_AddItemToObject(parent, action < 3 ? any_word() : child->string, value);
    else if (value)
        cJSON_AddItemToArray(parent, value);
    if (action >= 3)
        cJSON_Delete(cJSON_DetachItemViaPointer(parent, child));
    free(nodes.items);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed)
{
    key = seed;
    draws = 0;
    cJSON *root = below(8) > 0 ? cJSON_ParseWithLength((char *)data, size) : NULL;
    char *text = NULL;
    if (cJSON_IsObject(root)) {
        change_tree(root);
        text = cJSON_PrintUnformatted(root);
    }
    size_t length = text ? strlen(text) : SIZE_MAX;
    if (text && length <= capacity)
        memcpy(data, text, length); /* NOLINT(bugprone-not-null-terminated-result): an input has a size */
    else
        length = LLVMFuzzerMutate(data, size, capacity);
    free(text);
    cJSON_Delete(root);
    return length;
}
