/* SentencePiece's unigram model: of all the ways to cut a word into pieces, the one whose scores have the
 * largest sum, found in one Viterbi pass. */
#include <math.h>

#include "coordinator/text/tokenizer/component.h"
#include "coordinator/text/tokenizer/word_model.h"

#define UNKNOWN_PENALTY 10.0

/* The best cut of the bytes before this node. */
struct unigram_node {
    double score;
    int32_t id;     /* of its last piece */
    int32_t length; /* of its last piece; 0 until a cut is found */
};

static bool improve(struct unigram_node *from, size_t length, int32_t id, double score)
{
    struct unigram_node *node = from + length;
    if (node->length > 0 && from->score + score <= node->score)
        return false;
    *node = (struct unigram_node){from->score + score, id, (int32_t)length};
    return true;
}

static bool fill_lattice(const struct word_model *model, struct slice word, struct unigram_node *lattice,
                         struct error *error)
{
    for (size_t start = 0, end = 0; start < word.length; start = end) {
        slice_next(word, &end);
        struct slice rest = slice_part(word, start, word.length);
        bool character_is_known = false;
        size_t length = 0;
        int32_t node = 0;
        int32_t id;
        while (pair_map_next_prefix(&model->unigram.pieces, rest, &node, &length, &id)) {
            improve(&lattice[start], length, id, model->unigram.scores.items[id]);
            character_is_known |= length == end - start;
        }
        if (!character_is_known &&
            improve(&lattice[start], end - start, model->unknown, model->unigram.unknown_score) &&
            !word_model_require_unknown(model, rest, error))
            return false;
    }
    return true;
}

/* A run of unknown pieces becomes one token, or its bytes from last to first. */
static void push_unknown_backwards(const struct word_model *model, struct slice run, struct token_list *out)
{
    int32_t id = token_table_find(&model->vocabulary, run);
    if (id >= 0 || !word_model_has_bytes(model, run)) {
        ARRAY_PUSH(out, id >= 0 ? id : model->unknown);
        return;
    }
    for (size_t i = run.length; i > 0; i--)
        ARRAY_PUSH(out, model->byte_tokens[(unsigned char)run.data[i - 1]]);
}

static bool encode(const struct word_model *model, struct slice word, struct word_scratch *scratch,
                   struct token_list *out, struct error *error)
{
    ARRAY_RESERVE(&scratch->lattice, word.length + 1);
    struct unigram_node *lattice = memset(scratch->lattice.items, 0, (word.length + 1) * sizeof *lattice);
    if (!fill_lattice(model, word, lattice, error))
        return false;

    size_t first = out->count;
    for (size_t at = word.length; at > 0;) {
        size_t end = at;
        while (at > 0 && lattice[at].id == model->unknown)
            at -= (size_t)lattice[at].length;
        if (at < end) {
            push_unknown_backwards(model, slice_part(word, at, end), out);
        } else {
            ARRAY_PUSH(out, lattice[at].id);
            at -= (size_t)lattice[at].length;
        }
    }
    for (size_t last = out->count - 1; first < last; first++, last--) {
        int32_t id = out->items[first];
        out->items[first] = out->items[last];
        out->items[last] = id;
    }
    return true;
}

/* The library rounds twice when it reads a number: all its digits as one integer, and then that over a power
 * of ten. The last bit decides between cuts that would otherwise tie, as in a run of one character. */
static double read_score(const cJSON *number)
{
    const char *spelling = number->valuestring;
    if (!spelling || strpbrk(spelling, "eE") || fabs(number->valuedouble) > 1e15)
        return number->valuedouble;
    uint64_t digits = 0;
    double divisor = 1;
    bool in_fraction = false;
    for (const char *at = spelling + (*spelling == '-'); *at; at++) {
        if (*at == '.') {
            in_fraction = true;
            continue;
        }
        uint64_t digit = (uint64_t)(*at - '0');
        if (digits > (UINT64_MAX - digit) / 10)
            break;
        digits = digits * 10 + digit;
        divisor *= in_fraction ? 10 : 1;
    }
    return copysign((double)digits / divisor, number->valuedouble);
}

static bool read_pieces(struct word_model *model, const cJSON *vocabulary, struct buffer *scratch,
                        struct error *error)
{
    double lowest = INFINITY;
    int32_t id = 0;
    for (const cJSON *entry = vocabulary->child; entry; entry = entry->next, id++) {
        const cJSON *piece = cJSON_IsArray(entry) ? entry->child : NULL;
        if (!piece || !cJSON_IsString(piece) || !cJSON_IsNumber(piece->next) ||
            !isfinite(piece->next->valuedouble))
            return FAIL(error, "vocab[%d] must be a piece and a finite score, as [\"a\", -1.5]", id);
        struct slice spelling = component_unpack(piece->valuestring, scratch);
        double score = read_score(piece->next);
        token_table_add(&model->vocabulary, spelling, id);
        pair_map_add_string(&model->unigram.pieces, spelling, id);
        ARRAY_PUSH(&model->unigram.scores, score);
        lowest = fmin(lowest, score);
    }
    model->unigram.unknown_score = lowest - UNKNOWN_PENALTY;
    return true;
}

bool unigram_read(struct word_model *model, const cJSON *json, struct error *error)
{
    const cJSON *vocabulary = json_get(json, "vocab");
    if (!cJSON_IsArray(vocabulary))
        return FAIL(error, "vocab must be a list of pieces with their scores");
    struct buffer scratch = {0};
    bool ok = read_pieces(model, vocabulary, &scratch, error);
    buffer_free(&scratch);
    model->encode = encode;
    return ok && json_read_int32(json, "unk_id", 0, (int32_t)model->unigram.scores.count - 1, &model->unknown,
                                 error);
}
