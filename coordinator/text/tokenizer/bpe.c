/* Byte-pair encoding. A word starts as a linked list of characters, and a heap yields the next merge: lowest
 * rank first, then leftmost. A word of n characters takes O(n log n). */
#include "base/numbers.h"
#include "coordinator/text/tokenizer/component.h"
#include "coordinator/text/tokenizer/word_model.h"

/* Children of a heap node. Four share a cache line, and halve the depth. */
#define FANOUT 4

struct bpe_symbol {
    int32_t id;
    int32_t previous; /* positions, or -1 */
    int32_t next;
    int32_t rank;   /* of its merge with the next symbol, or -1 */
    int32_t merged; /* what that merge gives */
    int32_t start;  /* its byte offset in the word; only merging by rank reads it */
};

static void push_candidate(struct word_scratch *scratch, uint64_t candidate)
{
    if (scratch->candidates.count == scratch->candidates.capacity)
        ARRAY_RESERVE(&scratch->candidates, scratch->candidates.count + 1);
    uint64_t *heap = scratch->candidates.items;
    size_t at = scratch->candidates.count++;
    for (; at > 0 && heap[(at - 1) / FANOUT] > candidate; at = (at - 1) / FANOUT)
        heap[at] = heap[(at - 1) / FANOUT];
    heap[at] = candidate;
}

static uint64_t pop_candidate(struct word_scratch *scratch)
{
    uint64_t *heap = scratch->candidates.items;
    size_t count = --scratch->candidates.count;
    uint64_t best = heap[0];
    for (size_t at = 0, source = 0; source != count; at = source) {
        uint64_t least = heap[count];
        source = count;
        for (size_t child = FANOUT * at + 1; child < MIN(FANOUT * (at + 1) + 1, count); child++) {
            source = heap[child] < least ? child : source;
            least = MIN(heap[child], least);
        }
        heap[at] = least;
    }
    return best;
}

/* Looks up the merge of the symbol at `position` with the next one. */
static void offer_merge(const struct word_model *model, struct slice word, struct word_scratch *scratch,
                        int32_t position)
{
    struct bpe_symbol *symbols = scratch->symbols.items;
    struct bpe_symbol *left = &symbols[position];
    left->rank = -1;
    if (left->next < 0)
        return;
    const struct bpe_symbol *right = &symbols[left->next];
    if (model->bpe.by_rank) {
        size_t end = right->next >= 0 ? (size_t)symbols[right->next].start : word.length;
        left->merged = token_table_find(&model->vocabulary, slice_part(word, (size_t)left->start, end));
        left->rank = left->merged;
    } else {
        const struct pair_slot *merge = pair_map_find(&model->bpe.merges, left->id, right->id);
        if (!merge)
            return;
        left->rank = merge->first;
        left->merged = merge->second;
    }
    if (left->rank >= 0)
        push_candidate(scratch, (uint64_t)left->rank << 32 | (uint32_t)position);
}

static void merge_symbols(const struct word_model *model, struct slice word, struct word_scratch *scratch)
{
    struct bpe_symbol *symbols = scratch->symbols.items;
    symbols[scratch->symbols.count - 1].next = -1;
    for (size_t i = 0; i < scratch->symbols.count; i++)
        offer_merge(model, word, scratch, (int32_t)i);

    while (scratch->candidates.count > 0) {
        uint64_t candidate = pop_candidate(scratch);
        int32_t position = (int32_t)(candidate & INT32_MAX);
        struct bpe_symbol *left = &symbols[position];
        if (left->rank != (int32_t)(candidate >> 32))
            continue; /* an earlier merge took one of the two */
        struct bpe_symbol *right = &symbols[left->next];
        left->id = left->merged;
        left->next = right->next;
        right->rank = -1;
        if (left->next >= 0)
            symbols[left->next].previous = position;
        if (left->previous >= 0)
            offer_merge(model, word, scratch, left->previous);
        offer_merge(model, word, scratch, position);
    }
}

static void add_symbol(struct word_scratch *scratch, int32_t id)
{
    int32_t position = (int32_t)scratch->symbols.count;
    if (scratch->symbols.count == scratch->symbols.capacity)
        ARRAY_RESERVE(&scratch->symbols, scratch->symbols.count + 1);
    scratch->symbols.items[scratch->symbols.count++] =
        (struct bpe_symbol){.id = id, .previous = position - 1, .next = position + 1};
}

/* The character between `start` and `end`, with the marks that its place in the word gives it. */
static struct slice mark_character(const struct word_model *model, struct slice word, size_t start,
                                   size_t end, struct buffer *spelling)
{
    buffer_truncate(spelling, 0);
    if (start > 0)
        slice_append(spelling, slice_of(&model->prefix));
    slice_append(spelling, slice_part(word, start, end));
    if (end == word.length)
        slice_append(spelling, slice_of(&model->bpe.suffix));
    return slice_of(spelling);
}

/* As in the `tokenizers` library, the token for an unknown character is added only when the next known
 * character comes. So byte-fallback tokens for the characters in between are placed before it. */
static bool split_into_symbols(const struct word_model *model, struct slice word,
                               struct word_scratch *scratch, struct error *error)
{
    bool marked = model->prefix.length > 0 || model->bpe.suffix.length > 0;
    bool unknown_waits = false;
    scratch->symbols.count = 0;
    for (size_t start = 0, end = 0; start < word.length; start = end) {
        int32_t code = slice_next(word, &end);
        struct slice character = marked ? mark_character(model, word, start, end, &scratch->spelling)
                                        : slice_part(word, start, end);
        int32_t id = !marked && code < WORD_MODEL_COMMON_CHARACTERS
                         ? model->bpe.character_tokens[code]
                         : token_table_find(&model->vocabulary, character);
        if (id >= 0) {
            if (unknown_waits)
                add_symbol(scratch, model->unknown);
            unknown_waits = false;
            add_symbol(scratch, id);
            scratch->symbols.items[scratch->symbols.count - 1].start = (int32_t)start;
        } else if (word_model_has_bytes(model, character)) {
            for (size_t i = 0; i < character.length; i++)
                add_symbol(scratch, model->byte_tokens[(unsigned char)character.data[i]]);
        } else if (!model->bpe.drop_unknown) {
            if (!word_model_require_unknown(model, slice_part(word, start, end), error))
                return false;
            if (unknown_waits && !model->bpe.fuse_unknown)
                add_symbol(scratch, model->unknown);
            unknown_waits = true;
        }
    }
    if (unknown_waits)
        add_symbol(scratch, model->unknown);
    return true;
}

static bool encode(const struct word_model *model, struct slice word, struct word_scratch *scratch,
                   struct token_list *out, struct error *error)
{
    int32_t whole = model->bpe.ignore_merges ? token_table_find(&model->vocabulary, word) : -1;
    if (whole >= 0) {
        ARRAY_PUSH(out, whole);
        return true;
    }
    if (!split_into_symbols(model, word, scratch, error))
        return false;
    if (scratch->symbols.count == 0)
        return true;
    merge_symbols(model, word, scratch);
    ARRAY_RESERVE(out, out->count + scratch->symbols.count);
    for (int32_t position = 0; position >= 0; position = scratch->symbols.items[position].next)
        out->items[out->count++] = scratch->symbols.items[position].id;
    return true;
}

/* Puts both halves of "a b" or ["a", "b"] into `text`, and says how long the first is. */
static bool unpack_merge(const cJSON *merge, struct buffer *text, size_t *left_length)
{
    buffer_truncate(text, 0);
    if (cJSON_IsString(merge)) {
        json_unpack_text(text, merge->valuestring);
        char *space = memchr(text->data, ' ', text->length);
        if (!space || space != memrchr(text->data, ' ', text->length))
            return false;
        *left_length = (size_t)(space - text->data);
        memmove(space, space + 1, text->length - *left_length - 1);
        buffer_truncate(text, text->length - 1);
        return true;
    }
    const cJSON *left = cJSON_IsArray(merge) ? merge->child : NULL;
    if (!left || !cJSON_IsString(left) || !cJSON_IsString(left->next) || left->next->next)
        return false;
    json_unpack_text(text, left->valuestring);
    *left_length = text->length;
    json_unpack_text(text, left->next->valuestring);
    return true;
}

static bool find_merged(const struct word_model *model, struct slice spelling, int32_t *id,
                        struct error *error)
{
    *id = token_table_find(&model->vocabulary, spelling);
    return *id >= 0 || FAIL(error, "it needs the token \"%.*s\", which is not in vocab",
                            spelling.length < 60 ? (int)spelling.length : 60, spelling.data);
}

static bool read_merge(struct word_model *model, const cJSON *merge, int32_t rank, struct buffer *text,
                       struct error *error)
{
    size_t split;
    int32_t left, right, merged;
    if (!unpack_merge(merge, text, &split))
        return FAIL(error, "it must be two tokens, as \"a b\" or [\"a\", \"b\"]");
    if (!find_merged(model, slice_part(slice_of(text), 0, split), &left, error) ||
        !find_merged(model, slice_part(slice_of(text), split, text->length), &right, error))
        return false;

    size_t prefix_length = model->prefix.length;
    if (text->length - split < prefix_length)
        return FAIL(error, "its second token must start with continuing_subword_prefix");
    memmove(text->data + split, text->data + split + prefix_length, text->length - split - prefix_length);
    if (!find_merged(model, slice_part(slice_of(text), 0, text->length - prefix_length), &merged, error))
        return false;

    struct pair_slot *slot = pair_map_insert(&model->bpe.merges, left, right);
    slot->first = rank;
    slot->second = merged;
    return true;
}

static bool read_merges(struct word_model *model, const cJSON *merges, struct error *error)
{
    if (!cJSON_IsArray(merges))
        return FAIL(error, "merges must be a list");
    pair_map_reserve(&model->bpe.merges, (size_t)cJSON_GetArraySize(merges));
    struct buffer text = {0};
    const cJSON *merge = merges->child;
    for (int32_t rank = 0; merge; merge = merge->next, rank++) {
        bool heading = cJSON_IsString(merge) && strncmp(merge->valuestring, "#version", 8) == 0;
        if (!heading && !read_merge(model, merge, rank, &text, error)) {
            error_prefix(error, "merges[%d]", rank);
            break;
        }
    }
    buffer_free(&text);
    return !merge;
}

static void find_common_characters(struct word_model *model)
{
    struct buffer character = {0};
    for (int32_t code = 0; code < WORD_MODEL_COMMON_CHARACTERS; code++) {
        buffer_truncate(&character, 0);
        utf8_append(&character, code);
        model->bpe.character_tokens[code] = token_table_find(&model->vocabulary, slice_of(&character));
    }
    buffer_free(&character);
}

void bpe_use_ranks(struct word_model *model)
{
    find_common_characters(model);
    model->unknown = -1;
    model->bpe.by_rank = true;
    model->bpe.ignore_merges = true;
    model->encode = encode;
}

bool bpe_read(struct word_model *model, const cJSON *json, struct error *error)
{
    double dropout = 0;
    if (!json_read_number(json, "dropout", 0, 1, &dropout, error))
        return false;
    if (dropout > 0)
        return FAIL(error, "dropout is %g, which makes encoding random; set it to null", dropout);
    if (!json_read_bool(json, "fuse_unk", &model->bpe.fuse_unknown, error) ||
        !json_read_bool(json, "ignore_merges", &model->bpe.ignore_merges, error) ||
        !component_read_text(json, "continuing_subword_prefix", "", &model->prefix, error) ||
        !component_read_text(json, "end_of_word_suffix", "", &model->bpe.suffix, error) ||
        !word_model_read_vocabulary(model, json, error) ||
        !read_merges(model, json_get(json, "merges"), error))
        return false;

    find_common_characters(model);
    model->bpe.drop_unknown = !json_get(json, "unk_token");
    model->encode = encode;
    return true;
}
