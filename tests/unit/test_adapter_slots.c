/* How the scheduler shares adapter slots, against shards that know only what lies in each slot. */
#include "tests/unit/shard_model.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    SEQUENCES = 200,
    MAX_ADAPTER_SLOTS = 4,
};

struct world {
    struct scheduler *scheduler;
    struct sequence sequences[SEQUENCES];
    int arrived;
    int live;
    uint64_t resident[MAX_ADAPTER_SLOTS]; /* 0 while it is being loaded */
    ARRAY(struct adapter_load) loading;
    int loads;
};

static void open_world(struct world *world, int32_t adapter_slots, int32_t pages)
{
    *world = (struct world){.scheduler =
                                scheduler_create((struct scheduler_limits){.slots = MAX_SLOTS,
                                                                           .rows = 64,
                                                                           .pages = pages,
                                                                           .groups = cache_groups_plain(),
                                                                           .stages = 1,
                                                                           .steps_in_flight = 1,
                                                                           .prefix_caching = true,
                                                                           .adapter_slots = adapter_slots})};
}

static uint64_t key_of(int adapter)
{
    return adapter ? random_at(0, (uint64_t)adapter) : 0;
}

/* All prompts are the same. */
static struct sequence *arrive(struct world *world, int adapter, int32_t length, int32_t new_tokens)
{
    static const int32_t prompt[CONTEXT];
    struct sequence *sequence = &world->sequences[world->arrived++];
    *sequence = (struct sequence){.owner = world,
                                  .request.prompt = prompt,
                                  .request.prompt_length = length,
                                  .request.max_length = length + new_tokens,
                                  .request.adapter = key_of(adapter)};
    scheduler_add(world->scheduler, sequence);
    world->live++;
    return sequence;
}

static void leave(struct sequence *sequence)
{
    struct world *world = sequence->owner;
    scheduler_remove(world->scheduler, sequence);
    free(sequence->progress.output.items);
    sequence->owner = NULL;
    world->live--;
}

static void on_token(struct sequence *sequence, const struct sample *sample)
{
    (void)sample;
    if (sequence_token_count(sequence) == sequence->request.max_length)
        leave(sequence);
}

static void end_load(struct world *world, bool succeeds)
{
    struct adapter_load load = world->loading.items[--world->loading.count];
    scheduler_end_load(world->scheduler, load.slot, succeeds);
    world->resident[load.slot] = succeeds ? load.adapter : 0;
    for (struct sequence *each = world->sequences; each < world->sequences + world->arrived; each++)
        if (!succeeds && each->owner && each->request.adapter == load.adapter)
            leave(each);
}

/* Starts loads, and runs one plan. Every running sequence must have its own adapter in its slot. */
static void step(struct world *world)
{
    for (struct adapter_load load; scheduler_next_load(world->scheduler, &load); world->loads++) {
        world->resident[load.slot] = 0;
        ARRAY_PUSH(&world->loading, load);
    }
    const struct plan *plan = scheduler_plan(world->scheduler);
    for (const struct sequence *each = world->sequences; each < world->sequences + world->arrived; each++) {
        if (!each->owner || each->placement.slot < 0)
            continue;
        assert_int_equal(each->placement.adapter_slot ? world->resident[each->placement.adapter_slot - 1] : 0,
                         each->request.adapter);
        for (size_t i = 0; plan && i < plan->admissions.count; i++)
            assert_true(plan->admissions.items[i].slot != each->placement.slot ||
                        plan->admissions.items[i].adapter == each->placement.adapter_slot);
    }
    static const struct sample samples[MAX_SLOTS];
    if (plan)
        scheduler_complete(world->scheduler, samples, on_token);
}

static void step_and_load(struct world *world)
{
    step(world);
    while (world->loading.count > 0)
        end_load(world, true);
}

static void drain(struct world *world)
{
    for (int steps = 0; world->live > 0; steps++) {
        assert_true(steps < SEQUENCES * CONTEXT);
        step_and_load(world);
    }
}

static void close_world(struct world *world)
{
    drain(world);
    scheduler_destroy(world->scheduler);
    free(world->loading.items);
}

UNIT_TEST(random_loads_run_each_sequence_with_its_own_adapter)
{
    uint64_t preemptions = 0;
    int loads = 0;
    for (uint64_t seed = 0; seed < 40; seed++) {
        struct dice dice = {.seed = random_at(1, seed)};
        struct world world;
        open_world(&world, 1 + (int32_t)(seed % MAX_ADAPTER_SLOTS), seed % 3 ? 7 : MAX_PAGES);
        while (world.arrived < SEQUENCES) {
            int32_t action = pick(&dice, 0, 19);
            struct sequence *any = &world.sequences[pick(&dice, 0, world.arrived)];
            if (action < 3) {
                int32_t adapter = pick(&dice, 0, 6);
                int32_t length = pick(&dice, 1, 50);
                arrive(&world, adapter, length, pick(&dice, 1, 40));
            } else if (action == 3 && any->owner) {
                leave(any);
            } else if (action < 8 && world.loading.count > 0) {
                end_load(&world, pick(&dice, 0, 9) > 0);
            } else {
                step(&world);
            }
        }
        drain(&world);
        preemptions += scheduler_counts(world.scheduler).preemptions;
        loads += world.loads;
        close_world(&world);
    }
    assert_true(preemptions > 100 && loads > 1000);
}

UNIT_TEST(others_pass_a_sequence_whose_adapter_is_loading)
{
    struct world world;
    open_world(&world, 2, MAX_PAGES);
    arrive(&world, 1, 2, 1);
    drain(&world);
    const struct sequence *waiter = arrive(&world, 2, 2, 1);
    arrive(&world, 1, 2, 3);
    arrive(&world, 0, 2, 3);
    for (int i = 0; i < 3; i++)
        step(&world);
    assert_true(world.live == 1 && waiter->owner);
    close_world(&world);
}

UNIT_TEST(the_least_recently_used_adapter_goes_and_keeps_its_own_pages)
{
    static const int adapters[] = {1, 2, 3, 1, 4, 1, 3, 2, 0};
    static const int loads[] = {1, 2, 3, 3, 4, 4, 4, 5, 5};
    static const bool hits[] = {false, false, false, true, false, true, true, true, false};
    struct world world;
    open_world(&world, 3, MAX_PAGES);
    for (size_t i = 0; i < COUNT_OF(adapters); i++) {
        const struct sequence *sequence = arrive(&world, adapters[i], KV_PAGE_TOKENS + 1, 1);
        drain(&world);
        assert_int_equal(world.loads, loads[i]);
        assert_int_equal(sequence->progress.cached_tokens, hits[i] ? KV_PAGE_TOKENS : 0);
    }
    close_world(&world);
}

UNIT_TEST(steady_traffic_on_every_slot_starves_nobody_and_only_one_slot_pauses)
{
    const int32_t length = 4;
    struct world world;
    open_world(&world, 2, MAX_PAGES);
    const struct sequence *waiter = NULL;
    for (int steps = 0; steps < 10 + length + 2; steps++) {
        waiter = steps == 10 ? arrive(&world, 3, 1, 1) : waiter;
        const struct sequence *first = arrive(&world, 1, 1, length - 1);
        const struct sequence *second = arrive(&world, 2, 1, length - 1);
        step_and_load(&world);
        assert_true(steps < 5 || world.loads > 2 || first->progress.was_admitted ||
                    second->progress.was_admitted);
    }
    assert_null(waiter->owner);
    close_world(&world);
}

UNIT_TEST(a_beam_that_branches_off_enters_the_closed_slot_that_its_sibling_holds)
{
    struct world world;
    open_world(&world, 1, MAX_PAGES);
    struct sequence *beam = arrive(&world, 1, 2, 9);
    beam->request.steering = STEER_TOKENS;
    while (!beam->progress.is_parked)
        step_and_load(&world);
    arrive(&world, 2, 2, 1);
    struct sequence *branch = arrive(&world, 1, 2, 2);
    scheduler_remove(world.scheduler, branch);
    ARRAY_PUSH(&branch->progress.output, 0);
    scheduler_add(world.scheduler, branch);
    step(&world);
    assert_null(branch->owner);
    leave(beam);
    close_world(&world);
}

/* All but the ends of the queue are made unreadable, so a step that walked it would crash. */
UNIT_TEST(a_step_does_not_walk_a_queue_that_waits_on_adapters)
{
    enum {
        WAITERS = 4096
    };
    struct world world;
    open_world(&world, 1, MAX_PAGES);
    const struct sequence *user = arrive(&world, 1, 2, 50);
    while (!user->progress.was_admitted)
        step_and_load(&world);
    size_t bytes = WAITERS * sizeof(struct sequence);
    struct sequence *waiters = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < WAITERS; i++) {
        waiters[i] = (struct sequence){.request.prompt = user->request.prompt,
                                       .request.prompt_length = 2,
                                       .request.max_length = 3,
                                       .request.adapter = key_of(3 - i % 3)};
        scheduler_add(world.scheduler, &waiters[i]);
    }
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    assert_int_equal(mprotect((char *)waiters + page, bytes - 2 * page, PROT_NONE), 0);
    const struct sequence *passer = arrive(&world, 0, 2, 5);
    for (int i = 0; i < 20; i++)
        step_and_load(&world);
    assert_null(passer->owner);
    assert_int_equal(mprotect(waiters, bytes, PROT_READ | PROT_WRITE), 0);
    for (int i = 0; i < WAITERS; i++)
        scheduler_remove(world.scheduler, &waiters[i]);
    munmap(waiters, bytes);
    close_world(&world);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_loads_run_each_sequence_with_its_own_adapter),
        cmocka_unit_test(others_pass_a_sequence_whose_adapter_is_loading),
        cmocka_unit_test(the_least_recently_used_adapter_goes_and_keeps_its_own_pages),
        cmocka_unit_test(steady_traffic_on_every_slot_starves_nobody_and_only_one_slot_pauses),
        cmocka_unit_test(a_beam_that_branches_off_enters_the_closed_slot_that_its_sibling_holds),
        cmocka_unit_test(a_step_does_not_walk_a_queue_that_waits_on_adapters),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
