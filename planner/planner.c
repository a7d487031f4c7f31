#include "planner/planner.h"

#include <math.h>
#include <stdlib.h>

#include "model/ending.h"

/* The estimates are too rough to rank two layouts whose throughputs are closer than this ratio. */
#define NEARLY 0.95

struct search {
    const struct question *question;
    const struct layout_wishes *wishes;
    struct answer *answer;
    struct error *error; /* also holds why the last layout was passed over */
};

/* Shares in proportion to the memory of the first replica's devices, rounded to a tenth. Empty if they would
 * all be equal. */
static struct shares shares_by_memory(const struct hardware *hardware, int32_t count)
{
    struct shares shares = {0};
    if (count > LAYOUT_MAX_SHARES)
        return shares;
    uint64_t least = UINT64_MAX;
    for (int32_t i = 0; i < count; i++)
        least = MIN(least, MAX(hardware->devices[i].memory.free_bytes, 1));
    for (int32_t i = 0; i < count; i++) {
        shares.items[i] =
            MAX(roundf(10 * (float)hardware->devices[i].memory.free_bytes / (float)least) / 10, 1);
        shares.count = shares.items[i] > 1 ? count : shares.count;
    }
    return shares;
}

static bool add_estimate(struct search *search, const struct layout *layout, int32_t replicas)
{
    struct estimate estimate;
    bool ok = estimate_layout(search->question, layout, replicas, &estimate, search->error);
    ARRAY_PUSH(&search->answer->estimates, estimate);
    return ok;
}

static bool consider(struct search *search, struct layout layout, int32_t replicas)
{
    layout.shares = search->wishes->shares;
    layout.team_shards = search->wishes->team_shards;
    if (!layout_check(&layout, &search->question->setup.model, search->error))
        return true;
    if (!add_estimate(search, &layout, replicas))
        return false;
    if (layout.shares.count)
        return true;
    layout.shares = shares_by_memory(&search->question->hardware, layout_shards(&layout));
    return !layout.shares.count || add_estimate(search, &layout, replicas);
}

static bool allows(int32_t wish, int32_t size)
{
    return !wish || wish == size;
}

static bool consider_all(struct search *search, int32_t devices)
{
    const struct layout_wishes *wishes = search->wishes;
    for (int32_t shards = 1; shards <= devices; shards++) {
        if (devices % shards != 0 || !allows(wishes->replicas, devices / shards))
            continue;
        for (int32_t stages = 1; stages <= shards; stages++)
            if (shards % stages == 0 && allows(wishes->stages, stages) &&
                allows(wishes->tensor_shards, shards / stages) &&
                !consider(search, layout_even(shards / stages, stages), devices / shards))
                return false;
    }
    return true;
}

/* Among the layouts with nearly the most tokens per second under load, picks the quickest for one stream. */
static void recommend(struct answer *answer)
{
    const struct estimate *end = answer->estimates.items + answer->estimates.count;
    double most = 0;
    for (const struct estimate *each = answer->estimates.items; each < end; each++)
        most = MAX(most, each->speed.decode_rate);
    for (const struct estimate *each = answer->estimates.items; each < end; each++) {
        double seconds = each->speed.token_seconds;
        if (!each->fits)
            continue;
        if (!answer->quickest || seconds < answer->quickest->speed.token_seconds)
            answer->quickest = each;
        if (each->speed.decode_rate >= NEARLY * most &&
            (!answer->recommended || seconds < answer->recommended->speed.token_seconds))
            answer->recommended = each;
    }
}

bool planner_answer(const struct question *question, const struct layout_wishes *wishes,
                    struct answer *answer, struct error *error)
{
    *answer = (struct answer){0};
    if (question->setup.model.encoder || ending_of(&question->setup.model).kind != ENDING_SAMPLE)
        return FAIL(error, "the model is served for a forward-only task (embeddings, scores or labels), and "
                           "these estimates are of text generation");
    struct search search = {question, wishes, answer, error};
    error_format(
        error, "-tp, -pp and -dp ask for more than the %d device%s; lower them, or name more with --devices",
        question->hardware.count, question->hardware.count == 1 ? "" : "s");
    /* Devices stay idle only if no layout can use them all. */
    for (int32_t devices = question->hardware.count; devices > 0 && answer->estimates.count == 0; devices--)
        if (!consider_all(&search, devices))
            return false;
    if (answer->estimates.count == 0)
        return false;
    recommend(answer);
    return true;
}

void planner_free(struct answer *answer)
{
    for (size_t i = 0; i < answer->estimates.count; i++)
        free(answer->estimates.items[i].shards);
    free(answer->estimates.items);
}
