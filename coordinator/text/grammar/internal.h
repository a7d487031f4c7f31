/* What the grammar compiler and the matchers share. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "coordinator/text/grammar/grammar.h"
#include "coordinator/text/grammar/machine.h"
#include "coordinator/text/grammar/spelling.h"
#include "coordinator/text/grammar/vocabulary.h"

struct grammar {
    atomic_int references;
    const struct vocabulary *vocabulary;
    struct network network;
    int64_t work; /* the budget that compiling used, which bounds the network's size */

    /* After compilation, only the matchers' thread uses the rest. */
    struct machine machine;
    ARRAY(struct state_notes) notes; /* one for each state of the machine */
    struct id_list stored;           /* the masks that the notes refer to */
    size_t kept_bytes;               /* the machine's size after it was last emptied */
    LIST_HEAD(, grammar_matcher) matchers;
};

/* Adds rule 0, and all the rules that it calls. */
bool reply_rules_add(struct builder *builder, const struct grammar_request *request);
