/* What a comparison with the `tokenizers` library cannot show: when text is released, the end token, errors,
 * and threads. tests/e2e/test_tokenizer.py makes that comparison. */
#include "tests/unit/unit.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "coordinator/text/tokenizer/tokenizer.h"

/* In these files ' stands for ". The euro sign is E2 82 AC, which a byte-level vocabulary spells âĤ¬. */
#define BYTE_MODEL                                                                                              \
    "'model': {'vocab': {'a': 0, 'b': 1, 'ab': 2, 'Ġ': 3, 'â': 4, 'Ĥ': 5, '¬': 6, 'Ā': 7}, 'merges': ['a " \
    "b']}"
#define BYTE_LEVEL                                                                                      \
    "{" BYTE_MODEL ", 'added_tokens': [{'content': '<end>', 'special': true}, {'content': '<think>'}]," \
    "'pre_tokenizer': {'type': 'ByteLevel', 'add_prefix_space': false}, 'decoder': {'type': 'ByteLevel'}}"
#define WITH(section) "{" BYTE_MODEL ", " section "}"
#define SIXTEEN(text) FOUR(FOUR(text))
#define FOUR(text) text text text text
#define SPLIT(regex) WITH("'pre_tokenizer': {'type': 'Split', 'pattern': {'Regex': '" regex "'}}")

enum {
    END_TOKEN = 8,
    THINK_TOKEN = 9,
};

static struct tokenizer *load_files(const char *tokenizer, const char *config, const char *map,
                                    struct error *error)
{
    const char *names[] = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"};
    const char *texts[] = {tokenizer, config, map};
    char *paths[COUNT_OF(names)];
    char folder[] = "/tmp/trireme-tokenizer-XXXXXX";
    assert_non_null(mkdtemp(folder));
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        paths[i] = file_join(folder, names[i]);
        if (!texts[i])
            continue;
        FILE *file = fopen(paths[i], "w");
        assert_non_null(file);
        for (const char *at = texts[i]; *at; at++)
            fputc(*at == '\'' ? '"' : *at, file);
        fclose(file);
    }
    struct tokenizer *loaded = tokenizer_load(folder, error);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        unlink(paths[i]);
        free(paths[i]);
    }
    rmdir(folder);
    return loaded;
}

static struct tokenizer *load(const char *text)
{
    struct error error;
    struct tokenizer *tokenizer = load_files(text, NULL, NULL, &error);
    if (!tokenizer)
        fail_msg("%s", error.message);
    return tokenizer;
}

/* `expected` has what each token releases, then a |; and last what finishing releases. */
static void assert_released(const char *file, bool skip, bool continues, const int32_t *ids, size_t count,
                            const char *expected)
{
    struct tokenizer *tokenizer = load(file);
    struct detokenizer detokenizer;
    struct buffer text = {0};
    detokenizer_init(&detokenizer, tokenizer, skip, continues);
    for (size_t i = 0; i < count; i++) {
        detokenizer_push(&detokenizer, ids[i], &text);
        buffer_append_byte(&text, '|');
    }
    detokenizer_finish(&detokenizer, &text);
    assert_string_equal(buffer_text(&text), expected);
    buffer_free(&text);
    detokenizer_free(&detokenizer);
    tokenizer_free(tokenizer);
}

static void assert_cannot_encode(const char *file, const char *text, const char *reason)
{
    struct tokenizer *tokenizer = load(file);
    struct token_list ids = {0};
    struct error error;
    assert_false(tokenizer_encode(tokenizer, text, strlen(text), true, &ids, &error));
    assert_contains(error.message, reason);
    assert_int_equal(ids.count, 0);
    free(ids.items);
    tokenizer_free(tokenizer);
}

UNIT_TEST(encoding_appends)
{
    static const int32_t expected[] = {42, 2, 3, 0, 7, END_TOKEN, 4, 5, 6};
    static const char text[] = "ab a\0<end>€";
    struct tokenizer *tokenizer = load(BYTE_LEVEL);
    struct token_list ids = {0};
    struct error error;
    ARRAY_PUSH(&ids, 42);
    assert_true(tokenizer_encode(tokenizer, NULL, 0, true, &ids, &error));
    assert_true(tokenizer_encode(tokenizer, text, sizeof text - 1, true, &ids, &error));
    assert_int_equal(ids.count, COUNT_OF(expected));
    assert_memory_equal(ids.items, expected, sizeof expected);
    free(ids.items);
    tokenizer_free(tokenizer);
}

UNIT_TEST(a_character_is_released_with_its_last_byte)
{
    assert_released(BYTE_LEVEL, false, false, (int32_t[]){0, 4, 5, 6, 1}, 5, "a|||€|b|");
    assert_released(BYTE_LEVEL, false, false, (int32_t[]){5, 0, 4, 5, 1, 4}, 6, "\uFFFD|a|||\uFFFDb||\uFFFD");
}

UNIT_TEST(only_special_tokens_are_skipped)
{
    static const int32_t ids[] = {END_TOKEN, THINK_TOKEN, -1, INT32_MAX};
    assert_released(BYTE_LEVEL, true, false, ids, COUNT_OF(ids), "|<think>|||");
    assert_released(BYTE_LEVEL, false, false, ids, COUNT_OF(ids), "<end>|<think>|||");
}

UNIT_TEST(a_continued_text_keeps_its_leading_space)
{
    static const char file[] =
        "{'model': {'vocab': {'▁a': 0, '<0xC3>': 1, '<0xA9>': 2}, 'merges': []},"
        "'decoder': {'type': 'Sequence', 'decoders': [{'type': 'Replace', 'pattern': {'String': '▁'}, "
        "'content': ' '},"
        "{'type': 'ByteFallback'}, {'type': 'Fuse'}, {'type': 'Strip', 'content': ' ', 'start': 1}]}}";
    static const int32_t ids[] = {0, 1, 2, 0, 1};
    assert_released(file, false, false, ids, COUNT_OF(ids), "a|||é a||\uFFFD");
    assert_released(file, false, true, ids, COUNT_OF(ids), " a|||é a||\uFFFD");
}

UNIT_TEST(tokens_have_bytes_and_names)
{
    static const int32_t ids[] = {3, -1, 4, END_TOKEN, THINK_TOKEN + 1, INT32_MAX};
    struct tokenizer *tokenizer = load(BYTE_LEVEL);
    struct buffer bytes = {0};
    struct buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(ids); i++) {
        tokenizer_token_bytes(tokenizer, ids[i], &bytes);
        tokenizer_token_name(tokenizer, ids[i], &names);
        assert_int_equal(tokenizer_is_special(tokenizer, ids[i]), ids[i] == END_TOKEN);
    }
    assert_string_equal(buffer_text(&bytes), " \xE2<end>");
    assert_string_equal(buffer_text(&names), "Ġâ<end>");
    assert_int_equal(tokenizer_size(tokenizer), THINK_TOKEN + 1);
    buffer_free(&bytes);
    buffer_free(&names);
    tokenizer_free(tokenizer);
}

UNIT_TEST(the_end_token_comes_from_either_file)
{
    static const struct {
        const char *config;
        const char *map;
        int32_t token;
    } cases[] = {
        {NULL, NULL, -1},
        /* As in transformers, the map wins only over a config of the old kind. */
        {"{'eos_token': 'b'}", "{'eos_token': '<end>'}", END_TOKEN},
        {"{'eos_token': '<end>', 'added_tokens_decoder': {}}", "{'eos_token': 'b'}", END_TOKEN},
        {"{'eos_token': {'content': 'ab'}, 'model_max_length': 1000000000000000019884624838656}", NULL, 2},
        {"{'eos_token': null}", "{'eos_token': {'content': '<end>'}}", END_TOKEN},
        {"{'eos_token': 'new'}", NULL, THINK_TOKEN + 1},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        struct tokenizer *tokenizer = load_files(BYTE_LEVEL, cases[i].config, cases[i].map, &error);
        assert_non_null(tokenizer);
        assert_int_equal(tokenizer_end_token(tokenizer), cases[i].token);
        tokenizer_free(tokenizer);
    }
}

UNIT_TEST(bad_files_are_refused_by_name)
{
    static const char *const cases[][2] = {
        {NULL, "has no tokenizer.json"},
        {"{'model': {", "invalid JSON"},
        {"[]", "no \"model\""},
        {"{'model': {'type': 'WordLevel'}}", "model: WordLevel: this type is not supported"},
        {"{'model': {'vocab': {'a': -1}, 'merges': []}}", "vocab: \"a\": a token id must be"},
        {"{'model': {'vocab': {'a': 0}, 'merges': ['a a']}}", "merges[0]: it needs the token \"aa\""},
        {"{'model': {'vocab': {'a': 0}, 'merges': [['a']]}}", "merges[0]: it must be two tokens"},
        {"{'model': {'vocab': {}, 'merges': [], 'dropout': 0.1}}", "dropout is 0.1"},
        {"{'model': {'vocab': [['a', 0]], 'unk_id': 1}}", "unk_id is 1"},
        {"{'model': {'vocab': [['a', NaN]]}}", "vocab[0] must be"},
        {WITH("'added_tokens': [{'id': 3}]"), "added_tokens[0]: content is missing"},
        {WITH("'normalizer': {'type': 'Shout'}"), "normalizer: Shout: this type is not supported"},
        {WITH("'normalizer': {'type': 'Precompiled', 'precompiled_charsmap': '/////w=='}"), "cut short"},
        {WITH("'pre_tokenizer': {'type': 'UnicodeScripts'}"), "UnicodeScripts: this type is not supported"},
        {WITH("'pre_tokenizer': {'type': 'Metaspace', 'replacement': ''}"), "must be one character"},
        {WITH("'post_processor': {'type': 'BertProcessing', 'cls': ['a', 0], 'sep': ['z', 8]}"), "the id 8"},
        {WITH("'decoder': {'type': 'CTC'}"), "decoder: CTC: this type is not supported"},
        {WITH("'decoder': {'type': 'Sequence', 'decoders': [{'type': 'Fuse'}, {'type': 'WordPiece'}]}"),
         "WordPiece: this cannot be streamed"},
        {SPLIT("(a"), "end pattern with unmatched parenthesis"},
        {SPLIT("a)"), "unmatched close parenthesis"},
        {SPLIT("[a"), "premature end of char-class"},
        {SPLIT("(*ERROR)"), "target of repeat operator is not specified"},
        {SPLIT("(?{x})a"), "undefined group option"},
        {SPLIT("\\\\K"), "the escape \\K at byte 0"},
        {SPLIT("(a)\\\\g<1>"), "the escape \\g at byte 3"},
        {SPLIT(SIXTEEN(SIXTEEN("(")) "a" SIXTEEN(SIXTEEN(")"))), "parse depth limit"},
        {SPLIT("\\\\p{Elvish}"), "cannot use the pattern"},
    };
    struct error error;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_null(load_files(cases[i][0], NULL, NULL, &error));
        assert_contains(error.message, cases[i][1]);
    }
    assert_null(load_files(BYTE_LEVEL, "{", NULL, &error));
    assert_contains(error.message, "tokenizer_config.json");
}

UNIT_TEST(a_failed_encoding_appends_nothing)
{
    assert_cannot_encode(BYTE_LEVEL, "ab\xFF", "not UTF-8 at byte 2");
    assert_cannot_encode("{'model': {'vocab': [['a', -1]]}, 'pre_tokenizer': {'type': 'WhitespaceSplit'}}",
                         "a a€", "U+20AC");
    assert_cannot_encode(SPLIT("(a|aa)+$"), "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaab",
                         "gave up");
    /* No one start backtracks much here, but all of them together take quadratic time. */
    char spaces[20000] = {0};
    memset(spaces, ' ', sizeof spaces - 2);
    spaces[sizeof spaces - 2] = 'a';
    assert_cannot_encode(SPLIT("\\\\s+$"), spaces, "gave up");
#define TENFOLD "{'type': 'Replace', 'pattern': {'String': 'a'}, 'content': 'aaaaaaaaaa'}"
    assert_cannot_encode(
        WITH("'normalizer': {'type': 'Sequence', 'normalizers': [" TENFOLD "," TENFOLD "," TENFOLD "]}"),
        "aaaa", "times longer");
}

UNIT_TEST(a_repeated_group_may_outgrow_the_default_stack)
{
    enum {
        PAIRS = 200000
    };
    struct tokenizer *tokenizer = load(SPLIT("(?:\\\\p{L}\\\\p{M}*)+"));
    struct buffer text = {0};
    struct token_list ids = {0};
    struct error error;
    for (int i = 0; i < PAIRS; i++)
        buffer_append_string(&text, "ab");
    assert_true(tokenizer_encode(tokenizer, text.data, text.length, false, &ids, &error));
    assert_int_equal(ids.count, PAIRS);
    free(ids.items);
    buffer_free(&text);
    tokenizer_free(tokenizer);
}

/* Returns the tokenizer if every round gave the right ids. */
static void *encode_many_times(void *tokenizer)
{
    static const int32_t expected[] = {2, 2, 3, 1, THINK_TOKEN};
    struct token_list ids = {0};
    struct error error;
    bool right = true;
    for (int round = 0; right && round < 5000; round++) {
        ids.count = 0;
        right = tokenizer_encode(tokenizer, "abab b<think>", 13, false, &ids, &error) &&
                ids.count == COUNT_OF(expected) && memcmp(ids.items, expected, sizeof expected) == 0;
    }
    free(ids.items);
    return right ? tokenizer : NULL;
}

UNIT_TEST(threads_share_a_tokenizer)
{
    struct tokenizer *tokenizer = load(BYTE_LEVEL);
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, encode_many_times, tokenizer), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *result;
        assert_int_equal(pthread_join(threads[i], &result), 0);
        assert_ptr_equal(result, tokenizer);
    }
    tokenizer_free(tokenizer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(encoding_appends),
        cmocka_unit_test(a_character_is_released_with_its_last_byte),
        cmocka_unit_test(only_special_tokens_are_skipped),
        cmocka_unit_test(a_continued_text_keeps_its_leading_space),
        cmocka_unit_test(tokens_have_bytes_and_names),
        cmocka_unit_test(the_end_token_comes_from_either_file),
        cmocka_unit_test(bad_files_are_refused_by_name),
        cmocka_unit_test(a_failed_encoding_appends_nothing),
        cmocka_unit_test(a_repeated_group_may_outgrow_the_default_stack),
        cmocka_unit_test(threads_share_a_tokenizer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
