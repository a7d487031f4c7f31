#include "coordinator/text/grammar/repeats.h"

/* Bounds the recursion. A search that gets this far assumes that a new name lies ahead. */
#define MAX_SEARCH_DEPTH 4096
#define WORK_PER_SEARCHED_NODE 100

struct trial {
    struct machine *machine;
    const struct vocabulary *vocabulary;
    struct written_names *names;
};

/* In both functions, `state` is the one after the byte. */
static bool opens_set(const struct machine *machine, uint32_t state, uint8_t byte)
{
    return byte == '[' && machine_is_in_unique_array(machine, state);
}

static bool try_byte(const struct trial *trial, uint32_t state, uint8_t byte)
{
    if (machine_is_in_json(trial->machine, state))
        return written_names_try(trial->names, byte, opens_set(trial->machine, state, byte));
    /* The bracket that ends the outermost array may also end its last item. */
    bool is_new = trial->names->cursor.place != PLACE_IN_WORD || written_names_try(trial->names, byte, false);
    written_names_leave(trial->names);
    return is_new;
}

static bool finds_new_name(const struct trial *trial, uint32_t state, int depth);

static bool finds_new_name_after(const struct trial *trial, uint32_t state, uint8_t byte, int depth)
{
    uint32_t next = machine_step(trial->machine, state, byte);
    if (next == STATE_DEAD || !trial->vocabulary->usable[byte])
        return false;
    struct name_cursor before = trial->names->cursor;
    bool found = try_byte(trial, next, byte) && finds_new_name(trial, next, depth + 1);
    written_names_rewind(trial->names, before);
    return found;
}

/* Whether the name at hand can end as a new one. It can once it differs from the start of every earlier name,
 * so the search stays within the trie of those. */
static bool finds_new_name(const struct trial *trial, uint32_t state, int depth)
{
    struct written_names *names = trial->names;
    struct name_cursor cursor = names->cursor;
    if (trial->machine->network->open_names == NAMES_ANY || !written_names_may_repeat(names) ||
        depth == MAX_SEARCH_DEPTH)
        return true;
    /* Only a tool call's own fixed names need a space before their quote. */
    if (cursor.place == PLACE_BEFORE_NAME)
        return machine_step(trial->machine, state, '"') == STATE_DEAD ||
               finds_new_name_after(trial, state, '"', depth);

    bool in_escape = cursor.escape > 0 || cursor.code > 0;
    const struct name_node *node = &names->nodes.items[cursor.node];
    if (node->spent_state == state && node->spent_version == cursor.version && !in_escape)
        return false;
    trial->machine->credit -= WORK_PER_SEARCHED_NODE;
    /* Models tend to count upwards, so unused names are found sooner from the top. */
    int lowest =
        cursor.place == PLACE_BEFORE_ITEM ? ' ' + 1 : 0; /* white space would only put the item off */
    for (int byte = UINT8_MAX; byte >= lowest; byte--)
        if (finds_new_name_after(trial, state, (uint8_t)byte, depth))
            return true;
    if (!in_escape) {
        names->nodes.items[cursor.node].spent_state = state;
        names->nodes.items[cursor.node].spent_version = cursor.version;
    }
    return false;
}

static bool allows(const struct trial *trial, uint32_t state, uint32_t token)
{
    const struct vocabulary *vocabulary = trial->vocabulary;
    struct name_cursor before = trial->names->cursor;
    bool ok = true;
    for (uint32_t at = vocabulary->offsets[token]; ok && at < vocabulary->offsets[token + 1]; at++) {
        uint8_t byte = (uint8_t)vocabulary->bytes.data[at];
        state = machine_step(trial->machine, state, byte);
        ok = try_byte(trial, state, byte);
    }
    ok = ok && finds_new_name(trial, state, 0);
    written_names_rewind(trial->names, before);
    return ok;
}

bool repeats_accept(struct machine *machine, const struct vocabulary *vocabulary, struct written_names *names,
                    uint32_t state, uint32_t token)
{
    if (!allows(&(struct trial){machine, vocabulary, names}, state, token))
        return false;
    for (uint32_t at = vocabulary->offsets[token]; at < vocabulary->offsets[token + 1]; at++) {
        uint8_t byte = (uint8_t)vocabulary->bytes.data[at];
        state = machine_step(machine, state, byte);
        if (machine_is_in_json(machine, state))
            written_names_take(names, byte, opens_set(machine, state, byte));
        else
            written_names_rewind(names, (struct name_cursor){0});
    }
    return true;
}

/* Checks the tokens under the sibling nodes from `first` up to `end`, as far as they spell the start of an
 * earlier name. */
static void narrow_by_trie(const struct trial *trial, uint32_t state, const struct trie *trie, uint32_t first,
                           uint32_t end, uint32_t *mask)
{
    const struct trie_node *nodes = trie->nodes.items;
    struct name_cursor before = trial->names->cursor;
    for (uint32_t at = first; at < end && trial->machine->credit >= 0; at = nodes[at].after) {
        uint32_t next = machine_step(trial->machine, state, nodes[at].byte);
        if (next == STATE_DEAD)
            continue;
        if (!try_byte(trial, next, nodes[at].byte) || !finds_new_name(trial, next, 0))
            for (uint32_t i = nodes[at].first_token; i < nodes[nodes[at].after].first_token; i++)
                mask_bar(mask, trie->tokens.items[i]);
        else if (written_names_may_repeat(trial->names))
            narrow_by_trie(trial, next, trie, at + 1, nodes[at].after, mask);
        written_names_rewind(trial->names, before);
    }
}

/* A token can be barred for the name at hand, or for a later one, which only a comma leads to. If any text is
 * a name, new ones never run out, and the token has to hold the whole of that later name. */
void repeats_narrow(struct machine *machine, const struct vocabulary *vocabulary, struct written_names *names,
                    uint32_t state, uint32_t *mask)
{
    struct trial trial = {machine, vocabulary, names};
    const struct trie *tries[] = {&vocabulary->plain, &vocabulary->others};
    for (size_t i = 0; i < COUNT_OF(tries) && written_names_may_repeat(names); i++)
        narrow_by_trie(&trial, state, tries[i], 0, (uint32_t)tries[i]->nodes.count - 1, mask);
    const struct id_list *tokens =
        machine->network->open_names == NAMES_ANY ? &vocabulary->with_later_name : &vocabulary->with_comma;
    for (size_t i = 0; i < tokens->count && machine->credit >= 0; i++)
        if (mask_has(mask, tokens->items[i]) && !allows(&trial, state, tokens->items[i]))
            mask_bar(mask, tokens->items[i]);
}
