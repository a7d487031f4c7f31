/* Loads the sections of tokenizer.json, and runs a text through them: added tokens are split out, and what
 * lies between them is normalized, searched for the added tokens that ask for that, and cut into words. */
#include "coordinator/text/tokenizer/tokenizer.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/numbers.h"
#include "coordinator/text/tokenizer/class_steps.h"
#include "coordinator/text/tokenizer/component.h"
#include "coordinator/text/tokenizer/internal.h"
#include "coordinator/text/tokenizer/kimi.h"
#include "coordinator/text/tokenizer/older_files.h"
#include "coordinator/text/tokenizer/settings.h"

/* All that one call to tokenizer_encode changes. */
struct encoding {
    const struct tokenizer *tokenizer;
    struct normalizer_scratch normalizer;
    struct word_splitter splitter;
    struct word_scratch word;
    struct token_list *out;
    struct error *error;
};

static bool encode_word(void *context, struct slice word)
{
    struct encoding *encoding = context;
    const struct word_model *model = &encoding->tokenizer->model;
    return model->encode(model, word, &encoding->word, encoding->out, encoding->error);
}

static bool encode_passage(struct encoding *encoding, struct passage passage, bool normalized);

static bool encode_between_tokens(struct encoding *encoding, struct passage passage, bool normalized)
{
    if (normalized)
        return word_splitter_run(&encoding->splitter, passage);
    if (!normalizer_apply(&encoding->tokenizer->normalizer, &passage, &encoding->normalizer, encoding->error))
        return false;
    struct chunk_search chunk = {.limits = encoding->tokenizer->chunk_limits, .text = passage.text};
    while (chunk_search_next(&chunk))
        if (!encode_passage(encoding, passage_part(passage, chunk.start, chunk.end), true))
            return false;
    return true;
}

static bool encode_passage(struct encoding *encoding, struct passage passage, bool normalized)
{
    struct added_search search = {
        .added = &encoding->tokenizer->added, .normalized = normalized, .text = passage.text};
    for (;;) {
        size_t start = search.end;
        int32_t id = added_search_next(&search);
        size_t end = id >= 0 ? search.start : passage.text.length;
        if (start < end && !encode_between_tokens(encoding, passage_part(passage, start, end), normalized))
            return false;
        if (id < 0)
            return true;
        ARRAY_PUSH(encoding->out, id);
    }
}

void token_list_append(struct token_list *out, const struct token_list *tokens)
{
    for (size_t i = 0; i < tokens->count; i++)
        ARRAY_PUSH(out, tokens->items[i]);
}

bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t length,
                      bool add_special_tokens, struct token_list *out, struct error *error)
{
    size_t valid = utf8_valid_prefix(text, length);
    if (valid < length)
        return FAIL(error, "the text is not UTF-8 at byte %zu", valid);
    struct passage whole = {{length > 0 ? text : "", length}, 0};
    if (length > 0)
        slice_next(whole.text, &whole.opening);

    struct encoding encoding = {.tokenizer = tokenizer, .out = out, .error = error};
    encoding.splitter = (struct word_splitter){.pre_tokenizer = &tokenizer->pre_tokenizer,
                                               .take_word = encode_word,
                                               .context = &encoding,
                                               .error = error};
    size_t first = out->count;
    if (add_special_tokens)
        token_list_append(out, &tokenizer->post_processor.before);
    bool ok = encode_passage(&encoding, whole, false);
    if (add_special_tokens)
        token_list_append(out, &tokenizer->post_processor.after);
    if (!ok)
        out->count = first;

    normalizer_scratch_free(&encoding.normalizer);
    word_splitter_free(&encoding.splitter);
    word_scratch_free(&encoding.word);
    return ok;
}

int32_t tokenizer_find(const struct tokenizer *tokenizer, const char *name)
{
    struct buffer scratch = {0};
    struct slice spelling = component_unpack(name, &scratch);
    int32_t id = token_table_find(&tokenizer->added.contents, spelling);
    id = id >= 0 ? id : token_table_find(&tokenizer->model.vocabulary, spelling);
    buffer_free(&scratch);
    return id;
}

int32_t tokenizer_size(const struct tokenizer *tokenizer)
{
    return (int32_t)MAX(tokenizer->model.vocabulary.by_id.count, tokenizer->added.contents.by_id.count);
}

int32_t tokenizer_end_token(const struct tokenizer *tokenizer)
{
    return tokenizer->end_token;
}

bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t token)
{
    const struct added_token *added = added_tokens_find(&tokenizer->added, token);
    return added && added->special;
}

void tokenizer_token_name(const struct tokenizer *tokenizer, int32_t token, struct buffer *out)
{
    struct slice name;
    if (token_table_spelling(&tokenizer->added.contents, token, &name) ||
        token_table_spelling(&tokenizer->model.vocabulary, token, &name))
        slice_append(out, name);
}

/* An id past the vocabulary would send a shard outside its embedding table. */
static bool check_ids(const struct tokenizer *tokenizer, const struct token_list *ids, struct error *error)
{
    for (size_t i = 0; i < ids->count; i++)
        if (ids->items[i] >= tokenizer_size(tokenizer))
            return FAIL(error, "post_processor adds the id %d; ids must be below the vocabulary's size, %d",
                        ids->items[i], tokenizer_size(tokenizer));
    return true;
}

static bool check_added_ids(const struct tokenizer *tokenizer, struct error *error)
{
    const struct post_processor *processor = &tokenizer->post_processor;
    const struct token_list *gaps = processor->pair.gaps;
    return check_ids(tokenizer, &processor->before, error) &&
           check_ids(tokenizer, &processor->after, error) && check_ids(tokenizer, &gaps[0], error) &&
           check_ids(tokenizer, &gaps[1], error) && check_ids(tokenizer, &gaps[2], error);
}

static enum tokenizer_class class_of_folder(const char *folder)
{
    struct error ignored;
    cJSON *settings = tokenizer_settings_read(folder, &ignored);
    enum tokenizer_class kind = tokenizer_class_choose(settings, file_exists(folder, "tokenizer.json"));
    cJSON_Delete(settings);
    return kind;
}

bool tokenizer_is_in(const char *folder)
{
    return file_exists(folder, "tokenizer.json") || file_exists(folder, KIMI_VOCABULARY_FILE) ||
           older_files_exist(folder, class_of_folder(folder));
}

bool tokenizer_has_kimi_class(const char *folder)
{
    return class_of_folder(folder) == CLASS_KIMI;
}

/* -1 if the settings name none, or one that the tokenizer lacks. */
static int32_t find_named(const struct tokenizer *tokenizer, const cJSON *settings, const char *key)
{
    const char *name = tokenizer_settings_token(settings, key);
    return name ? tokenizer_find(tokenizer, name) : -1;
}

/* add_bos_token and add_eos_token count only where no tokenizer.json was saved, or where the class sets them.
 */
static void add_asked_ends(struct tokenizer *tokenizer, const cJSON *settings)
{
    struct post_processor *processor = &tokenizer->post_processor;
    int32_t start = find_named(tokenizer, settings, "bos_token");
    if (start >= 0 && cJSON_IsTrue(json_get(settings, "add_bos_token")))
        ARRAY_PUSH(&processor->before, start);
    if (tokenizer->end_token >= 0 && cJSON_IsTrue(json_get(settings, "add_eos_token")))
        ARRAY_PUSH(&processor->after, tokenizer->end_token);
    struct pair_layout *pair = &processor->pair;
    token_list_append(&pair->gaps[0], &processor->before);
    token_list_append(&pair->gaps[1], &processor->after);
    pair->first_type_between = processor->after.count;
    token_list_append(&pair->gaps[1], &processor->before);
    token_list_append(&pair->gaps[2], &processor->after);
}

/* The last place to look for a vocabulary. */
static bool read_ranks(struct tokenizer *tokenizer, const char *folder, enum tokenizer_class kind,
                       cJSON *settings, struct error *error)
{
    if (!file_exists(folder, KIMI_VOCABULARY_FILE))
        return FAIL(error,
                    "%s has no tokenizer.json; transformers makes one from other tokenizer files with "
                    "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)",
                    folder);
    if (!kimi_read(tokenizer, folder, kind, settings, error))
        return false;
    tokenizer->end_token = find_named(tokenizer, settings, "eos_token");
    return true;
}

static bool read_sections(struct tokenizer *tokenizer, const char *folder, cJSON *settings,
                          struct error *error)
{
    bool whole = file_exists(folder, "tokenizer.json");
    enum tokenizer_class kind = tokenizer_class_choose(settings, whole);
    if (!whole && !older_files_exist(folder, kind))
        return read_ranks(tokenizer, folder, kind, settings, error);
    cJSON *root = whole ? json_parse_file(folder, "tokenizer.json", error)
                        : older_files_read(folder, kind, settings, error);
    if (!root)
        return false;
    class_steps_write(kind, root, settings);
    bool ok = tokenizer_settings_add_tokens(settings, folder, root, error) &&
              word_model_read(&tokenizer->model, root, error) &&
              normalizer_read(&tokenizer->normalizer, root, error) &&
              added_tokens_read(&tokenizer->added, root, &tokenizer->model.vocabulary,
                                (int32_t)tokenizer->model.vocabulary.entries.count, &tokenizer->normalizer,
                                error) &&
              class_steps_finish(kind, tokenizer, root, settings, error) &&
              pre_tokenizer_read(&tokenizer->pre_tokenizer, root, error) &&
              post_processor_read(&tokenizer->post_processor, root, error) &&
              check_added_ids(tokenizer, error) && token_decoder_read(&tokenizer->decoder, root, error);
    if (ok)
        tokenizer->end_token = find_named(tokenizer, settings, "eos_token");
    else
        error_prefix(error, whole ? "%s/tokenizer.json" : "the vocabulary in %s", folder);
    if (ok && (!whole || kind == CLASS_CODE_LLAMA) && !json_get(root, "post_processor"))
        add_asked_ends(tokenizer, settings);
    cJSON_Delete(root);
    return ok;
}

struct tokenizer *tokenizer_load(const char *folder, struct error *error)
{
    struct tokenizer *tokenizer = memory_new(1, sizeof *tokenizer);
    cJSON *settings = tokenizer_settings_read(folder, error);
    bool ok = settings && read_sections(tokenizer, folder, settings, error);
    cJSON_Delete(settings);
    if (ok)
        return tokenizer;
    tokenizer_free(tokenizer);
    return NULL;
}

void tokenizer_lower_case(struct tokenizer *tokenizer)
{
    normalizer_lower_case(&tokenizer->normalizer);
}

void tokenizer_free(struct tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    added_tokens_free(&tokenizer->added);
    normalizer_free(&tokenizer->normalizer);
    pre_tokenizer_free(&tokenizer->pre_tokenizer);
    word_model_free(&tokenizer->model);
    post_processor_free(&tokenizer->post_processor);
    token_decoder_free(&tokenizer->decoder);
    free(tokenizer);
}
