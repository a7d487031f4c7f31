/* Runs a network as a deterministic automaton, whose states are built lazily. A state is a set of "threads".
 * As in a regex engine, a thread is one way to read the text so far, and stands at a node of a rule. A
 * thread's "frame" is its call stack: the set of threads that continue when its rule ends. Callers of one
 * rule share a frame, so nested alternatives do not multiply. Every thread can reach the end of the reply,
 * and so can every state but the dead one. */
#pragma once

#include "coordinator/text/grammar/interner.h"
#include "coordinator/text/grammar/network.h"

enum {
    STATE_DEAD = 0
};

#define STATE_UNKNOWN UINT32_MAX

struct thread {
    uint32_t rule;
    uint32_t node;
    uint32_t count;
    uint32_t frame;
};

struct thread_list {
    struct thread *items;
    size_t count;
    size_t capacity;
};

struct machine {
    const struct network *network;
    struct interner frames;
    struct interner states;
    struct id_list next; /* [states, byte classes] the transition table */
    uint32_t start;
    int64_t credit; /* falls by one for every few nanoseconds spent on new transitions */

    struct interner seen; /* this and the rest are scratch */
    struct thread_list threads;
    ARRAY(struct call) calls;
};

/* The network must outlive the machine. `start` is STATE_UNKNOWN if it would have too many threads. */
void machine_init(struct machine *machine, const struct network *network);
void machine_free(struct machine *machine);
size_t machine_bytes(const struct machine *machine);

/* Discards all states but the start and `states`, which are renumbered in place. */
void machine_keep_only(struct machine *machine, uint32_t *states, size_t count);

uint32_t machine_discover(struct machine *machine, uint32_t state, uint8_t byte);

static inline uint32_t machine_step(struct machine *machine, uint32_t state, uint8_t byte)
{
    const struct network *network = machine->network;
    uint32_t next = machine->next.items[(size_t)state * network->class_count + network->class_of[byte]];
    return next == STATE_UNKNOWN ? machine_discover(machine, state, byte) : next;
}

/* Whether the text so far has begun a JSON value, and not ended it. */
bool machine_is_in_json(const struct machine *machine, uint32_t state);
/* Whether the innermost such value is an array whose items must differ. */
bool machine_is_in_unique_array(const struct machine *machine, uint32_t state);
bool machine_may_end(const struct machine *machine, uint32_t state);
bool machine_must_end(const struct machine *machine, uint32_t state);
