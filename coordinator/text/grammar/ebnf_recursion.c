#include <stdlib.h>

#include "coordinator/text/grammar/ebnf.h"

#define MAX_LEADING_CALLS 256

enum verdict {
    UNVISITED,
    VISITING,
    READS, /* every path to the rule's end reads a byte */
    MAY_BE_EMPTY,
};

struct check {
    const struct network *network;
    struct budget *budget;
    enum verdict *verdicts; /* for each rule */
};

/* Follows the rule from its start as far as it goes without reading. */
static bool visit(struct check *check, uint32_t number, int depth)
{
    const struct rule *rule = check->network->rules.items[number];
    if (check->verdicts[number] == VISITING || depth == MAX_LEADING_CALLS)
        return FAIL(check->budget->error,
                    "the rule %.100s is left-recursive by way of another rule or an optional part, or is "
                    "reached through over %d rules; let it start with something else",
                    rule->name ? rule->name : "%ignore", MAX_LEADING_CALLS);
    if (check->verdicts[number] != UNVISITED)
        return true;
    check->verdicts[number] = VISITING;
    bool *reached = memory_new(rule->node_count, sizeof *reached);
    struct id_list pending = {0};
    ARRAY_PUSH(&pending, RULE_START);
    bool ok = budget_spend(check->budget, rule->node_count + rule->edges.count);
    while (ok && pending.count > 0) {
        const struct node *node = &rule->nodes[pending.items[--pending.count]];
        for (uint32_t i = 0; ok && i < node->edge_count; i++) {
            const struct edge *edge = &rule->edges.items[node->first_edge + i];
            ok = edge->kind != EDGE_CALL || visit(check, edge->callee, depth + 1);
            bool reads = edge->kind == EDGE_BYTES ||
                         (edge->kind == EDGE_CALL && check->verdicts[edge->callee] == READS);
            if (!reads && !reached[edge->target])
                ARRAY_PUSH(&pending, edge->target);
            reached[edge->target] |= !reads;
        }
    }
    check->verdicts[number] = reached[RULE_END] ? MAY_BE_EMPTY : READS;
    free(reached);
    free(pending.items);
    return ok;
}

bool ebnf_check_recursion(const struct network *network, struct budget *budget)
{
    struct check check = {network, budget, memory_new(network->rules.count, sizeof *check.verdicts)};
    bool ok = true;
    for (uint32_t number = 0; ok && number < network->rules.count; number++)
        ok = visit(&check, number, 0);
    free(check.verdicts);
    return ok;
}
