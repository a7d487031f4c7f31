#include "coordinator/text/grammar/interner.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

static uint32_t hash_of(const char *key, size_t size)
{
    uint64_t hash = size;
    for (size_t at = 0; at < size; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, key + at, size - at < sizeof word ? size - at : sizeof word);
        hash = random_at(hash, word);
    }
    return (uint32_t)hash;
}

/* The key's slot, or the empty one where it belongs. */
static uint32_t *slot_of(const struct interner *interner, const void *key, size_t size, uint32_t hash)
{
    for (size_t place = hash;; place++) {
        uint32_t *slot = &interner->slots[place & (interner->slot_count - 1)];
        if (!*slot)
            return slot;
        const struct interned_key *known = &interner->keys.items[*slot - 1];
        if (known->hash == hash && known->size == size &&
            (size == 0 || memcmp(interner->words.items + known->start, key, size) == 0))
            return slot;
    }
}

static void grow(struct interner *interner)
{
    free(interner->slots);
    interner->slot_count = interner->slot_count ? 2 * interner->slot_count : 16;
    interner->slots = memory_new(interner->slot_count, sizeof *interner->slots);
    for (uint32_t number = 0; number < interner->keys.count; number++) {
        size_t place = interner->keys.items[number].hash;
        while (interner->slots[place & (interner->slot_count - 1)])
            place++;
        interner->slots[place & (interner->slot_count - 1)] = number + 1;
    }
}

uint32_t interner_add(struct interner *interner, const void *key, size_t size)
{
    if (2 * interner->keys.count >= interner->slot_count)
        grow(interner);
    uint32_t hash = hash_of(key, size);
    uint32_t *slot = slot_of(interner, key, size, hash);
    if (!*slot) {
        size_t start = interner->words.count;
        interner->words.count += (size + 3) / 4;
        ARRAY_RESERVE(&interner->words, interner->words.count);
        if (size > 0)
            memcpy(interner->words.items + start, key, size);
        ARRAY_PUSH(&interner->keys, (struct interned_key){start, (uint32_t)size, hash});
        *slot = (uint32_t)interner->keys.count;
    }
    return *slot - 1;
}

int32_t interner_find(const struct interner *interner, const void *key, size_t size)
{
    return interner->slots ? (int32_t)*slot_of(interner, key, size, hash_of(key, size)) - 1 : -1;
}

const void *interner_key(const struct interner *interner, uint32_t number, size_t *size)
{
    *size = interner->keys.items[number].size;
    return interner->words.items + interner->keys.items[number].start;
}

size_t interner_bytes(const struct interner *interner)
{
    return (interner->words.count + interner->slot_count) * sizeof(uint32_t) +
           interner->keys.count * sizeof(struct interned_key);
}

void interner_clear(struct interner *interner)
{
    if (interner->slot_count > 128)
        interner_free(interner);
    else if (interner->slots)
        memset(interner->slots, 0, interner->slot_count * sizeof *interner->slots);
    interner->words.count = interner->keys.count = 0;
}

void interner_free(struct interner *interner)
{
    free(interner->words.items);
    free(interner->keys.items);
    free(interner->slots);
    *interner = (struct interner){0};
}

static int compare_ids(const void *left, const void *right)
{
    uint32_t first = *(const uint32_t *)left;
    uint32_t second = *(const uint32_t *)right;
    return (first > second) - (first < second);
}

void id_list_normalize(struct id_list *list)
{
    if (list->count < 2)
        return;
    qsort(list->items, list->count, sizeof *list->items, compare_ids);
    size_t kept = 1;
    for (size_t i = 1; i < list->count; i++)
        if (list->items[i] != list->items[kept - 1])
            list->items[kept++] = list->items[i];
    list->count = kept;
}

void id_list_append(struct id_list *list, const uint32_t *items, size_t count)
{
    ARRAY_RESERVE(list, list->count + count);
    if (count > 0)
        memcpy(list->items + list->count, items, count * sizeof *items);
    list->count += count;
}

uint32_t interner_add_list(struct interner *interner, const struct id_list *list)
{
    return interner_add(interner, list->items, list->count * sizeof *list->items);
}

void interner_copy_list(const struct interner *interner, uint32_t number, struct id_list *list)
{
    size_t size;
    const uint32_t *items = interner_key(interner, number, &size);
    list->count = 0;
    id_list_append(list, items, size / sizeof *items);
}
