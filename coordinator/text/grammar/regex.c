/* From a parsed pattern to a nondeterministic automaton, and from that to a deterministic one. */
#include <stdlib.h>

#include "coordinator/text/grammar/interner.h"
#include "coordinator/text/grammar/regex_syntax.h"

enum step_kind {
    STEP_READ,
    STEP_FORK,
    STEP_START,
    STEP_END,
    STEP_MATCH,
};

struct step {
    enum step_kind kind;
    const struct charset *set;
    uint32_t next;
    uint32_t other; /* of a fork */
};

/* The first two steps of every program. */
enum {
    MATCHED,
    READS_THE_REST, /* after a match that need not reach the end */
};

struct program {
    const struct regex_tree *tree;
    struct budget *budget;
    ARRAY(struct step) steps;

    /* [steps, 2] For each entry that `pending` can hold, the number of the last closure that visited it. */
    uint32_t *visited;
    uint32_t closures;
    struct id_list pending;
    struct id_list reached;
    struct interner states; /* a state is a set of steps that read a character or match */
    struct interner moves;  /* a move is the set of steps that one character leads to */
    struct id_list state_of_move;
};

static uint32_t add_step(struct program *program, struct step step)
{
    ARRAY_PUSH(&program->steps, step);
    return (uint32_t)program->steps.count - 1;
}

static uint32_t add_fork(struct program *program, uint32_t next, uint32_t other)
{
    return add_step(program, (struct step){STEP_FORK, NULL, next, other});
}

static uint32_t translate(struct program *program, int32_t place, uint32_t next);

static uint32_t translate_repeat(struct program *program, const struct term *term, uint32_t next)
{
    uint32_t entry = next;
    if (term->most == REGEX_UNBOUNDED) {
        entry = add_fork(program, next, next);
        uint32_t body = translate(program, term->last_child, entry);
        program->steps.items[entry].other = body;
    }
    for (int32_t i = term->least; i < term->most && program->budget->left >= 0; i++)
        entry = add_fork(program, translate(program, term->last_child, entry), next);
    for (int32_t i = 0; i < term->least && program->budget->left >= 0; i++)
        entry = translate(program, term->last_child, entry);
    return entry;
}

/* Returns the first step of the term, whose last steps lead to `next`. */
static uint32_t translate(struct program *program, int32_t place, uint32_t next)
{
    const struct term *terms = program->tree->terms.items;
    const struct term *term = &terms[place];
    if (!budget_spend(program->budget, 24))
        return next;
    if (term->kind == TERM_SET)
        return add_step(program, (struct step){STEP_READ, &term->set, next, 0});
    if (term->kind == TERM_START || term->kind == TERM_END)
        return add_step(program,
                        (struct step){term->kind == TERM_END ? STEP_END : STEP_START, NULL, next, 0});
    if (term->kind == TERM_REPEAT)
        return translate_repeat(program, term, next);

    uint32_t entry = next;
    for (int32_t child = term->last_child; child != NO_TERM; child = terms[child].previous)
        if (term->kind == TERM_SEQUENCE || child == term->last_child)
            entry = translate(program, child, entry);
        else
            entry = add_fork(program, translate(program, child, next), entry);
    return entry;
}

/* Returns the first step of a loop that reads any text on the way to `next`. */
static uint32_t add_any_text(struct program *program, uint32_t next)
{
    static struct code_range all = {0, LAST_CODE_POINT};
    static const struct charset anything = {&all, 1, 1};
    uint32_t read = add_step(program, (struct step){STEP_READ, &anything, program->steps.count + 1, 0});
    return add_fork(program, read, next);
}

/* The epsilon closure: returns the state made of all steps that `from` leads to without reading a character.
 * An entry of `pending` is twice a step's index, plus one if the path to it passed an end-of-text anchor. */
static uint32_t close_over(struct program *program, const struct id_list *from, bool at_start)
{
    struct id_list *pending = &program->pending;
    program->closures++;
    program->reached.count = 0;
    for (size_t i = 0; i < from->count; i++)
        ARRAY_PUSH(pending, 2 * from->items[i]);
    while (pending->count > 0) {
        uint32_t entry = pending->items[--pending->count];
        if (program->visited[entry] == program->closures)
            continue;
        program->visited[entry] = program->closures;
        program->budget->left -= 8;
        const struct step *step = &program->steps.items[entry / 2];
        uint32_t ended = entry % 2;
        if (step->kind == STEP_MATCH || (step->kind == STEP_READ && !ended))
            ARRAY_PUSH(&program->reached, entry / 2);
        if (step->kind == STEP_FORK)
            ARRAY_PUSH(pending, 2 * step->other + ended);
        if (step->kind == STEP_FORK || step->kind == STEP_END || (step->kind == STEP_START && at_start))
            ARRAY_PUSH(pending, 2 * step->next + (ended || step->kind == STEP_END));
    }
    id_list_normalize(&program->reached);
    if (program->reached.count > 2 && program->reached.items[1] == READS_THE_REST)
        program->reached.count = 2; /* whatever follows matches, so the other steps make no difference */
    return interner_add_list(&program->states, &program->reached);
}

static uint32_t state_after(struct program *program, const struct id_list *move)
{
    uint32_t number = interner_add_list(&program->moves, move);
    if (number == program->state_of_move.count)
        ARRAY_PUSH(&program->state_of_move, close_over(program, move, false));
    return program->state_of_move.items[number];
}

/* The code points at which one of the steps starts or stops reading. */
static bool find_boundaries(struct program *program, const struct id_list *steps, struct id_list *boundaries)
{
    const struct charset *previous = NULL;
    for (size_t i = 0; i < steps->count; i++) {
        const struct charset *set = program->steps.items[steps->items[i]].set;
        if (!set || set == previous)
            continue;
        if (!budget_spend(program->budget, 16 * set->count))
            return false;
        for (size_t j = 0; j < set->count; j++)
            id_list_append(boundaries, (uint32_t[]){set->items[j].first, set->items[j].last + 1}, 2);
        previous = set;
    }
    id_list_normalize(boundaries);
    return true;
}

static bool add_state(struct program *program, uint32_t state, struct dfa *dfa)
{
    struct id_list steps = {0};
    struct id_list boundaries = {0};
    struct id_list move = {0};
    interner_copy_list(&program->states, state, &steps);
    dfa_add_state(dfa, steps.count > 0 && steps.items[0] == MATCHED);
    bool ok = budget_spend(program->budget, 64) && find_boundaries(program, &steps, &boundaries);
    for (size_t i = 0; ok && i + 1 < boundaries.count; i++) {
        move.count = 0;
        for (size_t j = 0; j < steps.count; j++) {
            const struct step *step = &program->steps.items[steps.items[j]];
            if (step->set && charset_has(step->set, boundaries.items[i]))
                ARRAY_PUSH(&move, step->next);
        }
        if (move.count > 0)
            dfa_add_edge(dfa, boundaries.items[i], boundaries.items[i + 1] - 1, state_after(program, &move));
        ok = budget_spend(program->budget, 4 + 2 * steps.count);
    }
    free(steps.items);
    free(boundaries.items);
    free(move.items);
    return ok;
}

static bool determinize(struct dfa *dfa, const struct regex_tree *tree, int32_t term, bool from_start,
                        bool to_end, struct budget *budget)
{
    struct program program = {.tree = tree, .budget = budget};
    add_step(&program, (struct step){.kind = STEP_MATCH});
    uint32_t rest = add_any_text(&program, MATCHED);
    uint32_t entry = translate(&program, term, to_end ? MATCHED : rest);
    entry = from_start ? entry : add_any_text(&program, entry);

    dfa_free(dfa);
    program.visited = memory_new(2 * program.steps.count, sizeof *program.visited);
    close_over(&program, &(struct id_list){&entry, 1, 1}, true);
    bool ok = true;
    for (uint32_t state = 0; ok && state < program.states.keys.count; state++)
        ok = add_state(&program, state, dfa);

    free(program.steps.items);
    free(program.visited);
    free(program.pending.items);
    free(program.reached.items);
    free(program.state_of_move.items);
    interner_free(&program.states);
    interner_free(&program.moves);
    return ok;
}

bool regex_compile(struct dfa *dfa, const char *pattern, enum regex_extent extent, enum regex_reading reading,
                   struct budget *budget)
{
    struct regex_tree tree;
    struct dfa ahead = {0};
    bool whole = extent == REGEX_WHOLE;
    bool ok = regex_parse(&tree, pattern, extent, reading, budget) &&
              determinize(dfa, &tree, tree.root, whole, whole, budget);
    for (size_t i = 0; ok && i < tree.lookaheads.count; i++) {
        struct lookahead lookahead = tree.lookaheads.items[i];
        ok = determinize(&ahead, &tree, lookahead.term, true, false, budget) &&
             (lookahead.negative ? dfa_subtract : dfa_intersect)(dfa, &ahead, budget);
    }
    dfa_free(&ahead);
    regex_tree_free(&tree);
    return ok;
}
