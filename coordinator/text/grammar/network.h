/* A compiled grammar, as a recursive transition network: rules, each a graph whose edges read a byte, read
 * nothing, or call a rule. A rule may count some of its edges, which bounds a length without a node for each
 * count. Rule 0 is the whole reply. No rule may call itself again before a byte is read. */
#pragma once

#include "base/memory.h"
#include "coordinator/text/grammar/budget.h"

#define COUNT_UNBOUNDED UINT32_MAX

enum edge_kind {
    EDGE_BYTES,
    EDGE_EMPTY,
    EDGE_CALL,
};

struct edge {
    uint32_t source;
    uint32_t target;
    uint32_t callee;
    uint8_t kind;
    uint8_t first; /* the edge reads a byte from `first` to `last` */
    uint8_t last;
    bool counts;
};

struct node {
    uint32_t first_edge;
    uint32_t edge_count;
    uint32_t fewest; /* the fewest counted edges on a path to the end; COUNT_UNBOUNDED if there is no path */
    bool reads;      /* the node has an edge that reads a byte */
};

/* Every rule has these nodes. */
enum {
    RULE_START,
    RULE_END,
};

struct rule {
    uint32_t number;
    uint32_t least; /* with `most`, bounds the counted edges from start to end */
    uint32_t most;
    uint32_t node_count;
    ARRAY(struct edge) edges;
    char *name; /* for errors; may be NULL */
    /* For repeats.c. A rule for JSON reads a byte at its start node. */
    bool is_not_json;
    bool has_unique_items;

    /* Set by network_finish. */
    bool can_end;
    struct node *nodes;
    bool *can_end_early; /* [least, nodes] whether the end can be reached with that count so far */
};

/* The property names that a network's objects accept beside their listed ones. */
enum open_names {
    NAMES_NONE,
    NAMES_ANY,     /* any text, in each object that has such names */
    NAMES_LIMITED, /* some object limits them, or an array has unique items, so new ones may run out */
};

/* All zeros is empty. */
struct network {
    ARRAY(struct rule *) rules;
    enum open_names open_names;
    uint8_t class_of[256]; /* bytes of one class are treated alike by every edge */
    uint32_t class_count;
};

struct rule *network_add_rule(struct network *network);
void network_free(struct network *network);

uint32_t rule_add_node(struct rule *rule);
void rule_add_bytes(struct rule *rule, uint32_t source, uint8_t first, uint8_t last, uint32_t target,
                    bool counts);
void rule_add_empty(struct rule *rule, uint32_t source, uint32_t target);
void rule_add_call(struct rule *rule, uint32_t source, uint32_t callee, uint32_t target, bool counts);
/* Both add edges that read `text`, and return the new node after it. */
uint32_t rule_read(struct rule *rule, uint32_t source, const char *text);
uint32_t rule_read_optional(struct rule *rule, uint32_t source, const char *text);

/* Finds the nodes from which each rule can still end, using only the bytes in `usable`, and removes the edges
 * that lead to no end. */
bool network_finish(struct network *network, const bool usable[256], struct budget *budget);

/* Without an upper bound the count stops at `least`, so that a loop returns to the same state. */
static inline uint32_t rule_count_after(const struct rule *rule, const struct edge *edge, uint32_t count)
{
    return count + (edge->counts && (count < rule->least || rule->most != COUNT_UNBOUNDED));
}

static inline bool rule_can_end_from(const struct rule *rule, uint32_t node, uint32_t count)
{
    if (count < rule->least)
        return rule->can_end_early[(size_t)count * rule->node_count + node];
    uint32_t fewest = rule->nodes[node].fewest;
    return fewest != COUNT_UNBOUNDED && (uint64_t)count + fewest <= rule->most;
}
