#include "coordinator/engine/constraint.h"

#include <stdlib.h>
#include <string.h>

struct constraint {
    const struct sequence *sequence;
    struct sequence_masks *masks; /* the sequence's, or in a scout `own_masks` */
    struct sequence_masks own_masks;
    const struct token_list *end_tokens;
    const struct generation_config *config; /* whose rules bar tokens */
    bool has_min_tokens;
    bool before_first_token;
    struct grammar_matcher *matcher;  /* NULL without a grammar */
    struct grammar_matcher *scouting; /* NULL, or the matcher that it lends to the scout */
    struct thinking_budget thinking;  /* all zeros without a thinking budget */
    int32_t vocabulary_size;
    struct bad_words_cursor bad_words;
    size_t bytes; /* of a mask */
    uint32_t *usual;
    uint32_t *early;
    uint32_t *fresh;
    /* A failure of the first mask can be reported only with the first result. */
    bool failed;
    struct error failure;
};

static bool allows_any(const uint32_t *mask, int32_t words)
{
    for (int32_t i = 0; i < words; i++)
        if (mask[i])
            return true;
    return false;
}

/* A model may name a token that it lacks. */
static void bar(const struct constraint *constraint, uint32_t *mask, int32_t token)
{
    if (token < constraint->vocabulary_size)
        mask[token / MASK_WORD_BITS] &= ~mask_bit(token);
}

static void bar_runs(const struct constraint *constraint, uint32_t *mask, const struct token_runs *runs,
                     bool spares_ends)
{
    for (int32_t i = 0; i < runs->count; i++) {
        int32_t end = MIN(runs->items[i].first + runs->items[i].count, constraint->vocabulary_size);
        for (int32_t token = runs->items[i].first; token < end; token++)
            if (!spares_ends || !generation_config_is_end_token(constraint->config, token))
                bar(constraint, mask, token);
    }
}

/* Applies the rules that hold at every position. False if they leave no token, in which case they give way.
 * As in transformers, an end token is never a bad word. */
static bool bar_suppressed(const struct constraint *constraint, uint32_t *mask)
{
    bar_runs(constraint, mask, &constraint->config->rules.suppressed, false);
    bar_runs(constraint, mask, &constraint->config->rules.bad_words, true);
    return allows_any(mask, constraint->masks->words);
}

/* `min_tokens` and the rule for the first token are overridden where they would leave no token. */
static void derive_early_mask(struct constraint *constraint)
{
    if (sequence_token_count(constraint->sequence) >= constraint->masks->early_length)
        return;
    memcpy(constraint->early, constraint->usual, constraint->bytes);
    for (size_t i = 0; constraint->has_min_tokens && i < constraint->end_tokens->count; i++)
        bar(constraint, constraint->early, constraint->end_tokens->items[i]);
    if (constraint->before_first_token)
        bar_runs(constraint, constraint->early, &constraint->config->rules.suppressed_at_first, false);
    if (!allows_any(constraint->early, constraint->masks->words))
        memcpy(constraint->early, constraint->usual, constraint->bytes);
}

static void allow_all(const struct constraint *constraint, uint32_t *mask)
{
    int32_t last = constraint->vocabulary_size - 1;
    memset(mask, 0xFF, constraint->bytes);
    mask[last / MASK_WORD_BITS] = mask_bit(last) * 2 - 1;
}

static bool fill_from_grammar(struct constraint *constraint, struct error *error)
{
    if (constraint->matcher)
        return grammar_matcher_fill_mask(constraint->matcher, constraint->fresh, error);
    allow_all(constraint, constraint->fresh);
    return true;
}

/* Within a string, most steps have the mask of the step before, which the shards need not be sent again. */
static bool make_next_mask(struct constraint *constraint, struct error *error)
{
    if (!fill_from_grammar(constraint, error) ||
        (generation_rules_always_bar(&constraint->config->rules) &&
         !bar_suppressed(constraint, constraint->fresh) && !fill_from_grammar(constraint, error)))
        return false;
    thinking_budget_narrow(&constraint->thinking, constraint->fresh, constraint->masks->words);
    if (!allows_any(constraint->fresh, constraint->masks->words))
        return FAIL(error, "no token of this model's vocabulary can go on with the structured output");
    bad_words_narrow(&constraint->bad_words, constraint->fresh, mask_words(constraint->vocabulary_size));
    if (memcmp(constraint->fresh, constraint->usual, constraint->bytes) != 0) {
        memcpy(constraint->usual, constraint->fresh, constraint->bytes);
        derive_early_mask(constraint);
        constraint->masks->changed = true;
    }
    return true;
}

static void allow_listed(struct constraint *constraint, const struct generation_request *request)
{
    const struct constraint *alike = request->sibling ? request->sibling->constraint : NULL;
    if (alike)
        memcpy(constraint->fresh, alike->usual, constraint->bytes);
    else if (request->allowed_token_count == 0)
        allow_all(constraint, constraint->fresh);
    for (int32_t i = 0; !alike && i < request->allowed_token_count; i++)
        constraint->fresh[request->allowed_tokens[i] / MASK_WORD_BITS] |=
            mask_bit(request->allowed_tokens[i]);
    memcpy(constraint->usual, constraint->fresh, constraint->bytes);
    if (!alike && !bar_suppressed(constraint, constraint->usual))
        memcpy(constraint->usual, constraint->fresh, constraint->bytes);
    derive_early_mask(constraint);
}

static bool masks_every_token(const struct generation_request *request)
{
    return request->grammar || request->thinking || request->bad_words || request->allowed_token_count > 0;
}

static size_t size_with_masks(int32_t vocabulary_size)
{
    return sizeof(struct constraint) + 3 * sizeof(uint32_t) * (size_t)mask_words(vocabulary_size);
}

size_t constraint_bytes(const struct generation_request *request, int32_t vocabulary_size)
{
    return masks_every_token(request) || request->min_tokens > 0 ? size_with_masks(vocabulary_size) : 0;
}

size_t constraint_bytes_for_rules(const struct generation_request *request,
                                  const struct generation_rules *rules, int32_t vocabulary_size)
{
    return generation_rules_bar(rules)
               ? size_with_masks(vocabulary_size) - constraint_bytes(request, vocabulary_size)
               : 0;
}

struct constraint *constraint_create(struct generation *generation, const struct generation_request *request)
{
    const struct generation_rules *rules = &generation->shared->config->rules;
    bool always = masks_every_token(request) || generation_rules_always_bar(rules);
    bool has_min_tokens = request->min_tokens > 0 && generation->end_tokens.count > 0;
    bool first_differs = rules->suppressed_at_first.count > 0;
    int32_t early_tokens = has_min_tokens ? request->min_tokens : first_differs;
    if (!always && early_tokens == 0)
        return NULL;
    int32_t words = mask_words(generation->shared->vocabulary_size);
    uint32_t *masks = memory_new(3 * (size_t)words, sizeof *masks);
    struct constraint *constraint = memory_new(1, sizeof *constraint);
    *constraint = (struct constraint){.sequence = &generation->sequence,
                                      .masks = &generation->sequence.request.masks,
                                      .end_tokens = &generation->end_tokens,
                                      .config = generation->shared->config,
                                      .has_min_tokens = has_min_tokens,
                                      .before_first_token = first_differs,
                                      .vocabulary_size = generation->shared->vocabulary_size,
                                      .bytes = words * sizeof *masks,
                                      .usual = masks,
                                      .early = masks + words,
                                      .fresh = masks + 2 * (size_t)words};
    generation->sequence.request.masks = (struct sequence_masks){
        .usual = always ? constraint->usual : NULL,
        .early = constraint->early,
        .early_length = early_tokens > 0 ? generation->sequence.request.prompt_length + early_tokens : 0,
        .words = words,
    };
    if (request->thinking)
        constraint->thinking = *request->thinking;
    constraint->bad_words.words = request->bad_words;
    if (request->grammar || request->thinking || bad_words_vary(&constraint->bad_words) ||
        (first_differs && early_tokens > 1))
        generation->sequence.request.steering = STEER_MASKS;
    if (request->grammar || request->thinking || request->bad_words) {
        constraint->matcher = request->grammar ? grammar_matcher_create(request->grammar) : NULL;
        constraint->failed = !make_next_mask(constraint, &constraint->failure);
    } else {
        allow_listed(constraint, request);
    }
    return constraint;
}

void constraint_destroy(struct constraint *constraint)
{
    if (!constraint)
        return;
    if (constraint->masks != &constraint->own_masks) {
        grammar_matcher_free(constraint->matcher);
        grammar_matcher_free(constraint->scouting);
    }
    free(constraint->usual);
    free(constraint);
}

enum constraint_state constraint_advance(struct constraint *constraint, int32_t token, struct error *error)
{
    if (constraint->failed) {
        *error = constraint->failure;
        return CONSTRAINT_FAILED;
    }
    if (constraint->before_first_token) {
        constraint->before_first_token = false;
        derive_early_mask(constraint);
        constraint->masks->changed = true;
    }
    bool varies =
        constraint->thinking.cursor.state != REASONING_NONE || bad_words_vary(&constraint->bad_words);
    bool changes = constraint->matcher || varies;
    if (!changes || token == SAMPLE_NOT_A_NUMBER || token_list_has(constraint->end_tokens, token))
        return CONSTRAINT_OPEN;
    thinking_budget_accept(&constraint->thinking, token);
    bad_words_accept(&constraint->bad_words, token);
    if (constraint->matcher && !grammar_matcher_accept(constraint->matcher, token)) {
        error_format(error, "the shards drew token %d, which the structured output does not allow", token);
        return CONSTRAINT_FAILED;
    }
    if (constraint->matcher && grammar_matcher_must_end(constraint->matcher))
        return CONSTRAINT_COMPLETE;
    if (!varies && grammar_matcher_keeps_mask(constraint->matcher))
        return CONSTRAINT_OPEN;
    return make_next_mask(constraint, error) ? CONSTRAINT_OPEN : CONSTRAINT_FAILED;
}

/* The scout has masks of its own, and borrows a matcher. Each generation keeps one for that, whose allowance
 * of work then limits all of its looking ahead. */
static void place_scout(struct constraint *scout, struct constraint *constraint)
{
    if (constraint->matcher && !constraint->scouting)
        constraint->scouting = grammar_matcher_copy(constraint->matcher);
    else if (constraint->matcher)
        grammar_matcher_move_to(constraint->scouting, constraint->matcher);
    size_t words = (size_t)constraint->masks->words;
    uint32_t *masks = scout->usual ? scout->usual : memory_new(3 * words, sizeof *masks);
    memcpy(masks, constraint->usual, constraint->bytes);
    memcpy(masks + words, constraint->early, constraint->bytes);
    *scout = *constraint;
    scout->matcher = constraint->scouting;
    scout->usual = masks;
    scout->early = masks + words;
    scout->fresh = masks + 2 * words;
    scout->own_masks = *constraint->masks;
    scout->own_masks.usual = constraint->masks->usual ? scout->usual : NULL;
    scout->own_masks.early = scout->early;
    scout->masks = &scout->own_masks;
}

struct sequence_masks *constraint_look_ahead(struct constraint *constraint, struct constraint **scout,
                                             int32_t index, int32_t token)
{
    if (index == 0) {
        const uint32_t *mask =
            sequence_masks_at(constraint->masks, sequence_token_count(constraint->sequence));
        if (mask && !mask_allows(mask, token))
            return NULL;
        *scout = *scout ? *scout : memory_new(1, sizeof **scout);
        place_scout(*scout, constraint);
    }
    struct error unused;
    (*scout)->masks->changed = false;
    return constraint_advance(*scout, token, &unused) == CONSTRAINT_OPEN ? (*scout)->masks : NULL;
}
