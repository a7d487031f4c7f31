/* A shard's copy of the running sequences' page tables, and the arrays of a batch that are made from them. */
#pragma once

#include "comm/link/plan.h"
#include "kernels/ops.h"

struct page_tables;

struct page_tables *page_tables_create(int32_t slots, const struct link_ready *limits);
void page_tables_destroy(struct page_tables *tables);

/* For a slot that gets a new sequence. */
void page_tables_clear(struct page_tables *tables, int32_t slot);

/* A slot's page tables of one group. Each has the entries from `first` up to `end`. */
struct held_pages {
    const int32_t *pages; /* [the group's tables, capacity] */
    int32_t capacity;
    int32_t first;
    int32_t end;
};

struct held_pages page_tables_of_drafter(const struct page_tables *tables, int32_t slot);

/* Takes the plan's new pages. `batch` has the plan's rows and `runs` its runs, which the caller has checked.
 * Fills in each run's `first_page`, and the batch's `pages`, `page_count`, `kv_rows` and `page_shifts`. A
 * plan that breaks a limit aborts. */
void page_tables_apply(struct page_tables *tables, const struct plan *plan, struct batch_run *runs,
                       struct batch *batch);
