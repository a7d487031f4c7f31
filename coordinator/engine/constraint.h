/* The token masks of one generation. They come from its allowed tokens, or its grammar, thinking budget and
 * bad words, and exclude the tokens that the model suppresses, and those that would end it before
 * `min_tokens`. */
#pragma once

#include "coordinator/engine/generation.h"

struct constraint;

/* Sets the masks of the generation's sequence; its end tokens must be set already. Returns NULL if it needs
 * no masks. */
struct constraint *constraint_create(struct generation *generation, const struct generation_request *request);
/* Accepts NULL. */
void constraint_destroy(struct constraint *constraint);

enum constraint_state {
    CONSTRAINT_OPEN,
    CONSTRAINT_COMPLETE, /* no text can follow */
    CONSTRAINT_FAILED,
};

/* Takes the token that was sampled under the current masks, and computes the next masks. */
enum constraint_state constraint_advance(struct constraint *constraint, int32_t token, struct error *error);

/* Serves `sequence_draft.look_ahead`, and leaves the constraint as it is. `*scout` is a second constraint
 * that goes ahead in its place. All generations share it: it starts as NULL, and `constraint_destroy` frees
 * it. */
struct sequence_masks *constraint_look_ahead(struct constraint *constraint, struct constraint **scout,
                                             int32_t index, int32_t token);

/* The most memory that `constraint_create` takes for the request. */
size_t constraint_bytes(const struct generation_request *request, int32_t vocabulary_size);
/* What the model's own rules add to that. */
size_t constraint_bytes_for_rules(const struct generation_request *request,
                                  const struct generation_rules *rules, int32_t vocabulary_size);
