/* Picks the kind of model, and reads what the kinds share. */
#include "coordinator/text/tokenizer/word_model.h"

#include <stdio.h>
#include <stdlib.h>

#include "coordinator/text/tokenizer/component.h"

bool word_model_read_vocabulary(struct word_model *model, const cJSON *json, struct error *error)
{
    const cJSON *vocabulary = json_get(json, "vocab");
    const char *unknown = NULL;
    if (!cJSON_IsObject(vocabulary))
        return FAIL(error, "vocab must be an object that maps tokens to ids");
    if (!json_read_string(json, "unk_token", &unknown, error))
        return false;

    struct buffer scratch = {0};
    const cJSON *entry = vocabulary->child;
    for (int32_t id; entry && component_read_id(entry, &id, error); entry = entry->next)
        token_table_add(&model->vocabulary, component_unpack(entry->string, &scratch), id);
    if (unknown)
        model->unknown = token_table_find(&model->vocabulary, component_unpack(unknown, &scratch));
    buffer_free(&scratch);
    if (entry)
        error_prefix(error, "vocab: \"%.60s\"", entry->string);
    return !entry;
}

bool word_model_has_bytes(const struct word_model *model, struct slice text)
{
    for (size_t i = 0; model->byte_fallback && i < text.length; i++)
        if (model->byte_tokens[(unsigned char)text.data[i]] < 0)
            return false;
    return model->byte_fallback;
}

bool word_model_require_unknown(const struct word_model *model, struct slice text, struct error *error)
{
    size_t at = 0;
    return model->unknown >= 0 ||
           FAIL(error,
                "the tokenizer cannot spell the text that starts with U+%04X, and its vocabulary has no "
                "unknown token; remove that text",
                (unsigned)slice_next(text, &at));
}

/* Old files do not name the type. */
static const char *model_type(const cJSON *json)
{
    const char *type = json_get_string(json, "type");
    if (type)
        return type;
    if (json_get(json, "merges"))
        return "BPE";
    if (cJSON_IsArray(json_get(json, "vocab")))
        return "Unigram";
    return json_get(json, "continuing_subword_prefix") ? "WordPiece" : "WordLevel";
}

static bool read_kind(struct word_model *model, const char *type, const cJSON *json, struct error *error)
{
    if (!json_read_bool(json, "byte_fallback", &model->byte_fallback, error))
        return false;
    if (strcmp(type, "BPE") == 0)
        return bpe_read(model, json, error);
    if (strcmp(type, "Unigram") == 0)
        return unigram_read(model, json, error);
    if (strcmp(type, "WordPiece") == 0)
        return wordpiece_read(model, json, error);
    return component_refuse("BPE, Unigram or WordPiece", error);
}

bool word_model_read(struct word_model *model, const cJSON *root, struct error *error)
{
    const cJSON *json = json_get(root, "model");
    if (!cJSON_IsObject(json))
        return FAIL(error, "it has no \"model\" object; save it again with the tokenizers library");
    model->unknown = -1;
    if (!read_kind(model, model_type(json), json, error)) {
        error_prefix(error, "model: %.60s", model_type(json));
        return false;
    }
    for (unsigned byte = 0; byte < COUNT_OF(model->byte_tokens); byte++) {
        char name[8];
        size_t length = (size_t)snprintf(name, sizeof name, "<0x%02X>", byte);
        model->byte_tokens[byte] = token_table_find(&model->vocabulary, (struct slice){name, length});
    }
    return true;
}

void word_model_free(struct word_model *model)
{
    token_table_free(&model->vocabulary);
    buffer_free(&model->prefix);
    buffer_free(&model->bpe.suffix);
    free(model->bpe.merges.slots);
    free(model->unigram.pieces.slots);
    free(model->unigram.scores.items);
}

void word_scratch_free(struct word_scratch *scratch)
{
    buffer_free(&scratch->spelling);
    free(scratch->symbols.items);
    free(scratch->candidates.items);
    free(scratch->lattice.items);
}
