#include "coordinator/text/grammar/machine.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

/* The frame of rule 0, which has no caller to return to. */
#define OUTERMOST 0
/* A thread with this rule number means that the text so far is a complete reply. It sorts after all other
 * threads. */
#define FINISHED UINT32_MAX

#define WORK_PER_THREAD 24
/* Rules that may be empty can multiply the threads of one state without limit. */
#define MAX_NESTED_THREADS 100000

struct call {
    uint32_t callee;
    struct thread after;
};

static int compare_threads(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(struct thread));
}

static int compare_calls(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(struct call));
}

static const struct thread *threads_of(const struct interner *sets, uint32_t number, size_t *count)
{
    const struct thread *threads = interner_key(sets, number, count);
    *count /= sizeof *threads;
    return threads;
}

/* Interns the set in `threads`, empties `threads`, and returns the set's number. */
static uint32_t add_set(struct interner *sets, struct thread_list *threads)
{
    if (threads->count > 1)
        qsort(threads->items, threads->count, sizeof *threads->items, compare_threads);
    size_t size = threads->count * sizeof *threads->items;
    threads->count = 0;
    return interner_add(sets, threads->items, size);
}

static uint32_t add_state(struct machine *machine)
{
    uint32_t state = add_set(&machine->states, &machine->threads);
    size_t classes = machine->network->class_count;
    if (state * classes == machine->next.count) {
        ARRAY_RESERVE(&machine->next, machine->next.count + classes);
        memset(machine->next.items + machine->next.count, 0xFF, classes * sizeof *machine->next.items);
        machine->next.count += classes;
        machine->credit -= (int64_t)classes;
    }
    return state;
}

static void visit(struct machine *machine, struct thread thread)
{
    interner_add(&machine->seen, &thread, sizeof thread);
    machine->credit -= WORK_PER_THREAD;
}

/* Follows the thread's edges for `byte`; or, if that is -1, those that read nothing. */
static void follow_edges(struct machine *machine, struct thread thread, int byte)
{
    const struct rule *rule = machine->network->rules.items[thread.rule];
    const struct node *node = &rule->nodes[thread.node];
    machine->credit -= 2 + node->edge_count;
    for (uint32_t i = 0; i < node->edge_count; i++) {
        const struct edge *edge = &rule->edges.items[node->first_edge + i];
        if (edge->kind == EDGE_BYTES ? byte < edge->first || byte > edge->last : byte >= 0)
            continue;
        struct thread after = {thread.rule, edge->target, rule_count_after(rule, edge, thread.count),
                               thread.frame};
        if (!rule_can_end_from(rule, after.node, after.count))
            continue;
        if (edge->kind == EDGE_CALL)
            ARRAY_PUSH(&machine->calls, (struct call){edge->callee, after});
        else
            visit(machine, after);
    }
}

static void leave_rule(struct machine *machine, uint32_t frame)
{
    size_t count;
    const struct thread *callers = threads_of(&machine->frames, frame, &count);
    for (size_t i = 0; i < count; i++)
        visit(machine, callers[i]);
    if (frame == OUTERMOST)
        visit(machine, (struct thread){.rule = FINISHED});
}

static void enter_rules(struct machine *machine)
{
    struct call *calls = machine->calls.items;
    if (machine->calls.count > 1)
        qsort(calls, machine->calls.count, sizeof *calls, compare_calls);
    for (size_t i = 0; i < machine->calls.count; i++) {
        bool last = i + 1 == machine->calls.count;
        if (last || compare_calls(&calls[i], &calls[i + 1]) != 0)
            ARRAY_PUSH(&machine->threads, calls[i].after);
        if (last || calls[i].callee != calls[i + 1].callee)
            visit(machine, (struct thread){calls[i].callee, RULE_START, 0,
                                           add_set(&machine->frames, &machine->threads)});
    }
    machine->credit -= WORK_PER_THREAD * (int64_t)machine->calls.count;
    machine->calls.count = 0;
}

static struct thread seen_thread(const struct machine *machine, uint32_t number)
{
    size_t count;
    return *threads_of(&machine->seen, number, &count);
}

/* Visits all that the visited threads reach without reading. A rule that is entered may start with calls of
 * its own, which are entered in the next round. Returns false if there are too many. */
static bool spread(struct machine *machine)
{
    size_t limit = SIZE_MAX;
    for (uint32_t i = 0; i < machine->seen.keys.count;) {
        if (machine->seen.keys.count + machine->calls.count > limit)
            return false;
        struct thread thread = seen_thread(machine, i++);
        if (thread.rule != FINISHED && thread.node == RULE_END)
            leave_rule(machine, thread.frame);
        else if (thread.rule != FINISHED)
            follow_edges(machine, thread, -1);
        if (i == machine->seen.keys.count) {
            enter_rules(machine);
            limit = MIN(limit, machine->seen.keys.count + MAX_NESTED_THREADS);
        }
    }
    return true;
}

/* Returns the state made of the visited threads and all that they reach without reading. If those are too
 * many, it returns STATE_UNKNOWN, and the machine has no credit left. */
static uint32_t settle(struct machine *machine)
{
    if (!spread(machine)) {
        interner_clear(&machine->seen);
        machine->calls.count = 0;
        machine->credit = MIN(machine->credit, -1);
        return STATE_UNKNOWN;
    }
    for (uint32_t i = 0; i < machine->seen.keys.count; i++) {
        struct thread thread = seen_thread(machine, i);
        if (thread.rule == FINISHED || machine->network->rules.items[thread.rule]->nodes[thread.node].reads)
            ARRAY_PUSH(&machine->threads, thread);
    }
    interner_clear(&machine->seen);
    return add_state(machine);
}

uint32_t machine_discover(struct machine *machine, uint32_t state, uint8_t byte)
{
    size_t count;
    const struct thread *threads = threads_of(&machine->states, state, &count);
    for (size_t i = 0; i < count && threads[i].rule != FINISHED; i++)
        follow_edges(machine, threads[i], byte);
    uint32_t next = machine->seen.keys.count > 0 ? settle(machine) : STATE_DEAD;
    const struct network *network = machine->network;
    machine->next.items[(size_t)state * network->class_count + network->class_of[byte]] = next;
    return next == STATE_UNKNOWN ? STATE_DEAD : next;
}

void machine_init(struct machine *machine, const struct network *network)
{
    *machine = (struct machine){.network = network};
    add_set(&machine->frames, &machine->threads);
    add_state(machine);
    visit(machine, (struct thread){0, RULE_START, 0, OUTERMOST});
    machine->start = settle(machine);
}

void machine_free(struct machine *machine)
{
    interner_free(&machine->frames);
    interner_free(&machine->states);
    interner_free(&machine->seen);
    free(machine->next.items);
    free(machine->threads.items);
    free(machine->calls.items);
}

size_t machine_bytes(const struct machine *machine)
{
    return interner_bytes(&machine->frames) + interner_bytes(&machine->states) +
           machine->next.count * sizeof *machine->next.items;
}

static void mark_frames(const struct interner *sets, uint32_t number, uint32_t *frames)
{
    size_t count;
    const struct thread *threads = threads_of(sets, number, &count);
    for (size_t i = 0; i < count; i++)
        frames[threads[i].frame] = 1;
}

static void copy_threads(const struct interner *sets, uint32_t number, const uint32_t *frames,
                         struct thread_list *out)
{
    size_t count;
    const struct thread *threads = threads_of(sets, number, &count);
    for (size_t i = 0; i < count; i++) {
        ARRAY_PUSH(out, threads[i]);
        out->items[i].frame = frames[threads[i].frame];
    }
}

/* A frame refers only to earlier frames, so a backward pass finds those in use, and a forward pass copies
 * them. */
void machine_keep_only(struct machine *machine, uint32_t *states, size_t count)
{
    struct machine old = *machine;
    machine_init(machine, old.network);
    uint32_t frame_count = (uint32_t)old.frames.keys.count;
    uint32_t *frames = memory_new(frame_count, sizeof *frames); /* a mark, and then the new number */
    for (size_t i = 0; i < count; i++)
        mark_frames(&old.states, states[i], frames);
    for (uint32_t frame = frame_count; frame-- > 0;)
        if (frames[frame])
            mark_frames(&old.frames, frame, frames);
    for (uint32_t frame = 0; frame < frame_count; frame++)
        if (frames[frame]) {
            copy_threads(&old.frames, frame, frames, &machine->threads);
            frames[frame] = add_set(&machine->frames, &machine->threads);
        }
    for (size_t i = 0; i < count; i++) {
        copy_threads(&old.states, states[i], frames, &machine->threads);
        states[i] = add_state(machine);
    }
    free(frames);
    machine_free(&old);
}

static bool is_json(const struct rule *rule)
{
    return !rule->is_not_json;
}

static bool has_unique_items(const struct rule *rule)
{
    return rule->has_unique_items;
}

/* A thread at its rule's start has read nothing yet, so its callers decide. A rule that is not JSON has no
 * caller that is. */
static bool has_begun(const struct machine *machine, const struct interner *sets, uint32_t number,
                      bool (*is_of_kind)(const struct rule *))
{
    size_t count;
    const struct thread *threads = threads_of(sets, number, &count);
    for (size_t i = 0; i < count; i++) {
        if (threads[i].frame == OUTERMOST)
            continue;
        const struct rule *rule = machine->network->rules.items[threads[i].rule];
        if (is_json(rule) && (threads[i].node != RULE_START
                                  ? is_of_kind(rule)
                                  : has_begun(machine, &machine->frames, threads[i].frame, is_of_kind)))
            return true;
    }
    return false;
}

bool machine_is_in_json(const struct machine *machine, uint32_t state)
{
    return has_begun(machine, &machine->states, state, is_json);
}

bool machine_is_in_unique_array(const struct machine *machine, uint32_t state)
{
    return has_begun(machine, &machine->states, state, has_unique_items);
}

bool machine_may_end(const struct machine *machine, uint32_t state)
{
    size_t count;
    const struct thread *threads = threads_of(&machine->states, state, &count);
    return count > 0 && threads[count - 1].rule == FINISHED;
}

bool machine_must_end(const struct machine *machine, uint32_t state)
{
    size_t count;
    const struct thread *threads = threads_of(&machine->states, state, &count);
    for (size_t i = 0; i < count && threads[i].rule != FINISHED; i++) {
        const struct rule *rule = machine->network->rules.items[threads[i].rule];
        const struct node *node = &rule->nodes[threads[i].node];
        for (uint32_t j = 0; j < node->edge_count; j++) {
            const struct edge *edge = &rule->edges.items[node->first_edge + j];
            if (edge->kind == EDGE_BYTES &&
                rule_can_end_from(rule, edge->target, rule_count_after(rule, edge, threads[i].count)))
                return false;
        }
    }
    return count > 0;
}
