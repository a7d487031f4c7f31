/* Beam search, step for step as transformers does it. Each live beam is a sequence of one fork group, so
 * beams share their pages, and come back from a preemption or a restart like any sequence. */
#pragma once

#include "coordinator/engine/generation.h"
#include "coordinator/schedule/samples.h"

struct beam_search;

/* Roughly the memory that a search keeps for each token of each beam. */
static inline size_t beam_token_bytes(int32_t logprobs)
{
    return samples_bytes(logprobs) + 2 * sizeof(int32_t);
}

/* The generation's own sequence is only the template for its beams, and never runs. */
struct beam_search *beam_search_create(struct generation *generation,
                                       const struct generation_request *request);
/* The search must be in no scheduler. Accepts NULL. */
void beam_search_destroy(struct beam_search *search);

/* Add the beams to the generation's `scheduler`, and remove them from it. */
void beam_search_enter(struct beam_search *search);
void beam_search_leave(struct beam_search *search);
/* How many tokens each live beam has generated. */
int32_t beam_search_length(const struct beam_search *search);
bool beam_search_has_started(const struct beam_search *search);
bool beam_search_is_in_flight(const struct beam_search *search);

/* Takes one beam's sample. The last sample of a step advances all beams. Returns true once the search is
 * over. */
bool beam_search_take(struct beam_search *search, struct sequence *sequence, const struct sample *sample);

/* Ends the search, with the live beams as its results. Those that it has not yet got are empty. */
void beam_search_cut_short(struct beam_search *search);
/* The search must be in no scheduler. */
void beam_search_start_over(struct beam_search *search);

/* How many beams to report; 0 if fewer than were asked for have finite scores. */
int32_t beam_search_result_count(const struct beam_search *search);
/* The samples of the beam ranked `place`. They outlive the search, and the caller frees them. */
struct sample *beam_search_result(const struct beam_search *search, int32_t place, int32_t *count);
