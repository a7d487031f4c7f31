/* BERT's WordPiece: the longest token that fits, again and again. If none does, the whole word is unknown. */
#include "base/numbers.h"
#include "coordinator/text/tokenizer/component.h"
#include "coordinator/text/tokenizer/word_model.h"

/* The longest token at `*at`, which then moves past it; or -1. */
static int32_t take_longest(const struct word_model *model, struct slice word, size_t *at,
                            struct buffer *spelling)
{
    buffer_truncate(spelling, 0);
    if (*at > 0)
        slice_append(spelling, slice_of(&model->prefix));
    size_t prefix_length = spelling->length;
    size_t length = MIN(word.length - *at, model->vocabulary.longest);
    buffer_append(spelling, word.data + *at, length);

    /* A cut inside a character spells no token. */
    for (; length > 0; length--) {
        int32_t id =
            token_table_find(&model->vocabulary, (struct slice){spelling->data, prefix_length + length});
        if (id >= 0) {
            *at += length;
            return id;
        }
    }
    return -1;
}

static bool encode(const struct word_model *model, struct slice word, struct word_scratch *scratch,
                   struct token_list *out, struct error *error)
{
    int32_t characters = 0;
    for (size_t at = 0; at < word.length; characters++)
        slice_next(word, &at);

    size_t first = out->count;
    bool known = characters <= model->wordpiece.longest_word;
    for (size_t at = 0; known && at < word.length;) {
        int32_t id = take_longest(model, word, &at, &scratch->spelling);
        ARRAY_PUSH(out, id);
        known = id >= 0;
    }
    if (known)
        return true;
    out->count = first;
    ARRAY_PUSH(out, model->unknown);
    return word_model_require_unknown(model, word, error);
}

bool wordpiece_read(struct word_model *model, const cJSON *json, struct error *error)
{
    model->encode = encode;
    model->wordpiece.longest_word = 100;
    return json_read_int32(json, "max_input_chars_per_word", 0, INT32_MAX, &model->wordpiece.longest_word,
                           error) &&
           component_read_text(json, "continuing_subword_prefix", "##", &model->prefix, error) &&
           word_model_read_vocabulary(model, json, error);
}
