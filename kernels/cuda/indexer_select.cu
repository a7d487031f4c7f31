/* Selects each row's best entries, with a block for each row.
 *
 * An entry's key is its rank, and below that the complement of its number, so no two are equal and the lower
 * entry wins a tie. The least key that is taken is found digit by digit, which nearly always ends within the
 * rank. In a team each member selects from its own entries, and then all select from those candidates. */
#include "kernels/cuda/entries.cuh"
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/ranking.cuh"

constexpr int KEY_DIGIT_BITS = 11, KEY_DIGITS = 1 << KEY_DIGIT_BITS;
constexpr int KEYS_AT_ONCE = SPARSE_RANK_MULTIPLE; /* of one thread */
constexpr rank_t LEAST_PRESENT_KEY = (rank_t)1 << 32;

struct selection_shared {
    reduce_scratch reduce;
    uint32_t tallies[KEY_DIGITS];
    uint32_t digit;
    uint32_t still_wanted; /* among the keys with that digit */
    uint32_t with_digit;
    uint32_t taken_from[MAX_TEAM_SHARDS];
};

struct some_keys {
    rank_t at[KEYS_AT_ONCE];
};

/* Finds the digit at which the tallies, from the highest down, reach `wanted`. */
DEVICE void find_digit(selection_shared &shared, uint32_t wanted)
{
    int share = KEY_DIGITS / thread_count();
    int highest = KEY_DIGITS - 1 - thread_index() * share;
    uint32_t own = 0;
    for (int digit = highest; digit > highest - share; digit--)
        own += shared.tallies[digit];
    uint32_t above = block_prefix(own).before;
    for (int digit = highest; digit > highest - share && above < wanted; digit--) {
        uint32_t tally = shared.tallies[digit];
        if (above + tally >= wanted)
            shared.digit = digit, shared.still_wanted = wanted - above, shared.with_digit = tally;
        above += tally;
    }
    __syncthreads();
}

/* `keys_at(i)` gives the keys from number i on, with zeros from `count` on. */
template <typename KeysAt> DEVICE rank_t least_key_taken(int count, int wanted, KeysAt keys_at)
{
    auto &shared = *(selection_shared *)shared_memory();
    rank_t least = 0;
    rank_t known = 0; /* a mask */
    for (int shift = 64 - KEY_DIGIT_BITS; count > wanted && ~known; shift = MAX(shift - KEY_DIGIT_BITS, 0)) {
        for (int digit = thread_index(); digit < KEY_DIGITS; digit += thread_count())
            shared.tallies[digit] = 0;
        __syncthreads();
        UNROLL_BY(2)
        for (int first = thread_index() * KEYS_AT_ONCE; first < count;
             first += thread_count() * KEYS_AT_ONCE) {
            some_keys keys = keys_at(first);
            UNROLL
            for (rank_t key : keys.at)
                if ((key & known) == least)
                    atomicAdd(&shared.tallies[key >> shift & (KEY_DIGITS - 1)], 1U);
        }
        __syncthreads();
        find_digit(shared, wanted);
        least |= (rank_t)shared.digit << shift;
        known |= (rank_t)(KEY_DIGITS - 1) << shift;
        wanted = (int)shared.still_wanted;
        if (shared.with_digit == shared.still_wanted)
            break;
    }
    return MAX(least, LEAST_PRESENT_KEY);
}

/* Calls `take(place among those taken, number, key)` for the best keys, and returns how many there were. The
 * places are in the order of the numbers. A warp takes consecutive keys: it counts, and then lists. */
template <typename KeysAt, typename Take>
DEVICE int take_best(int count, int wanted, KeysAt keys_at, Take take)
{
    constexpr int STRIDE = WARP * KEYS_AT_ONCE;
    rank_t least = least_key_taken(count, wanted, keys_at);
    int share = ROUND_UP(DIVIDE_UP(count, thread_count() / WARP), STRIDE);
    int first = warp_index() * share;
    int end = MIN(first + share, count);
    auto own_keys = [&](int own) { return own < end ? keys_at(own) : some_keys{}; };
    auto taken_of = [&](some_keys keys) {
        int taken = 0;
        UNROLL
        for (rank_t key : keys.at)
            taken += key >= least;
        return taken;
    };
    int own = 0;
    UNROLL_BY(2)
    for (int start = first; start < end; start += STRIDE)
        own += taken_of(own_keys(start + lane_index() * KEYS_AT_ONCE));
    own = warp_reduce<WARP>(own, add());
    prefix_sum<int> places = block_prefix(lane_index() == WARP - 1 ? own : 0);

    some_keys next = own_keys(first + lane_index() * KEYS_AT_ONCE);
    for (int start = first; start < end; start += STRIDE) {
        int number = start + lane_index() * KEYS_AT_ONCE;
        some_keys keys = next;
        next = own_keys(number + STRIDE);
        prefix_sum<int> in_warp = warp_prefix<WARP>(taken_of(keys));
        int place = places.before + in_warp.before;
        UNROLL
        for (int i = 0; i < KEYS_AT_ONCE; i++)
            if (keys.at[i] >= least)
                take(place++, number + i, keys.at[i]);
        places.before += in_warp.total;
    }
    return places.total;
}

/* Returns whether the row needs ranks. One that does not gets all its entries, and padding gets none. */
DEVICE bool needs_ranks(const indexer_arguments &call, int64_t row)
{
    bool exists = run_of_row(call.step, (int)row).row_count > 0;
    int seen = exists ? entries_seen(call.keys.cache.layout.period, call.step.positions[row]) : 0;
    for (int place = thread_index(); seen <= call.wanted && place < call.wanted; place += thread_count())
        call.selection[row * call.wanted + place] = place < seen ? place : -1;
    return seen > call.wanted;
}

DEVICE rank_t *candidates_of(const indexer_arguments &call, int member)
{
    return call.candidates + ((int64_t)member * call.rows.count + blockIdx.x) * call.candidate_count;
}

static __global__ void __launch_bounds__(MAX_THREADS, 1) select_ranks_kernel(indexer_arguments call)
{
    await_earlier_kernels();
    int64_t row = call.rows.first + (int)blockIdx.x;
    if (!needs_ranks(call, row))
        return;
    int count = ranks_wanted(call, call.step.positions[row]);
    const uint32_t *ranks = call.ranks + (int64_t)blockIdx.x * call.rank_stride;
    auto keys_at = [&](int first) {
        uint4 four = *(const uint4 *)(ranks + first);
        auto key = [&](uint32_t rank, int index) {
            return index < count ? (rank_t)rank << 32 | ~(uint32_t)index : 0;
        };
        return some_keys{
            {key(four.x, first), key(four.y, first + 1), key(four.z, first + 2), key(four.w, first + 3)}};
    };
    rank_t *own = call.candidates ? candidates_of(call, call.keys.held.first) : nullptr;
    int taken = take_best(count, call.wanted, keys_at, [&](int place, int index, rank_t key) {
        if (own)
            own[place] = key >> 32 << 32 | ~(uint32_t)ranked_entry(call.keys, index);
        else
            call.selection[row * call.wanted + place] = index;
    });
    for (int place = taken + thread_index(); own && place < call.candidate_count; place += thread_count())
        own[place] = 0;
}

DEVICE int count_below(const uint32_t *ascending, int count, uint32_t value)
{
    int first = 0;
    while (first < count) {
        int middle = (first + count) / 2;
        if (ascending[middle] < value)
            first = middle + 1;
        else
            count = middle;
    }
    return first;
}

/* What is taken from one member is in ascending order. So an entry's place is found by a search in each. */
static __global__ void __launch_bounds__(MAX_THREADS, 1) select_candidates_kernel(indexer_arguments call)
{
    await_earlier_kernels();
    auto &shared = *(selection_shared *)shared_memory();
    int64_t row = call.rows.first + (int)blockIdx.x;
    int members = call.keys.held.step;
    if (!needs_ranks(call, row))
        return;
    if (thread_index() < members)
        shared.taken_from[thread_index()] = 0;
    uint32_t *entries = call.ranks + (int64_t)blockIdx.x * call.rank_stride;
    auto keys_at = [&](int first) {
        const auto *pairs = (const ulonglong2 *)(candidates_of(call, first / call.candidate_count) +
                                                 first % call.candidate_count);
        ulonglong2 low = pairs[0];
        ulonglong2 high = pairs[1];
        return some_keys{{low.x, low.y, high.x, high.y}};
    };
    int taken = take_best(members * call.candidate_count, call.wanted, keys_at,
                          [&](int place, int number, rank_t key) {
                              entries[place] = rank_token(key);
                              atomicAdd(&shared.taken_from[number / call.candidate_count], 1U);
                          });
    __syncthreads();
    for (int i = thread_index(); i < taken; i += thread_count()) {
        int place = 0;
        const uint32_t *listed = entries;
        for (int member = 0; member < members; listed += shared.taken_from[member++])
            place += count_below(listed, (int)shared.taken_from[member], entries[i]);
        call.selection[row * call.wanted + place] = (int32_t)entries[i];
    }
}

/* A power of two, so that the threads share the digits evenly. */
static int threads_for_keys(int keys)
{
    return keys > 8192 ? MAX_THREADS : keys > 1024 ? 256 : 2 * WARP;
}

cudaError_t launch_select_ranks(const indexer_arguments *arguments, launch_queue queue)
{
    return launch(select_ranks_kernel, arguments->rows.count, threads_for_keys(arguments->rank_stride),
                  sizeof(selection_shared), queue, *arguments);
}

cudaError_t launch_select_candidates(const indexer_arguments *arguments, launch_queue queue)
{
    return launch(select_candidates_kernel, arguments->rows.count,
                  threads_for_keys(arguments->keys.held.step * arguments->candidate_count),
                  sizeof(selection_shared), queue, *arguments);
}
