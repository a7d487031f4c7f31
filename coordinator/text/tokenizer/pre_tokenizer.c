/* Each pre-tokenizer in the file becomes one or more steps. A step hands each piece that it makes straight to
 * the next, so no list of pieces is ever built. */
#include "coordinator/text/tokenizer/pre_tokenizer.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "coordinator/text/tokenizer/component.h"

#define GPT2_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
/* Rust's \w+|[^\w\s]+, where \w has the two joiners. */
#define WORD_OR_SYMBOLS_PATTERN "[\\w\\u200C\\u200D]+|[^\\w\\u200C\\u200D\\s]+"
/* Positions in a word are 32 bits wide. */
#define LONGEST_PIECE (256 * MIB)

enum word_step_kind {
    WORDS_SPLIT,
    WORDS_MARK_SPACES,
    WORDS_SPELL_BYTES,
};

/* What becomes of a match. */
enum split_behavior {
    SPLIT_REMOVED,
    SPLIT_ISOLATED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
};

struct word_step {
    enum word_step_kind kind;
    struct text_pattern pattern;
    enum split_behavior behavior;
    bool invert;
    struct buffer space; /* the character that replaces a space */
    enum prepend_scheme prepend;
};

/* A split in progress. The piece from `start` to `end` may yet grow. */
struct cut {
    struct word_splitter *splitter;
    size_t step;
    struct passage whole;
    size_t start;
    size_t end;
    bool after_match;
};

static bool run_step(struct word_splitter *splitter, size_t index, struct passage passage);

static bool pass_on(struct cut *cut)
{
    size_t start = cut->start;
    cut->start = cut->end;
    return start == cut->end ||
           run_step(cut->splitter, cut->step + 1, passage_part(cut->whole, start, cut->end));
}

/* Takes the text up to `end`: a match, or what lies between two. */
static bool advance(struct cut *cut, const struct word_step *step, size_t end, bool match)
{
    match ^= step->invert;
    bool joins = (step->behavior == SPLIT_MERGED_WITH_PREVIOUS && match && !cut->after_match) ||
                 (step->behavior == SPLIT_MERGED_WITH_NEXT && !match && cut->after_match) ||
                 (step->behavior == SPLIT_CONTIGUOUS && match == cut->after_match);
    if (!joins && !pass_on(cut))
        return false;
    if (step->behavior == SPLIT_REMOVED && match)
        cut->start = end;
    cut->end = end;
    cut->after_match = match;
    return true;
}

static bool split(struct word_splitter *splitter, size_t index, struct passage passage)
{
    const struct word_step *step = &splitter->pre_tokenizer->steps.items[index];
    struct text_search search = {
        .pattern = &step->pattern, .matcher = &splitter->matcher, .text = passage.text};
    struct cut cut = {.splitter = splitter, .step = index, .whole = passage};
    while (text_search_next(&search, splitter->error)) {
        if (search.start > cut.end && !advance(&cut, step, search.start, false))
            return false;
        if (!advance(&cut, step, search.end, true))
            return false;
    }
    if (search.failed || (cut.end < passage.text.length && !advance(&cut, step, passage.text.length, false)))
        return false;
    return pass_on(&cut);
}

static void respell(const struct word_step *step, struct slice text, struct buffer *out)
{
    if (step->kind == WORDS_SPELL_BYTES)
        characters_spell_bytes(text, out);
    else
        slice_replace(text, (struct slice){" ", 1}, slice_of(&step->space), out);
}

static bool needs_space(const struct word_step *step, struct passage passage)
{
    bool wanted = step->prepend == PREPEND_ALWAYS || (step->prepend == PREPEND_FIRST && passage.opening > 0);
    return step->kind == WORDS_MARK_SPACES && wanted && passage.text.data[0] != ' ' &&
           !slice_starts_with(passage.text, slice_of(&step->space));
}

/* The passage is not empty. */
static bool run_step(struct word_splitter *splitter, size_t index, struct passage passage)
{
    if (passage.text.length > LONGEST_PIECE)
        return FAIL(splitter->error, "the text has a run of %zu bytes; the limit is %zu; shorten it",
                    passage.text.length, LONGEST_PIECE);
    if (index == splitter->pre_tokenizer->steps.count)
        return splitter->take_word(splitter->context, passage.text);
    const struct word_step *step = &splitter->pre_tokenizer->steps.items[index];
    if (step->kind == WORDS_SPLIT)
        return split(splitter, index, passage);

    struct buffer *out = &splitter->texts[index];
    size_t opening = 0;
    buffer_truncate(out, 0);
    if (needs_space(step, passage))
        slice_append(out, slice_of(&step->space));
    if (passage.opening > 0) {
        respell(step, slice_part(passage.text, 0, passage.opening), out);
        opening = out->length;
    }
    respell(step, slice_part(passage.text, passage.opening, passage.text.length), out);
    return run_step(splitter, index + 1, (struct passage){slice_of(out), opening});
}

bool word_splitter_run(struct word_splitter *splitter, struct passage passage)
{
    if (!splitter->texts)
        splitter->texts = memory_new(splitter->pre_tokenizer->steps.count + 1, sizeof *splitter->texts);
    return passage.text.length == 0 || run_step(splitter, 0, passage);
}

void word_splitter_free(struct word_splitter *splitter)
{
    for (size_t i = 0; splitter->texts && i < splitter->pre_tokenizer->steps.count; i++)
        buffer_free(&splitter->texts[i]);
    free(splitter->texts);
    text_matcher_free(&splitter->matcher);
}

static struct word_step *add_step(struct pre_tokenizer *pre_tokenizer, enum word_step_kind kind)
{
    ARRAY_PUSH(&pre_tokenizer->steps, (struct word_step){.kind = kind});
    return &pre_tokenizer->steps.items[pre_tokenizer->steps.count - 1];
}

static struct word_step *add_split(struct pre_tokenizer *pre_tokenizer, enum split_behavior behavior)
{
    struct word_step *step = add_step(pre_tokenizer, WORDS_SPLIT);
    step->behavior = behavior;
    return step;
}

static bool read_behavior(struct word_step *step, const cJSON *json, struct error *error)
{
    static const char *const names[] = {[SPLIT_REMOVED] = "Removed",
                                        [SPLIT_ISOLATED] = "Isolated",
                                        [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
                                        [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
                                        [SPLIT_CONTIGUOUS] = "Contiguous"};
    const char *name = "Isolated";
    if (!json_read_string(json, "behavior", &name, error))
        return false;
    for (step->behavior = 0; step->behavior < COUNT_OF(names); step->behavior++)
        if (strcmp(name, names[step->behavior]) == 0)
            return true;
    return FAIL(error,
                "behavior is \"%.40s\"; it must be Removed, Isolated, MergedWithPrevious, MergedWithNext or "
                "Contiguous",
                name);
}

static bool read_byte_level(struct pre_tokenizer *pre_tokenizer, const cJSON *json, struct error *error)
{
    bool add_prefix_space = true;
    bool use_regex = true;
    if (!json_read_bool(json, "add_prefix_space", &add_prefix_space, error) ||
        !json_read_bool(json, "use_regex", &use_regex, error))
        return false;
    if (add_prefix_space)
        buffer_append_byte(&add_step(pre_tokenizer, WORDS_MARK_SPACES)->space, ' ');
    if (use_regex &&
        !text_pattern_compile(&add_split(pre_tokenizer, SPLIT_ISOLATED)->pattern, GPT2_PATTERN, error))
        return false;
    add_step(pre_tokenizer, WORDS_SPELL_BYTES);
    return true;
}

static bool read_metaspace(struct pre_tokenizer *pre_tokenizer, const cJSON *json, struct error *error)
{
    struct word_step *step = add_step(pre_tokenizer, WORDS_MARK_SPACES);
    bool splits = true;
    if (!component_read_character(json, "replacement", &step->space, error) ||
        !component_read_prepend_scheme(json, &step->prepend, error) ||
        !json_read_bool(json, "split", &splits, error))
        return false;
    struct slice space = slice_of(&step->space);
    if (splits)
        slice_append(&add_split(pre_tokenizer, SPLIT_MERGED_WITH_NEXT)->pattern.literal, space);
    return true;
}

static bool read_fixed_length(struct pre_tokenizer *pre_tokenizer, const cJSON *json, struct error *error)
{
    int32_t length = 5;
    char source[32];
    if (!json_read_int32(json, "length", 1, UINT16_MAX, &length, error))
        return false;
    snprintf(source, sizeof source, "(?m:.{1,%d})", length);
    return text_pattern_compile(&add_split(pre_tokenizer, SPLIT_ISOLATED)->pattern, source, error);
}

static bool read_step(void *target, const char *type, const cJSON *json, struct error *error)
{
    struct pre_tokenizer *pre_tokenizer = target;
    if (strcmp(type, "ByteLevel") == 0)
        return read_byte_level(pre_tokenizer, json, error);
    if (strcmp(type, "Metaspace") == 0)
        return read_metaspace(pre_tokenizer, json, error);
    if (strcmp(type, "FixedLength") == 0)
        return read_fixed_length(pre_tokenizer, json, error);

    struct word_step *step = add_split(pre_tokenizer, SPLIT_REMOVED);
    if (strcmp(type, "Split") == 0)
        return text_pattern_read(&step->pattern, json, error) && read_behavior(step, json, error) &&
               json_read_bool(json, "invert", &step->invert, error);
    if (strcmp(type, "CharDelimiterSplit") == 0)
        return component_read_character(json, "delimiter", &step->pattern.literal, error);
    if (strcmp(type, "Whitespace") == 0) {
        step->invert = true;
        return text_pattern_compile(&step->pattern, WORD_OR_SYMBOLS_PATTERN, error);
    }
    if (strcmp(type, "WhitespaceSplit") == 0) {
        step->pattern.is_member = character_is_space;
        return true;
    }
    if (strcmp(type, "BertPreTokenizer") == 0) {
        step->pattern.is_member = character_is_space;
        add_split(pre_tokenizer, SPLIT_ISOLATED)->pattern.is_member = character_is_punctuation;
        return true;
    }
    if (strcmp(type, "Punctuation") == 0) {
        step->pattern.is_member = character_is_punctuation;
        return read_behavior(step, json, error);
    }
    if (strcmp(type, "Digits") == 0) {
        bool individual = false;
        bool ok = json_read_bool(json, "individual_digits", &individual, error);
        step->pattern.is_member = character_is_number;
        step->behavior = individual ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS;
        return ok;
    }
    return component_refuse("ByteLevel, Metaspace, Split, Digits, Punctuation, Whitespace, WhitespaceSplit, "
                            "BertPreTokenizer, CharDelimiterSplit and FixedLength",
                            error);
}

bool pre_tokenizer_read(struct pre_tokenizer *pre_tokenizer, const cJSON *root, struct error *error)
{
    return component_read_all(root, "pre_tokenizer", "pretokenizers", read_step, pre_tokenizer, error);
}

void pre_tokenizer_free(struct pre_tokenizer *pre_tokenizer)
{
    for (size_t i = 0; i < pre_tokenizer->steps.count; i++) {
        text_pattern_free(&pre_tokenizer->steps.items[i].pattern);
        buffer_free(&pre_tokenizer->steps.items[i].space);
    }
    free(pre_tokenizer->steps.items);
}
