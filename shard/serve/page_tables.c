#include "shard/serve/page_tables.h"

#include <stdlib.h>
#include <string.h>

/* Which entries a slot's page tables hold: for each group, those from `first[group]` up to `end`. Entry
 * `first[group]` is stored at index 0. */
struct extent {
    int32_t first[MAX_CACHE_GROUPS];
    int32_t end;
};

struct page_tables {
    struct cache_groups groups;
    int32_t team_place;
    int32_t page_count;                 /* of the pool; an encoder has none */
    int32_t capacity[MAX_CACHE_GROUPS]; /* of each table of a group */
    size_t slot_pages;                  /* the capacity of all tables of a slot */
    struct extent *extents;             /* [slots] */
    int32_t *held;                      /* [slots, groups, the group's tables, its capacity] */

    int32_t *pages; /* `pages`, `kv_rows` and `page_shifts` are as in `struct batch` */
    int32_t *kv_rows;
    int32_t *page_shifts;
};

struct page_tables *page_tables_create(int32_t slots, const struct link_ready *limits)
{
    struct page_tables *tables = memory_new(1, sizeof *tables);
    tables->groups = limits->groups;
    tables->page_count = limits->kv_pages;
    tables->team_place = limits->team_place;
    for (int32_t group = 0; group < limits->groups.count; group++) {
        tables->capacity[group] =
            cache_group_most_blocks(&limits->groups.items[group], limits->max_context, limits->max_rows);
        tables->slot_pages += (size_t)limits->groups.items[group].tables * tables->capacity[group];
    }
    tables->extents = memory_new((size_t)slots, sizeof *tables->extents);
    /* Only the used parts of these arrays become resident. */
    tables->held = memory_new((size_t)slots * tables->slot_pages, sizeof(int32_t));
    tables->pages = memory_new((size_t)slots * tables->slot_pages, sizeof(int32_t));
    size_t count = (size_t)cache_groups_tables(&limits->groups);
    tables->kv_rows = memory_new(count * (size_t)limits->max_rows, sizeof(int32_t));
    if (count > 1)
        tables->page_shifts = memory_new(count * (size_t)limits->max_rows, sizeof(int32_t));
    return tables;
}

void page_tables_destroy(struct page_tables *tables)
{
    free(tables->extents);
    free(tables->held);
    free(tables->pages);
    free(tables->kv_rows);
    free(tables->page_shifts);
    free(tables);
}

void page_tables_clear(struct page_tables *tables, int32_t slot)
{
    tables->extents[slot] = (struct extent){0};
}

struct held_pages page_tables_of_drafter(const struct page_tables *tables, int32_t slot)
{
    int32_t group = cache_groups_drafter_group(&tables->groups);
    const int32_t *held = tables->held + (size_t)slot * tables->slot_pages;
    for (int32_t earlier = 0; earlier < group; earlier++)
        held += (size_t)tables->groups.items[earlier].tables * tables->capacity[earlier];
    const struct extent *extent = &tables->extents[slot];
    return (struct held_pages){held, tables->capacity[group], extent->first[group], extent->end};
}

/* Drops the pages behind the run's window, and appends the run's new pages. `*taken` counts the entries of
 * `plan->pages` that have been consumed. */
static void update_slot(struct page_tables *tables, const struct plan_run *run, const struct plan *plan,
                        size_t *taken)
{
    struct extent *extent = &tables->extents[run->slot];
    CHECK(run->kept_blocks >= 0 && run->kept_blocks <= extent->end && run->new_blocks >= 0);
    int32_t team = cache_groups_team(&tables->groups);
    int32_t end = extent->end = run->kept_blocks + run->new_blocks;
    int32_t *held = tables->held + (size_t)run->slot * tables->slot_pages;
    for (int32_t group = 0; group < tables->groups.count; group++) {
        size_t count = (size_t)tables->groups.items[group].tables;
        size_t capacity = (size_t)tables->capacity[group];
        int32_t first = cache_group_first_block(&tables->groups.items[group], run->first_position);
        int32_t dropped = first - extent->first[group];
        int32_t kept = MAX(run->kept_blocks - first, 0);
        CHECK(dropped >= 0 && end - first <= tables->capacity[group]);
        extent->first[group] = first;
        for (size_t table = 0; dropped > 0 && kept > 0 && table < count; table++)
            memmove(held + table * capacity, held + table * capacity + dropped, (size_t)kept * sizeof *held);
        for (int32_t entry = kept; entry < end - first; entry++) {
            /* A block has the pages of one member, or else those of each member in turn. */
            size_t members = (size_t)(team / cache_groups_spread(&tables->groups, group));
            CHECK(members * count <= plan->pages.count - *taken);
            const int32_t *pages = plan->pages.items + *taken + tables->team_place % members * count;
            for (size_t table = 0; table < count; table++)
                held[table * capacity + (size_t)entry] =
                    pages[table] % team == tables->team_place ? pages[table] / team : -1;
            *taken += members * count;
        }
        held += count * capacity;
    }
}

static void add_run(struct page_tables *tables, int32_t slot, struct batch_run *run, struct batch *batch)
{
    const struct extent *extent = &tables->extents[slot];
    int32_t end = DIVIDE_UP(run->first_position + run->row_count, KV_PAGE_TOKENS);
    CHECK(end <= extent->end);
    const int32_t *held = tables->held + (size_t)slot * tables->slot_pages;
    size_t start = (size_t)run->first_row; /* of the run's rows, for the table in turn */
    for (int32_t group = 0; group < tables->groups.count; group++) {
        int32_t first = extent->first[group];
        for (int32_t table = 0; table < tables->groups.items[group].tables; table++) {
            int32_t first_page = batch->page_count - first;
            if (start == (size_t)run->first_row)
                run->first_page = first_page;
            memcpy(tables->pages + batch->page_count, held, (size_t)(end - first) * sizeof *held);
            batch->page_count += end - first;
            for (int32_t row = 0, position = run->first_position; row < run->row_count; row++, position++) {
                int32_t page = held[position / KV_PAGE_TOKENS - first];
                tables->kv_rows[start + row] =
                    page < 0 ? -1 : page * KV_PAGE_TOKENS + position % KV_PAGE_TOKENS;
                if (tables->page_shifts)
                    tables->page_shifts[start + row] = first_page - run->first_page;
            }
            held += tables->capacity[group];
            start += (size_t)batch->row_count;
        }
    }
}

static void check_page(const struct page_tables *tables, int32_t page)
{
    CHECK(page >= 0 && page < tables->page_count * cache_groups_team(&tables->groups));
}

void page_tables_apply(struct page_tables *tables, const struct plan *plan, struct batch_run *runs,
                       struct batch *batch)
{
    for (size_t i = 0; i < plan->pages.count; i++)
        check_page(tables, plan->pages.items[i]);
    for (size_t i = 0; i < plan->copies.count; i++) {
        check_page(tables, plan->copies.items[i].source);
        check_page(tables, plan->copies.items[i].target);
    }
    batch->pages = tables->pages;
    batch->kv_rows = tables->kv_rows;
    batch->page_shifts = tables->page_shifts;
    size_t taken = 0;
    for (size_t i = 0; tables->page_count > 0 && i < plan->runs.count; i++) {
        update_slot(tables, &plan->runs.items[i], plan, &taken);
        add_run(tables, plan->runs.items[i].slot, &runs[i], batch);
    }
    CHECK(taken == plan->pages.count);
}
