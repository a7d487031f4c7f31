/* What the compiling half and the matching half share. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "coordinator/text/grammar/grammar.h"
#include "coordinator/text/grammar/machine.h"
#include "coordinator/text/grammar/vocabulary.h"

struct grammar {
    atomic_int references;
    const struct vocabulary *vocabulary;
    struct network network;
    int64_t work; /* that compiling took, which bounds the network's size */

    /* Once compiled, these belong to the matchers' thread. */
    struct machine machine;
    ARRAY(struct state_notes) notes; /* for each state */
    struct id_list stored;           /* the notes' masks */
    size_t kept_bytes;               /* of the machine, when it was last emptied */
    LIST_HEAD(, grammar_matcher) matchers;
};

/* Adds rule 0, and all that it calls. */
bool reply_rules_add(struct network *network, const struct grammar_request *request,
                     const struct vocabulary *vocabulary, struct budget *budget);
