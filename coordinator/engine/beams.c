#include "coordinator/engine/beams.h"

#include <math.h>
#include <stdlib.h>

enum {
    MAX_WIDTH = BEAM_MAX_CANDIDATES,
    ROOT = -1,
};

/* One token of the tree of all beams so far. */
struct node {
    int32_t parent;
    struct token_logprob chosen;
    int32_t top_count;
    size_t first_listed; /* in the search's `lists` */
};

struct beam {
    struct sequence sequence; /* first, so that a sequence leads back here */
    int32_t node;
    double score;                /* the sum of its logprobs */
    struct sample next;          /* while it is parked */
    struct token_logprob list[]; /* of `next` */
};

struct candidate {
    double score;
    int32_t beam;
    int32_t place; /* in the beam's `next.top` */
};

struct ended_beam {
    double score; /* with the length penalty */
    int32_t node;
    int32_t length;
};

struct beam_search {
    struct generation *generation;
    struct beam_options options;
    int32_t logprobs; /* as the request asked */
    int32_t length;   /* of each live beam's output */
    ARRAY(struct node) nodes;
    ARRAY(struct token_logprob) lists;
    struct beam *live[MAX_WIDTH]; /* best first */
    int32_t live_count;
    struct ended_beam ended[MAX_WIDTH]; /* best first */
    int32_t ended_count;
};

/* Creates a beam with the tokens and the queue position of `parent`. */
static struct beam *create_beam(const struct beam_search *search, const struct sequence *parent)
{
    struct beam *beam =
        memory_new(1, sizeof *beam + (size_t)parent->request.sampling.logprobs * sizeof *beam->list);
    beam->next.top = beam->list;
    size_t count = parent->progress.output.count;
    beam->node = ROOT;
    beam->sequence = search->generation->sequence;
    beam->sequence.progress.output.items =
        memory_duplicate(parent->progress.output.items, count, sizeof(int32_t));
    beam->sequence.progress.output.count = beam->sequence.progress.output.capacity = count;
    beam->sequence.placement.arrival = parent->placement.arrival;
    return beam;
}

static void destroy_beam(struct beam *beam)
{
    free(beam->sequence.progress.output.items);
    free(beam);
}

struct beam_search *beam_search_create(struct generation *generation,
                                       const struct generation_request *request)
{
    /* However many of a beam's likeliest tokens end it, enough are left to fill the width. */
    int32_t candidates = request->beams.width + (int32_t)generation->end_tokens.count;
    CHECK(candidates <= BEAM_MAX_CANDIDATES);
    struct sequence *pattern = &generation->sequence;
    pattern->request.sampling =
        (struct sampling){.top_p = 1, .logprobs = MAX(candidates, request->sampling.logprobs)};
    pattern->request.steering = STEER_TOKENS;
    pattern->request.fork_group = random_at(request->fork_group, generation->shared->beam_searches++) | 1;

    struct beam_search *search = memory_new(1, sizeof *search);
    search->generation = generation;
    search->options = request->beams;
    search->logprobs = request->sampling.logprobs;
    search->live[search->live_count++] = create_beam(search, pattern);
    return search;
}

void beam_search_destroy(struct beam_search *search)
{
    if (!search)
        return;
    for (int32_t i = 0; i < search->live_count; i++)
        destroy_beam(search->live[i]);
    free(search->nodes.items);
    free(search->lists.items);
    free(search);
}

void beam_search_enter(struct beam_search *search)
{
    for (int32_t i = 0; i < search->live_count; i++) {
        search->live[i]->sequence.placement.arrival = search->live[0]->sequence.placement.arrival;
        scheduler_add(search->generation->scheduler, &search->live[i]->sequence);
    }
}

void beam_search_leave(struct beam_search *search)
{
    for (int32_t i = 0; i < search->live_count; i++)
        scheduler_remove(search->generation->scheduler, &search->live[i]->sequence);
}

int32_t beam_search_length(const struct beam_search *search)
{
    return search->length;
}

bool beam_search_has_started(const struct beam_search *search)
{
    return search->length > 0 || search->live[0]->sequence.progress.was_admitted;
}

bool beam_search_is_in_flight(const struct beam_search *search)
{
    for (int32_t i = 0; i < search->live_count; i++)
        if (scheduler_is_in_flight(search->generation->scheduler, &search->live[i]->sequence))
            return true;
    return false;
}

static struct token_logprob entry_of(const struct beam_search *search, struct candidate candidate)
{
    return search->live[candidate.beam]->next.top[candidate.place];
}

static bool is_end(const struct beam_search *search, struct candidate candidate)
{
    return token_list_has(&search->generation->end_tokens, entry_of(search, candidate).token);
}

static int by_score(const void *left, const void *right)
{
    const struct candidate *a = left;
    const struct candidate *b = right;
    if (a->score != b->score)
        return a->score > b->score ? -1 : 1;
    return a->beam != b->beam ? a->beam - b->beam : a->place - b->place;
}

static int32_t rank_candidates(const struct beam_search *search, struct candidate *candidates)
{
    int32_t count = 0;
    for (int32_t beam = 0; beam < search->live_count; beam++) {
        for (int32_t place = 0; place < MIN(search->live[beam]->next.top_count, BEAM_MAX_CANDIDATES);
             place++) {
            struct candidate candidate = {.beam = beam, .place = place};
            candidate.score = search->live[beam]->score + entry_of(search, candidate).logprob;
            if (search->length >= search->generation->min_tokens || !is_end(search, candidate))
                candidates[count++] = candidate;
        }
    }
    qsort(candidates, (size_t)count, sizeof *candidates, by_score);
    return count;
}

static int32_t add_node(struct beam_search *search, struct candidate candidate)
{
    const struct beam *parent = search->live[candidate.beam];
    struct node node = {parent->node, entry_of(search, candidate),
                        MIN(parent->next.top_count, MAX(search->logprobs, 0)), search->lists.count};
    for (int32_t i = 0; i < node.top_count; i++)
        ARRAY_PUSH(&search->lists, parent->next.top[i]);
    ARRAY_PUSH(&search->nodes, node);
    return (int32_t)search->nodes.count - 1;
}

static double with_length_penalty(const struct beam_search *search, double score)
{
    return score / pow(search->length, search->options.length_penalty);
}

/* Whether a beam that ended now with this sum would be among the best `width`. */
static bool would_place(const struct beam_search *search, double score)
{
    return search->ended_count < search->options.width ||
           with_length_penalty(search, score) > search->ended[search->ended_count - 1].score;
}

static void end_beam(struct beam_search *search, struct candidate candidate)
{
    if (!would_place(search, candidate.score))
        return;
    struct ended_beam ended = {with_length_penalty(search, candidate.score), add_node(search, candidate),
                               search->length};
    int32_t place = MIN(search->ended_count, search->options.width - 1);
    search->ended_count = place + 1;
    for (; place > 0 && search->ended[place - 1].score < ended.score; place--)
        search->ended[place] = search->ended[place - 1];
    search->ended[place] = ended;
}

/* Turns a beam that does not continue into a copy of `parent`, and returns it; NULL if there is none. The
 * beam that split from `parent` last has least to change, and is likely to be near it in rank. */
static struct beam *reuse_beam(struct beam_search *search, int32_t parent, bool *goes_on)
{
    for (int32_t turn = 2; turn < 2 * search->live_count; turn++) {
        int32_t i = parent + (turn % 2 ? -turn / 2 : turn / 2);
        if (i >= 0 && i < search->live_count && !goes_on[i] &&
            scheduler_follow(search->generation->scheduler, &search->live[i]->sequence,
                             &search->live[parent]->sequence)) {
            goes_on[i] = true;
            return search->live[i];
        }
    }
    return NULL;
}

/* A beam continues as its best child. Its other children take over the sequences of beams that have no child,
 * since a new sequence costs time for each token that it starts with. */
static void move_on(struct beam_search *search, const struct candidate *kept, int32_t count)
{
    struct scheduler *scheduler = search->generation->scheduler;
    struct beam *next[MAX_WIDTH];
    int32_t nodes[MAX_WIDTH];
    bool goes_on[MAX_WIDTH] = {false};
    for (int32_t i = 0; i < count; i++) {
        nodes[i] = add_node(search, kept[i]);
        next[i] = goes_on[kept[i].beam] ? NULL : search->live[kept[i].beam];
        goes_on[kept[i].beam] = true;
    }
    for (int32_t i = 0; i < count; i++) {
        if (!next[i])
            next[i] = reuse_beam(search, kept[i].beam, goes_on);
        if (!next[i])
            next[i] = create_beam(search, &search->live[kept[i].beam]->sequence);
    }
    for (int32_t i = 0; i < search->live_count; i++) {
        if (!goes_on[i]) {
            scheduler_remove(scheduler, &search->live[i]->sequence);
            destroy_beam(search->live[i]);
        }
    }
    for (int32_t i = 0; i < count; i++) {
        struct beam *beam = search->live[i] = next[i];
        int32_t token = search->nodes.items[nodes[i]].chosen.token;
        beam->node = nodes[i];
        beam->score = kept[i].score;
        if (beam->sequence.progress.is_parked) {
            scheduler_continue(&beam->sequence, token);
        } else {
            ARRAY_PUSH(&beam->sequence.progress.output, token);
            scheduler_add(scheduler, &beam->sequence);
        }
    }
    search->live_count = count;
}

static bool step(struct beam_search *search)
{
    struct candidate candidates[MAX_WIDTH * BEAM_MAX_CANDIDATES];
    struct candidate kept[MAX_WIDTH];
    int32_t count = rank_candidates(search, candidates);
    int32_t width = search->options.width;
    const struct sequence *pattern = &search->generation->sequence;
    bool is_last = pattern->request.prompt_length + ++search->length == pattern->request.max_length;
    int32_t kept_count = 0;
    for (int32_t rank = 0; rank < count && kept_count < width; rank++) {
        if (!is_last && !is_end(search, candidates[rank]))
            kept[kept_count++] = candidates[rank];
        else if (rank < width)
            end_beam(search, candidates[rank]);
    }
    if (kept_count == 0 || !would_place(search, kept[0].score) ||
        (search->options.early_stopping && search->ended_count == width))
        return true;
    move_on(search, kept, kept_count);
    return false;
}

bool beam_search_take(struct beam_search *search, struct sequence *sequence, const struct sample *sample)
{
    sample_copy(&((struct beam *)sequence)->next, sample);
    if (search->length == 0)
        search->generation->sequence.progress.cached_tokens = sequence->progress.cached_tokens;
    for (int32_t i = 0; i < search->live_count; i++)
        if (!search->live[i]->sequence.progress.is_parked)
            return false;
    return step(search);
}

void beam_search_cut_short(struct beam_search *search)
{
    search->ended_count = search->options.returned;
    for (int32_t i = 0; i < search->ended_count; i++)
        search->ended[i] = i < search->live_count
                               ? (struct ended_beam){.node = search->live[i]->node, .length = search->length}
                               : (struct ended_beam){.node = ROOT};
}

void beam_search_start_over(struct beam_search *search)
{
    while (search->live_count > 0)
        destroy_beam(search->live[--search->live_count]);
    search->length = search->ended_count = 0;
    search->nodes.count = search->lists.count = 0;
    search->live[search->live_count++] = create_beam(search, &search->generation->sequence);
}

int32_t beam_search_result_count(const struct beam_search *search)
{
    return search->ended_count >= search->options.returned ? search->options.returned : 0;
}

struct sample *beam_search_result(const struct beam_search *search, int32_t place, int32_t *count)
{
    *count = search->ended[place].length;
    struct sample *samples = samples_create((size_t)*count, search->logprobs);
    for (int32_t index = search->ended[place].node, i = *count; i-- > 0;) {
        const struct node *node = &search->nodes.items[index];
        struct token_logprob *list = node->top_count ? search->lists.items + node->first_listed : NULL;
        sample_copy(&samples[i], &(struct sample){node->chosen, node->top_count, list});
        index = node->parent;
    }
    return samples;
}
