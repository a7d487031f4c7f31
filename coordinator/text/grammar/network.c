#include "coordinator/text/grammar/network.h"

#include <stdlib.h>
#include <string.h>

#include "coordinator/text/grammar/interner.h"

struct rule *network_add_rule(struct network *network)
{
    struct rule *rule = memory_new(1, sizeof *rule);
    *rule = (struct rule){.number = (uint32_t)network->rules.count, .most = COUNT_UNBOUNDED, .node_count = 2};
    ARRAY_PUSH(&network->rules, rule);
    return rule;
}

void network_free(struct network *network)
{
    for (size_t i = 0; i < network->rules.count; i++) {
        struct rule *rule = network->rules.items[i];
        free(rule->edges.items);
        free(rule->name);
        free(rule->nodes);
        free(rule->can_end_early);
        free(rule);
    }
    free(network->rules.items);
}

uint32_t rule_add_node(struct rule *rule)
{
    return rule->node_count++;
}

void rule_add_bytes(struct rule *rule, uint32_t source, uint8_t first, uint8_t last, uint32_t target,
                    bool counts)
{
    struct edge *previous = rule->edges.count ? &rule->edges.items[rule->edges.count - 1] : NULL;
    if (previous && previous->kind == EDGE_BYTES && previous->source == source &&
        previous->target == target && previous->counts == counts && previous->last + 1 == first)
        previous->last = last;
    else
        ARRAY_PUSH(&rule->edges, (struct edge){source, target, 0, EDGE_BYTES, first, last, counts});
}

void rule_add_empty(struct rule *rule, uint32_t source, uint32_t target)
{
    ARRAY_PUSH(&rule->edges, (struct edge){.source = source, .target = target, .kind = EDGE_EMPTY});
}

void rule_add_call(struct rule *rule, uint32_t source, uint32_t callee, uint32_t target, bool counts)
{
    ARRAY_PUSH(&rule->edges, (struct edge){source, target, callee, EDGE_CALL, .counts = counts});
}

uint32_t rule_read(struct rule *rule, uint32_t source, const char *text)
{
    for (; *text; text++) {
        uint32_t target = rule_add_node(rule);
        rule_add_bytes(rule, source, (uint8_t)*text, (uint8_t)*text, target, false);
        source = target;
    }
    return source;
}

uint32_t rule_read_optional(struct rule *rule, uint32_t source, const char *text)
{
    uint32_t target = rule_read(rule, source, text);
    rule_add_empty(rule, source, target);
    return target;
}

struct analysis {
    const struct network *network;
    uint16_t usable_below[257]; /* the number of usable bytes below each value */
    struct budget *budget;
};

static bool is_usable(const struct analysis *analysis, const struct edge *edge)
{
    if (edge->kind == EDGE_CALL)
        return analysis->network->rules.items[edge->callee]->can_end;
    return edge->kind == EDGE_EMPTY ||
           analysis->usable_below[edge->last + 1] > analysis->usable_below[edge->first];
}

/* A rule's usable edges, as a linked list for each target. A link is an edge's index plus one. */
struct arrivals {
    const struct rule *rule;
    uint32_t *first; /* [nodes] */
    uint32_t *next;  /* [edges] */
};

/* Walks backwards from `nodes` along uncounted edges, and stops at nodes that are already marked. Afterwards
 * `nodes` lists those that this call has marked. Where a counted edge leads to one of them, its source is
 * appended to `counted`. */
static void spread_back(const struct arrivals *arrivals, struct id_list *nodes, bool *marked,
                        struct id_list *counted)
{
    size_t kept = 0;
    for (size_t i = 0; i < nodes->count; i++) {
        uint32_t node = nodes->items[i];
        if (marked[node])
            continue;
        marked[node] = true;
        nodes->items[kept++] = node;
        for (uint32_t link = arrivals->first[node]; link; link = arrivals->next[link - 1]) {
            const struct edge *edge = &arrivals->rule->edges.items[link - 1];
            ARRAY_PUSH(edge->counts ? counted : nodes, edge->source);
        }
    }
    nodes->count = kept;
}

static void advance(struct id_list *level, struct id_list *next)
{
    struct id_list spent = *level;
    *level = *next;
    *next = spent;
    next->count = 0;
}

static void measure(struct rule *rule, const struct arrivals *arrivals)
{
    struct id_list level = {0};
    struct id_list next = {0};
    bool *marked = memory_new(rule->node_count, sizeof *marked);
    for (uint32_t node = 0; node < rule->node_count; node++)
        rule->nodes[node].fewest = COUNT_UNBOUNDED;
    ARRAY_PUSH(&level, RULE_END);
    for (uint32_t fewest = 0; level.count > 0; fewest++, advance(&level, &next)) {
        spread_back(arrivals, &level, marked, &next);
        for (size_t i = 0; i < level.count; i++)
            rule->nodes[level.items[i]].fewest = fewest;
    }

    for (uint32_t node = 0; rule->least > 0 && node < rule->node_count; node++)
        for (uint32_t link = arrivals->first[node]; link; link = arrivals->next[link - 1])
            if (rule->edges.items[link - 1].counts && rule_can_end_from(rule, node, rule->least))
                ARRAY_PUSH(&level, rule->edges.items[link - 1].source);
    for (size_t count = rule->least; count-- > 0; advance(&level, &next))
        spread_back(arrivals, &level, rule->can_end_early + count * rule->node_count, &next);
    free(marked);
    free(level.items);
    free(next.items);
}

static bool analyze(const struct analysis *analysis, struct rule *rule)
{
    if (!budget_spend(analysis->budget, (rule->edges.count + rule->node_count) * (8 + (size_t)rule->least)))
        return false;
    struct arrivals arrivals = {rule, memory_new(rule->node_count, sizeof(uint32_t)),
                                memory_new(rule->edges.count, sizeof(uint32_t))};
    for (uint32_t i = 0; i < rule->edges.count; i++)
        if (is_usable(analysis, &rule->edges.items[i])) {
            arrivals.next[i] = arrivals.first[rule->edges.items[i].target];
            arrivals.first[rule->edges.items[i].target] = i + 1;
        }
    free(rule->nodes);
    free(rule->can_end_early);
    rule->nodes = memory_new(rule->node_count, sizeof *rule->nodes);
    rule->can_end_early = memory_new((size_t)rule->least * rule->node_count, sizeof(bool));
    measure(rule, &arrivals);
    rule->can_end = rule_can_end_from(rule, RULE_START, 0);
    free(arrivals.first);
    free(arrivals.next);
    return true;
}

/* Finds the rules that can end. A rule counts as unable to end until a path shows otherwise, which is correct
 * for a recursion with no way out. The rules are visited from last to first, since callees tend to come after
 * their callers. */
static bool analyze_all(const struct analysis *analysis)
{
    const struct network *network = analysis->network;
    size_t *known_usable = memory_new(network->rules.count, sizeof *known_usable);
    bool ok = true;
    for (bool changed = true; ok && changed;) {
        changed = false;
        for (size_t number = network->rules.count; ok && number-- > 0;) {
            struct rule *rule = network->rules.items[number];
            size_t usable = 0;
            for (size_t i = 0; i < rule->edges.count; i++)
                usable += is_usable(analysis, &rule->edges.items[i]);
            bool could_end = rule->can_end;
            ok = budget_spend(analysis->budget, 1 + rule->edges.count) &&
                 ((rule->nodes && usable == known_usable[number]) || analyze(analysis, rule));
            known_usable[number] = usable;
            changed |= rule->can_end != could_end;
        }
    }
    free(known_usable);
    return ok;
}

/* Keeps the edges from which the end can be reached, sorted by source. */
static void index_edges(const struct analysis *analysis, struct rule *rule)
{
    size_t kept = 0;
    for (size_t i = 0; i < rule->edges.count; i++) {
        struct edge edge = rule->edges.items[i];
        if (is_usable(analysis, &edge) && rule->nodes[edge.target].fewest != COUNT_UNBOUNDED) {
            rule->edges.items[kept++] = edge;
            rule->nodes[edge.source].edge_count++;
            rule->nodes[edge.source].reads |= edge.kind == EDGE_BYTES;
        }
    }
    for (uint32_t node = 0, end = 0; node < rule->node_count; node++)
        rule->nodes[node].first_edge = end += rule->nodes[node].edge_count;
    struct edge *sorted = memory_new(kept, sizeof *sorted);
    for (size_t i = 0; i < kept; i++)
        sorted[--rule->nodes[rule->edges.items[i].source].first_edge] = rule->edges.items[i];
    free(rule->edges.items);
    rule->edges.items = sorted;
    rule->edges.count = rule->edges.capacity = kept;
}

bool network_finish(struct network *network, const bool usable[256], struct budget *budget)
{
    struct analysis analysis = {.network = network, .budget = budget};
    for (int byte = 0; byte < 256; byte++)
        analysis.usable_below[byte + 1] = analysis.usable_below[byte] + usable[byte];
    if (!analyze_all(&analysis))
        return false;

    bool starts_class[257] = {true};
    for (size_t number = 0; number < network->rules.count; number++) {
        struct rule *rule = network->rules.items[number];
        index_edges(&analysis, rule);
        for (const struct edge *edge = rule->edges.items; edge < rule->edges.items + rule->edges.count;
             edge++)
            if (edge->kind == EDGE_BYTES)
                starts_class[edge->first] = starts_class[edge->last + 1] = true;
    }
    for (int byte = 0; byte < 256; byte++) {
        network->class_count += starts_class[byte];
        network->class_of[byte] = (uint8_t)(network->class_count - 1);
    }
    return true;
}
