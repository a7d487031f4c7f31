/* The `decoder` section of tokenizer.json, run as a stream. In the library each step turns a whole list of
 * strings into another. Here a step takes one string at a time and holds back what a later one could change.
 * Once a step has fused the list into one string, what follows it sees that string in arbitrary fragments,
 * so only steps that give the same answer for any fragments may come after. */
#include <ctype.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "base/prefetch.h"
#include "coordinator/text/tokenizer/component.h"
#include "coordinator/text/tokenizer/internal.h"

enum decode_kind {
    DECODE_BYTE_LEVEL,
    DECODE_BYTE_FALLBACK,
    DECODE_FUSE,
    DECODE_REPLACE,
    DECODE_STRIP,
    DECODE_METASPACE,
    DECODE_WORDPIECE,
    DECODE_WORD_SUFFIX,
    DECODE_JOIN_WITH_SPACES,
};

struct decode_step {
    enum decode_kind kind;
    bool fused;                  /* by an earlier step */
    struct text_pattern pattern; /* to replace */
    struct buffer text;          /* the replacement; or the character, prefix or suffix to look for */
    int32_t strip_start;
    int32_t strip_end;
    enum prepend_scheme prepend;
    bool clean_up;
};

struct decode_state {
    bool started;     /* the first string has gone by; for a fused Strip, the first that was kept */
    bool holding;     /* `held` is a token */
    int32_t stripped; /* characters so far */
    struct buffer held;
    struct buffer result;
};

struct stream {
    const struct token_decoder *decoder;
    struct decode_state *states;
    bool raw; /* hold nothing back, and leave invalid bytes as they are */
    struct buffer *out;
};

static const struct slice one_space = {" ", 1};
static const struct slice nothing = {"", 0};
static const struct slice replacement_character = {"\xEF\xBF\xBD", 3};

static void feed(const struct stream *stream, size_t index, struct slice text);

static void decode_byte_level(struct decode_state *state, struct slice token)
{
    characters_read_bytes(token, &state->held);
    struct slice bytes = slice_of(&state->held);
    size_t ready = 0;
    for (size_t next = 0; ready < bytes.length && slice_next(bytes, &next) != UTF8_INCOMPLETE;)
        ready = next;
    utf8_append_lossy(&state->result, bytes.data, ready);
    buffer_consume(&state->held, ready);
}

/* The byte that a token such as <0x0A> stands for, or -1. */
static int fallback_byte(struct slice token)
{
    if (token.length != 6 || !slice_starts_with(token, (struct slice){"<0x", 3}) || token.data[5] != '>' ||
        !isxdigit((unsigned char)token.data[3]) || !isxdigit((unsigned char)token.data[4]))
        return -1;
    return (int)strtol(token.data + 3, NULL, 16);
}

/* One bad byte turns every byte of its run into U+FFFD, so a run waits until it ends. */
static void end_byte_run(const struct stream *stream, size_t index)
{
    struct buffer *run = &stream->states[index].held;
    if (run->length > 0 && utf8_valid_prefix(run->data, run->length) == run->length)
        feed(stream, index + 1, slice_of(run));
    else
        for (size_t i = 0; i < run->length; i++)
            feed(stream, index + 1, replacement_character);
    buffer_truncate(run, 0);
}

/* A token's suffix is a space, unless the token is the last; so each token waits for the next. */
static void release_word(const struct stream *stream, size_t index, struct slice separator)
{
    struct decode_state *state = &stream->states[index];
    if (!state->holding)
        return;
    buffer_truncate(&state->result, 0);
    slice_replace(slice_of(&state->held), slice_of(&stream->decoder->steps.items[index].text), separator,
                  &state->result);
    buffer_truncate(&state->held, 0);
    state->holding = false;
    feed(stream, index + 1, slice_of(&state->result));
}

/* If the pattern gives up, or a chain of replacements runs away, the rest of the token stays as it is. */
static void replace(const struct decode_step *step, struct slice token, struct buffer *out)
{
    struct error ignored;
    struct text_matcher matcher = {0};
    struct text_search search = {.pattern = &step->pattern, .matcher = &matcher, .text = token};
    size_t copied = 0;
    for (; out->length < MIB && text_search_next(&search, &ignored); copied = search.end) {
        slice_append(out, slice_part(token, copied, search.start));
        slice_append(out, slice_of(&step->text));
    }
    slice_append(out, slice_part(token, copied, token.length));
    text_matcher_free(&matcher);
}

static struct slice strip(const struct decode_step *step, struct decode_state *state, struct slice text)
{
    struct slice character = slice_of(&step->text);
    if (step->fused && state->started)
        return text;
    if (!step->fused)
        state->stripped = 0;
    for (; state->stripped < step->strip_start && slice_starts_with(text, character); state->stripped++)
        text = slice_part(text, character.length, text.length);
    for (int32_t i = 0; i < step->strip_end && text.length >= character.length; i++)
        if (slice_starts_with(slice_part(text, text.length - character.length, text.length), character))
            text.length -= character.length;
        else
            break;
    return text;
}

static void decode_wordpiece(const struct decode_step *step, struct decode_state *state, struct slice token)
{
    static const char *const clean_ups[][2] = {
        {" .", "."},   {" ?", "?"},           {" !", "!"},   {" ,", ","},     {" ' ", "'"},   {" n't", "n't"},
        {" 'm", "'m"}, {" do not", " don't"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"}};
    if (state->started && slice_starts_with(token, slice_of(&step->text)))
        token = slice_part(token, step->text.length, token.length);
    else if (state->started)
        buffer_append_byte(&state->result, ' ');
    slice_append(&state->result, token);

    for (size_t i = 0; step->clean_up && i < COUNT_OF(clean_ups); i++) {
        struct buffer before = state->result;
        state->result = state->held;
        state->held = before;
        buffer_truncate(&state->result, 0);
        slice_replace(slice_of(&before), (struct slice){clean_ups[i][0], strlen(clean_ups[i][0])},
                      (struct slice){clean_ups[i][1], strlen(clean_ups[i][1])}, &state->result);
    }
}

/* Gives one string to the step at `index`. Past the last step lies the output. */
static void feed(const struct stream *stream, size_t index, struct slice text)
{
    if (index == stream->decoder->steps.count) {
        slice_append(stream->out, text);
        return;
    }
    const struct decode_step *step = &stream->decoder->steps.items[index];
    struct decode_state *state = &stream->states[index];
    struct buffer *result = &state->result;
    buffer_truncate(result, 0);

    switch (step->kind) {
    case DECODE_BYTE_LEVEL:
        if (stream->raw)
            characters_read_bytes(text, result);
        else
            decode_byte_level(state, text);
        break;
    case DECODE_BYTE_FALLBACK: {
        int byte = fallback_byte(text);
        if (byte < 0) {
            end_byte_run(stream, index);
            slice_append(result, text);
            break;
        }
        buffer_append_byte(stream->raw ? result : &state->held, (char)byte);
        if (!stream->raw)
            return;
        break;
    }
    case DECODE_FUSE:
        slice_append(result, text);
        break;
    case DECODE_REPLACE:
        if (step->pattern.regex && utf8_valid_prefix(text.data, text.length) < text.length)
            slice_append(result, text); /* raw bytes, which Oniguruma must not see */
        else
            replace(step, text, result);
        break;
    case DECODE_STRIP:
        slice_append(result, strip(step, state, text));
        if (step->fused && result->length == 0)
            return;
        break;
    case DECODE_METASPACE:
        slice_replace(text, slice_of(&step->text),
                      state->started || step->prepend == PREPEND_NEVER ? one_space : nothing, result);
        break;
    case DECODE_WORDPIECE:
        decode_wordpiece(step, state, text);
        break;
    case DECODE_WORD_SUFFIX:
        release_word(stream, index, one_space);
        slice_append(&state->held, text);
        state->holding = true;
        if (stream->raw)
            release_word(stream, index, one_space);
        return;
    case DECODE_JOIN_WITH_SPACES:
        slice_append(result, state->started ? one_space : nothing);
        slice_append(result, text);
        break;
    }
    state->started = true;
    feed(stream, index + 1, slice_of(result));
}

static void feed_token(const struct detokenizer *detokenizer, int32_t token, bool raw, struct buffer *out)
{
    const struct tokenizer *tokenizer = detokenizer->tokenizer;
    struct stream stream = {&tokenizer->decoder, detokenizer->states, raw, out};
    struct slice spelling;
    if (token_table_spelling(&tokenizer->added.spellings, token, &spelling) ||
        token_table_spelling(&tokenizer->model.vocabulary, token, &spelling))
        feed(&stream, 0, spelling);
}

void detokenizer_init(struct detokenizer *detokenizer, const struct tokenizer *tokenizer,
                      bool skip_special_tokens, bool continues_text)
{
    size_t count = tokenizer->decoder.steps.count;
    *detokenizer = (struct detokenizer){tokenizer, skip_special_tokens,
                                        memory_new(count + 1, sizeof *detokenizer->states)};
    for (size_t i = 0; i < count; i++)
        detokenizer->states[i].started = continues_text;
}

void detokenizer_push(struct detokenizer *detokenizer, int32_t token, struct buffer *out)
{
    if (!detokenizer->skip_special_tokens || !tokenizer_is_special(detokenizer->tokenizer, token))
        feed_token(detokenizer, token, false, out);
}

void tokenizer_prefetch_token(const struct tokenizer *tokenizer, int32_t token)
{
    struct slice spelling;
    if (token_table_spelling(&tokenizer->model.vocabulary, token, &spelling))
        PREFETCH(spelling.data);
}

void detokenizer_prefetch(const struct detokenizer *detokenizer)
{
    for (size_t i = 0; i < detokenizer->tokenizer->decoder.steps.count; i++) {
        prefetch_buffer_end(&detokenizer->states[i].held);
        prefetch_buffer_end(&detokenizer->states[i].result);
    }
}

void detokenizer_finish(struct detokenizer *detokenizer, struct buffer *out)
{
    struct stream stream = {&detokenizer->tokenizer->decoder, detokenizer->states, false, out};
    for (size_t i = 0; i < stream.decoder->steps.count; i++) {
        enum decode_kind kind = stream.decoder->steps.items[i].kind;
        if (kind == DECODE_BYTE_FALLBACK) {
            end_byte_run(&stream, i);
        } else if (kind == DECODE_WORD_SUFFIX) {
            release_word(&stream, i, nothing);
        } else if (kind == DECODE_BYTE_LEVEL && stream.states[i].held.length > 0) {
            buffer_truncate(&stream.states[i].held, 0);
            feed(&stream, i + 1, replacement_character);
        }
    }
}

void detokenizer_free(struct detokenizer *detokenizer)
{
    for (size_t i = 0; detokenizer->states && i < detokenizer->tokenizer->decoder.steps.count; i++) {
        buffer_free(&detokenizer->states[i].held);
        buffer_free(&detokenizer->states[i].result);
    }
    free(detokenizer->states);
    detokenizer->states = NULL;
}

void tokenizer_token_bytes(const struct tokenizer *tokenizer, int32_t token, struct buffer *out)
{
    struct detokenizer detokenizer;
    detokenizer_init(&detokenizer, tokenizer, false, true);
    feed_token(&detokenizer, token, true, out);
    detokenizer_free(&detokenizer);
}

static bool read_options(struct decode_step *step, const cJSON *json, struct error *error)
{
    switch (step->kind) {
    case DECODE_REPLACE:
        return text_pattern_read(&step->pattern, json, error) &&
               component_read_text(json, "content", NULL, &step->text, error);
    case DECODE_STRIP:
        return component_read_character(json, "content", &step->text, error) &&
               json_read_int32(json, "start", 0, INT32_MAX, &step->strip_start, error) &&
               json_read_int32(json, "stop", 0, INT32_MAX, &step->strip_end, error);
    case DECODE_METASPACE:
        return component_read_character(json, "replacement", &step->text, error) &&
               component_read_prepend_scheme(json, &step->prepend, error);
    case DECODE_WORDPIECE:
        step->clean_up = true;
        return component_read_text(json, "prefix", "##", &step->text, error) &&
               json_read_bool(json, "cleanup", &step->clean_up, error);
    case DECODE_WORD_SUFFIX:
        return component_read_text(json, "suffix", "</w>", &step->text, error) &&
               (step->text.length > 0 || FAIL(error, "suffix must not be empty"));
    default:
        return true;
    }
}

static bool works_on_fragments(const struct decode_step *step)
{
    const struct buffer *literal = &step->pattern.literal;
    int32_t code;
    if (step->kind == DECODE_REPLACE)
        return literal->length > 0 && utf8_next(literal->data, literal->length, &code) == literal->length;
    return step->kind == DECODE_FUSE || (step->kind == DECODE_STRIP && step->strip_end == 0);
}

static bool read_step(void *target, const char *type, const cJSON *json, struct error *error)
{
    static const char *const types[] = {[DECODE_BYTE_LEVEL] = "ByteLevel",
                                        [DECODE_BYTE_FALLBACK] = "ByteFallback",
                                        [DECODE_FUSE] = "Fuse",
                                        [DECODE_REPLACE] = "Replace",
                                        [DECODE_STRIP] = "Strip",
                                        [DECODE_METASPACE] = "Metaspace",
                                        [DECODE_WORDPIECE] = "WordPiece",
                                        [DECODE_WORD_SUFFIX] = "BPEDecoder"};
    struct token_decoder *decoder = target;
    size_t kind = 0;
    while (kind < COUNT_OF(types) && strcmp(type, types[kind]) != 0)
        kind++;
    if (kind == COUNT_OF(types))
        return component_refuse(
            "ByteLevel, ByteFallback, Fuse, Replace, Strip, Metaspace, WordPiece and BPEDecoder", error);

    ARRAY_PUSH(&decoder->steps, (struct decode_step){.kind = (enum decode_kind)kind});
    struct decode_step *step = &decoder->steps.items[decoder->steps.count - 1];
    if (decoder->steps.count > 1)
        step->fused = step[-1].fused || step[-1].kind == DECODE_FUSE || step[-1].kind == DECODE_BYTE_LEVEL;
    if (!read_options(step, json, error))
        return false;
    return !step->fused || works_on_fragments(step) ||
           FAIL(error, "this cannot be streamed after Fuse or ByteLevel; only a Strip of the start or a "
                       "Replace of one character may follow them");
}

bool token_decoder_read(struct token_decoder *decoder, const cJSON *root, struct error *error)
{
    if (!json_get(root, "decoder"))
        ARRAY_PUSH(&decoder->steps, (struct decode_step){.kind = DECODE_JOIN_WITH_SPACES});
    return component_read_all(root, "decoder", "decoders", read_step, decoder, error);
}

void token_decoder_free(struct token_decoder *decoder)
{
    for (size_t i = 0; i < decoder->steps.count; i++) {
        text_pattern_free(&decoder->steps.items[i].pattern);
        buffer_free(&decoder->steps.items[i].text);
    }
    free(decoder->steps.items);
}
