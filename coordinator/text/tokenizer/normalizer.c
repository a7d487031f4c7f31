/* Each normalizer in the file becomes one or more steps, which pass the text between two buffers. */
#include "coordinator/text/tokenizer/normalizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/numbers.h"
#include "coordinator/text/tokenizer/charsmap.h"
#include "coordinator/text/tokenizer/component.h"

/* NFKD grows a character elevenfold at most. A chain of replacements could grow one without bound. */
#define MOST_GROWTH 64

enum normalize_kind {
    NORMALIZE_EACH_CHARACTER,
    NORMALIZE_UNICODE,
    NORMALIZE_BYTES,
    NORMALIZE_CHARSMAP,
    NORMALIZE_PREPEND,
    NORMALIZE_STRIP,
    NORMALIZE_REPLACE,
};

typedef void character_rewrite(int32_t code, struct buffer *out);

struct normalize_step {
    enum normalize_kind kind;
    character_rewrite *rewrite;
    bool compose;
    bool compatible;
    bool strip_left;
    bool strip_right;
    struct charsmap charsmap;
    struct text_pattern pattern;
    struct buffer content; /* to prepend, or to put in place of a match */
};

static void lower_case(int32_t code, struct buffer *out)
{
    utf8_append(out, utf8proc_tolower(code));
    if (code == 0x130) /* the one capital whose small form is two characters */
        utf8_append(out, 0x307);
}

static void drop_marks(int32_t code, struct buffer *out)
{
    if (!character_is_mark(code))
        utf8_append(out, code);
}

static void drop_nonspacing_marks(int32_t code, struct buffer *out)
{
    if (utf8proc_category(code) != UTF8PROC_CATEGORY_MN)
        utf8_append(out, code);
}

static void clean_for_bert(int32_t code, struct buffer *out)
{
    utf8proc_category_t category = utf8proc_category(code);
    bool control = category >= UTF8PROC_CATEGORY_CC && category <= UTF8PROC_CATEGORY_CO;
    if (code == '\t' || code == '\n' || code == '\r' || (!control && code != UTF8_REPLACEMENT))
        utf8_append(out, character_is_space(code) ? ' ' : code);
}

static void clean_for_translation(int32_t code, struct buffer *out)
{
    bool blank = code == '\t' || code == '\n' || code == '\f' || code == '\r' || code == 0x1680 ||
                 (code >= 0x200B && code <= 0x200F) || code == 0x2028 || code == 0x2029 || code == 0x2581 ||
                 code == 0xFEFF || code == UTF8_REPLACEMENT;
    bool control = (code > 0 && code < ' ') || code == 0x7F || code == 0x8F || code == 0x9F;
    if (blank || !control)
        utf8_append(out, blank ? ' ' : code);
}

static void pad_ideographs(int32_t code, struct buffer *out)
{
    static const int32_t blocks[][2] = {{0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},
                                        {0x20000, 0x2A6DF}, {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF},
                                        {0x2F800, 0x2FA1F}};
    bool ideograph = false;
    for (size_t i = 0; i < COUNT_OF(blocks) && code >= blocks[i][0]; i++)
        ideograph = code <= blocks[i][1];
    if (ideograph)
        buffer_append_byte(out, ' ');
    utf8_append(out, code);
    if (ideograph)
        buffer_append_byte(out, ' ');
}

/* Runs the steps that can be applied to a part of the text without seeing the rest. */
static void rewrite_text(const struct normalize_step *step, struct slice text, struct buffer *out)
{
    if (step->kind == NORMALIZE_EACH_CHARACTER) {
        for (size_t at = 0; at < text.length;)
            step->rewrite(slice_next(text, &at), out);
    } else if (step->kind == NORMALIZE_UNICODE) {
        characters_normalize(text, step->compose, step->compatible, out);
    } else if (step->kind == NORMALIZE_BYTES) {
        characters_spell_bytes(text, out);
    } else if (step->kind == NORMALIZE_CHARSMAP) {
        charsmap_apply(&step->charsmap, text, out);
    } else if (text.length > 0) {
        slice_append(out, slice_of(&step->content));
        slice_append(out, text);
    }
}

static void rewrite(const struct normalize_step *step, struct passage *passage, struct buffer *out)
{
    rewrite_text(step, slice_part(passage->text, 0, passage->opening), out);
    size_t opening = out->length;
    buffer_truncate(out, 0);
    rewrite_text(step, passage->text, out);

    /* If the precompiled map deletes the first character, the `tokenizers` library treats the next one as the
     * start of the input. */
    if (step->kind == NORMALIZE_CHARSMAP && passage->opening > 0)
        opening = MAX(opening, 1);
    while (opening < out->length && (out->data[opening] & 0xC0) == 0x80)
        opening++;
    *passage = (struct passage){slice_of(out), MIN(opening, out->length)};
}

static void strip(const struct normalize_step *step, struct passage *passage, struct buffer *out)
{
    struct slice text = passage->text;
    size_t start = step->strip_left ? slice_skip_spaces(text, 0) : 0;
    size_t end = step->strip_right ? slice_skip_spaces_back(text, text.length, start) : text.length;
    *passage = passage_part(*passage, start, end);
    slice_append(out, passage->text);
    passage->text = slice_of(out);
}

/* For `passage->opening`, a replacement counts as coming from the last character of its match. Stops early
 * once `out` is longer than `limit`. */
static bool replace(const struct normalize_step *step, struct passage *passage, struct text_matcher *matcher,
                    size_t limit, struct buffer *out, struct error *error)
{
    struct text_search search = {.pattern = &step->pattern, .matcher = matcher, .text = passage->text};
    size_t opening = 0;
    for (size_t copied = 0; out->length <= limit; copied = search.end) {
        bool found = text_search_next(&search, error);
        struct passage kept = passage_part(*passage, copied, found ? search.start : passage->text.length);
        if (kept.opening > 0)
            opening = out->length + kept.opening;
        slice_append(out, kept.text);
        if (!found)
            break;
        slice_append(out, slice_of(&step->content));
        if (passage->opening > 0 && search.end <= passage->opening)
            opening = out->length;
    }
    *passage = (struct passage){slice_of(out), opening};
    return !search.failed;
}

bool normalizer_apply(const struct normalizer *normalizer, struct passage *passage,
                      struct normalizer_scratch *scratch, struct error *error)
{
    size_t limit = MOST_GROWTH * passage->text.length + KIB;
    for (size_t i = 0; i < normalizer->steps.count; i++) {
        const struct normalize_step *step = &normalizer->steps.items[i];
        struct buffer *out = &scratch->texts[i % 2];
        buffer_truncate(out, 0);
        if (step->kind == NORMALIZE_STRIP)
            strip(step, passage, out);
        else if (step->kind != NORMALIZE_REPLACE)
            rewrite(step, passage, out);
        else if (!replace(step, passage, &scratch->matcher, limit, out, error))
            return false;
        if (out->length > limit)
            return FAIL(error, "the normalizer makes the text over %d times longer; check tokenizer.json",
                        MOST_GROWTH);
    }
    return true;
}

static struct normalize_step *add_step(struct normalizer *normalizer, enum normalize_kind kind)
{
    ARRAY_PUSH(&normalizer->steps, (struct normalize_step){.kind = kind});
    return &normalizer->steps.items[normalizer->steps.count - 1];
}

static void add_rewrite(struct normalizer *normalizer, character_rewrite *function)
{
    add_step(normalizer, NORMALIZE_EACH_CHARACTER)->rewrite = function;
}

static bool read_bert(struct normalizer *normalizer, const cJSON *json, struct error *error)
{
    bool clean = true;
    bool pad = true;
    bool lower = true;
    if (!json_read_bool(json, "clean_text", &clean, error) ||
        !json_read_bool(json, "handle_chinese_chars", &pad, error) ||
        !json_read_bool(json, "lowercase", &lower, error))
        return false;
    bool strip_accents = lower;
    if (!json_read_bool(json, "strip_accents", &strip_accents, error))
        return false;
    if (clean)
        add_rewrite(normalizer, clean_for_bert);
    if (pad)
        add_rewrite(normalizer, pad_ideographs);
    if (strip_accents) {
        add_step(normalizer, NORMALIZE_UNICODE);
        add_rewrite(normalizer, drop_nonspacing_marks);
    }
    if (lower)
        add_rewrite(normalizer, lower_case);
    return true;
}

static bool read_step(void *target, const char *type, const cJSON *json, struct error *error)
{
    static const struct {
        const char *type;
        struct normalize_step step;
    } without_options[] = {
        {"NFD", {.kind = NORMALIZE_UNICODE}},
        {"NFC", {.kind = NORMALIZE_UNICODE, .compose = true}},
        {"NFKD", {.kind = NORMALIZE_UNICODE, .compatible = true}},
        {"NFKC", {.kind = NORMALIZE_UNICODE, .compose = true, .compatible = true}},
        {"Lowercase", {.kind = NORMALIZE_EACH_CHARACTER, .rewrite = lower_case}},
        {"StripAccents", {.kind = NORMALIZE_EACH_CHARACTER, .rewrite = drop_marks}},
        {"Nmt", {.kind = NORMALIZE_EACH_CHARACTER, .rewrite = clean_for_translation}},
        {"ByteLevel", {.kind = NORMALIZE_BYTES}},
    };
    struct normalizer *normalizer = target;
    for (size_t i = 0; i < COUNT_OF(without_options); i++) {
        if (strcmp(type, without_options[i].type) == 0) {
            ARRAY_PUSH(&normalizer->steps, without_options[i].step);
            return true;
        }
    }
    if (strcmp(type, "BertNormalizer") == 0)
        return read_bert(normalizer, json, error);
    if (strcmp(type, "Prepend") == 0)
        return component_read_text(json, "prepend", NULL, &add_step(normalizer, NORMALIZE_PREPEND)->content,
                                   error);
    if (strcmp(type, "Strip") == 0) {
        struct normalize_step *step = add_step(normalizer, NORMALIZE_STRIP);
        return json_read_bool(json, "strip_left", &step->strip_left, error) &&
               json_read_bool(json, "strip_right", &step->strip_right, error);
    }
    if (strcmp(type, "Replace") == 0) {
        struct normalize_step *step = add_step(normalizer, NORMALIZE_REPLACE);
        return text_pattern_read(&step->pattern, json, error) &&
               component_read_text(json, "content", NULL, &step->content, error);
    }
    if (strcmp(type, "Precompiled") == 0) {
        const char *base64 = "";
        return json_read_string(json, "precompiled_charsmap", &base64, error) &&
               charsmap_read(&add_step(normalizer, NORMALIZE_CHARSMAP)->charsmap, base64, error);
    }
    return component_refuse("NFC, NFD, NFKC, NFKD, Lowercase, StripAccents, Nmt, ByteLevel, BertNormalizer, "
                            "Prepend, Strip, Replace and Precompiled",
                            error);
}

bool normalizer_read(struct normalizer *normalizer, const cJSON *root, struct error *error)
{
    return component_read_all(root, "normalizer", "normalizers", read_step, normalizer, error);
}

void normalizer_lower_case(struct normalizer *normalizer)
{
    size_t count = normalizer->steps.count;
    for (size_t i = 0; i < count; i++)
        if (normalizer->steps.items[i].rewrite == lower_case)
            return;
    add_rewrite(normalizer, lower_case);
    struct normalize_step *steps = normalizer->steps.items;
    struct normalize_step added = steps[count];
    memmove(steps + 1, steps, count * sizeof *steps);
    steps[0] = added;
}

void normalizer_free(struct normalizer *normalizer)
{
    for (size_t i = 0; i < normalizer->steps.count; i++) {
        struct normalize_step *step = &normalizer->steps.items[i];
        buffer_free(&step->charsmap.bytes);
        text_pattern_free(&step->pattern);
        buffer_free(&step->content);
    }
    free(normalizer->steps.items);
}

void normalizer_scratch_free(struct normalizer_scratch *scratch)
{
    buffer_free(&scratch->texts[0]);
    buffer_free(&scratch->texts[1]);
    text_matcher_free(&scratch->matcher);
}
