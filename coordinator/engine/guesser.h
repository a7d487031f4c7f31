/* Writes a generation's draft from text alone: what its lookup finds, and what its grammar leaves no choice
 * about. Each token shows whether the guess at it was right, proposed or not, so learning the chances costs
 * no row. Nothing is learned from another generation. */
#pragma once

#include "coordinator/engine/generation.h"

struct guesser;

/* `shared` is the same for all choices of a prompt. Returns NULL if the generation has no use for drafts. */
struct guesser *guesser_create(struct generation *generation, struct lookup_shared *shared);
/* Accepts NULL. */
void guesser_destroy(struct guesser *guesser);

void guesser_prefetch(const struct guesser *guesser);
/* Call it for each token, once the sequence and its constraint have taken that. */
void guesser_advance(struct guesser *guesser, int32_t token);
