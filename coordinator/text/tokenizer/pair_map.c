/* Open addressing with linear probing; nothing is ever removed. */
#include "coordinator/text/tokenizer/pair_map.h"

#include <stdlib.h>

#include "base/memory.h"

void pair_map_reserve(struct pair_map *map, size_t count)
{
    if (map->slots && 2 * count <= map->capacity)
        return;
    struct pair_map larger = {.capacity = 256, .count = map->count};
    while (larger.capacity < 2 * count)
        larger.capacity *= 2;
    larger.slots = memory_new(larger.capacity, sizeof *larger.slots);
    for (size_t i = 0; map->slots && i < map->capacity; i++)
        if (map->slots[i].key)
            *pair_map_probe(&larger, map->slots[i].key) = map->slots[i];
    free(map->slots);
    *map = larger;
}

struct pair_slot *pair_map_insert(struct pair_map *map, int32_t left, int32_t right)
{
    pair_map_reserve(map, map->count + 1);
    uint64_t key = pair_map_key(left, right);
    struct pair_slot *slot = pair_map_probe(map, key);
    if (!slot->key) {
        *slot = (struct pair_slot){key, -1, -1};
        map->count++;
    }
    return slot;
}

void pair_map_add_string(struct pair_map *trie, struct slice text, int32_t value)
{
    int32_t node = 0;
    for (size_t i = 0; i < text.length; i++) {
        struct pair_slot *edge = pair_map_insert(trie, node, (unsigned char)text.data[i]);
        if (edge->first < 0)
            edge->first = (int32_t)trie->count;
        if (i + 1 == text.length)
            edge->second = value;
        node = edge->first;
    }
}
