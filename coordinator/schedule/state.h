/* What the scheduler's files share: scheduler.c keeps the steps in flight, seats.c gives out slots and pages,
 * and rows.c decides whose rows make up a step. depths.c decides how many drafted tokens a step verifies, and
 * proposals.c puts those into runs. drafting.c has a model draft them. */
#pragma once

#include "coordinator/schedule/adapter_slots.h"
#include "coordinator/schedule/cache/prefix_cache.h"
#include "coordinator/schedule/row_store.h"
#include "coordinator/schedule/scheduler.h"
#include "coordinator/schedule/waiting.h"

enum {
    NO_PROPOSAL = -1
};

/* One sample or vector of a result. */
struct step_draw {
    struct sequence *sequence; /* NULL if the result is no longer wanted */
    /* The proposed token that this sample must equal for the sequence's next sample in this step to count, if
     * there is a next one. In a plan of drafts: the sample's place in its draft. */
    int32_t proposal;
};

/* What a plan's result will hold. */
struct step {
    ARRAY(struct step_draw) draws;
    enum steering steering; /* the strongest steering among the sequences that it samples for */
    bool defers_draws;
    int32_t timed_rows; /* its rows, if they all decode and it is one plan; otherwise 0 */
    double planned_at;
    bool drafts;         /* it is a plan of drafts, and no step */
    double timed_passes; /* what its passes would cost as steps; 0 if it mostly fills the drafter's cache */
};

/* One more proposal that a step could verify. */
struct offer {
    struct sequence *sequence;
    float chance;
    int32_t index;        /* in the sequence's draft */
    int32_t drafter_rows; /* what it adds to the drafter's pass number `index`; 0 if it is drafted already */
};

struct speculation {
    struct step_cost cost;
    /* The steps, by `steps_begun`, that wait for all earlier results so that they can have proposals. */
    uint64_t waits_from;
    uint64_t waits_until; /* exclusive */
    double last_result_at;
    double drafter_cost;  /* as in `drafter_limits`, but learned */
    uint64_t drafted_for; /* the last step, counted from 1, before which the drafter had its turn */
    ARRAY(struct offer) offers;
    struct proposal_counts counts;
};

/* The last answer of `scheduler_cached_tokens`. A prompt's choices come in a row, and need one look-up. */
struct cache_estimate {
    uint64_t fork_group; /* 0 if there is none */
    int32_t sharable_blocks;
    int32_t tokens;
};

struct scheduler {
    struct scheduler_limits limits;
    struct cache cache;
    struct cache_estimate estimate;
    struct adapter_slots *adapters;
    struct row_store *store;
    struct sequence_list running; /* in the order of `sequence_precedes` */
    struct waiting waiting;
    int32_t sequence_count;
    ARRAY(int32_t) free_slots;
    ARRAY(int32_t) retired; /* since the last plan */

    struct speculation speculation;
    struct offloader offloader;

    struct plan plan;                 /* being made */
    ARRAY(struct sequence *) readers; /* for that plan: the running sequences that are in prefill */

    struct step *steps;   /* [2 * steps_in_flight] by plan number */
    struct step deferred; /* the draws that the next plan makes, if it is the second of a step */
    uint64_t planned;     /* how many plans have been made */
    uint64_t completed;
    uint64_t steps_begun;
    uint64_t steps_done;
    uint64_t steps_awaited; /* no step is planned until `steps_done` reaches this; see `has_slow_steps` */
    uint64_t preemptions;
    uint64_t arrivals;
    double now;
};

static inline struct step *scheduler_step(const struct scheduler *scheduler, uint64_t number)
{
    return &scheduler->steps[number % (2 * (uint64_t)scheduler->limits.steps_in_flight)];
}

static inline bool scheduler_runs_whole(const struct scheduler *scheduler)
{
    return scheduler->limits.pages == 0;
}

static inline int32_t scheduler_running(const struct scheduler *scheduler)
{
    return scheduler->limits.slots - (int32_t)scheduler->free_slots.count;
}

static inline bool scheduler_has_drafter(const struct scheduler *scheduler)
{
    return scheduler->limits.speculation.drafter.cost > 0;
}

/* seats.c */

/* How many more sequences may run. */
int32_t seats_free(const struct scheduler *scheduler);
/* How many state slots must stay available, for the sequences that the plan being made could still admit. */
int32_t seats_reserved(const struct scheduler *scheduler);
/* Takes a running sequence's slot and pages away. */
void seats_evict(struct scheduler *scheduler, struct sequence *sequence);
/* Gives a running sequence the pages for its next run, and preempts from the last running sequence backwards
 * to find them. False if the sequence itself was preempted.
 *
 * The pages cover the most rows that a step could give the sequence. If the cache frees blocks, they cover
 * only one row: most of a run's pages are soon released again, so the run grows only as far as pages are
 * available. */
bool seats_grow(struct scheduler *scheduler, struct sequence *sequence);
/* Gives a waiting sequence a slot, and pages as `seats_grow` does. Fails unless the most pages that it will
 * need fit beside the `promised` pages of other sequences. Only parked sequences are preempted for it. */
bool seats_admit(struct scheduler *scheduler, struct sequence *sequence, int64_t promised);

/* depths.c */

/* Whether the next step is planned only when no other is in flight. */
bool depths_want_results(const struct scheduler *scheduler);
/* Sets `placement.depth` of the sequences that the plan being made should give proposals. */
void depths_choose(struct scheduler *scheduler);
/* Sets it instead to the tokens that the drafter should draft for the next step. */
void depths_choose_drafts(struct scheduler *scheduler);
/* Call them when a step has been planned, and when all of a step's samples have been taken. */
void depths_begin_step(struct scheduler *scheduler, struct step *step);
void depths_end_step(struct scheduler *scheduler, const struct step *step);

/* drafting.c */

/* What the drafter could do for a decoding sequence. */
struct drafter_offer {
    int32_t count;
    int32_t
        first_rows; /* its rows in the first pass, where a long backlog is spread over the steps to come */
    float chances[SAMPLING_MAX_PROPOSALS]; /* as in `sequence_draft` */
};

struct drafter_offer drafting_offer(const struct scheduler *scheduler, struct sequence *sequence);
/* Fills the plan that has been begun with drafts, if it is their turn and they would pay. */
bool drafting_plan(struct scheduler *scheduler);
void drafting_complete(struct scheduler *scheduler, const struct step *step, const struct sample *samples);
/* Gives a decoding sequence the pages that the drafter will write after this run, if nobody holds them. */
void drafting_cover(struct scheduler *scheduler, struct sequence *sequence, const struct plan_run *run);
/* Call it with each of a sequence's samples, before its token is appended. */
void drafting_check(const struct scheduler *scheduler, struct sequence *sequence, int32_t token);

/* proposals.c */

/* Lengthens the run that draws the sequence's next token by up to `most` proposals. They take only pages and
 * state slots that nobody holds. Call it once the run's state slots are in the plan. */
void proposals_plan(struct scheduler *scheduler, struct sequence *sequence, struct plan_run *run,
                    int32_t most);
/* Takes the sample of a sequence that verifies proposals, before its token is appended. If that is not the
 * next proposal, the sequence's later draws in that step are dropped. */
void proposals_check(struct scheduler *scheduler, struct step_draw *draw, int32_t token);

/* rows.c */

/* Whether a running sequence could have a run in the plan being made, and has none yet. */
bool rows_are_wanted(const struct scheduler *scheduler, const struct sequence *sequence);
/* Fills the plan that has been begun. True if a prompt had more rows than the step could take. */
bool rows_plan(struct scheduler *scheduler);
/* Adds to the plan the mask for the draw of the token at `position`. */
enum plan_mask rows_plan_mask(struct plan *plan, struct sequence *sequence, int32_t position);
