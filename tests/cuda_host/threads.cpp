/* Runs a grid with one fiber for each CUDA thread, in the least convenient order that a GPU may choose:
 * blocks and lanes in a seeded order, and each warp as far ahead of the others as the barriers let it. Shared
 * memory starts as NaNs, and an asynchronous copy spoils its target at once but lands only at its wait. */
#include <sys/mman.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "tests/cuda_host/harness.h"
#include "tests/cuda_host/intrinsics.h"

uint3 threadIdx;
uint3 blockIdx;
dim3 blockDim;
dim3 gridDim;

/* Saves the callee-saved registers of x86-64 on this stack, and continues on another. */
extern "C" void harness_switch_stack(void **save, void *resume) __attribute__((visibility("hidden")));
asm(".pushsection .text\n"
    "harness_switch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "ret\n"
    ".popsection\n");

namespace harness
{

constexpr int LANES = 32;
constexpr int SAVED_REGISTERS = 6;
constexpr size_t STACK_BYTES = (size_t{64} << 10) + 320; /* staggered, so that stacks share no cache sets */
constexpr size_t COPY_BYTES = 16;

enum class stop {
    warp,
    block,
    exit
};

struct pending_copy {
    void *target;
    const void *source; /* null for zeros */
    size_t bytes;
    size_t group;
};

struct fiber {
    void *stack;
    stop reason;
    int line;
    warp_instruction instruction;
    size_t committed_groups;
    bool has_waited; /* for the kernel before */
    std::vector<pending_copy> copies;
};

static fiber fibers[MAX_BLOCK_THREADS];
static void *lane_operands[LANES];
static unsigned lanes_run;  /* in this turn of the running warp */
static unsigned lane_order; /* lane = lanes_run ^ lane_order */
static void *scheduler_stack;
static const std::function<void()> *running_kernel;
constexpr size_t FENCE_BYTES = 1024; /* on each side of a block's shared memory */
alignas(128) static char fenced_shared[FENCE_BYTES + MAX_SHARED_BYTES + FENCE_BYTES];
static char *const shared = fenced_shared + FENCE_BYTES;
static size_t shared_size;
static bool probing; /* device memory is hidden, and the wait for the kernel before is a barrier */

/* The running lane hands over to the next of its warp, and the last one to the scheduler. */
static void pause(stop reason, int line, warp_instruction instruction)
{
    fiber &self = fibers[threadIdx.x];
    self.reason = reason;
    self.line = line;
    self.instruction = instruction;
    if (++lanes_run == LANES) {
        harness_switch_stack(&self.stack, scheduler_stack);
        return;
    }
    threadIdx.x = threadIdx.x / LANES * LANES + (lanes_run ^ lane_order);
    harness_switch_stack(&self.stack, fibers[threadIdx.x].stack);
}

static void thread_main()
{
    (*running_kernel)();
    REQUIRE(fibers[threadIdx.x].copies.empty(), "thread %u exits with a cp.async that it never waited for",
            threadIdx.x);
    REQUIRE(fibers[threadIdx.x].has_waited, "thread %u exits without waiting for the kernel before",
            threadIdx.x);
    pause(stop::exit, 0, nullptr);
}

static void reset_fiber(int thread)
{
    static char *const stacks = (char *)mmap(nullptr, MAX_BLOCK_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    void **top = (void **)(stacks + (thread + 1) * STACK_BYTES);
    top[-1] = nullptr; /* where thread_main would return to */
    top[-2] = (void *)thread_main;
    std::fill_n(top - 2 - SAVED_REGISTERS, SAVED_REGISTERS, nullptr);
    fibers[thread].stack = top - 2 - SAVED_REGISTERS;
    fibers[thread].committed_groups = 0;
    fibers[thread].has_waited = false;
}

static void require_together(const fiber *first, int count, const char *what)
{
    for (const fiber *other = first; other < first + count; other++)
        REQUIRE(other->reason == first->reason && other->line == first->line &&
                    other->instruction == first->instruction,
                "divergent %s: thread %td is at line %d and thread %td at line %d (0 if it has exited)", what,
                first - fibers, first->line, other - fibers, other->line);
}

/* Until it reaches a block barrier or exits. */
static void run_warp(unsigned warp)
{
    const fiber *lanes = &fibers[(size_t)warp * LANES];
    for (;;) {
        lanes_run = 0;
        lane_order = next_random() % LANES;
        threadIdx = {warp * LANES + lane_order, 0, 0};
        harness_switch_stack(&scheduler_stack, fibers[threadIdx.x].stack);
        require_together(lanes, LANES, "warp");
        if (lanes->reason != stop::warp)
            return;
        if (lanes->instruction)
            lanes->instruction(lane_operands);
    }
}

static void shuffle(std::vector<unsigned> &order)
{
    for (size_t i = order.size(); i > 1; i--)
        std::swap(order[i - 1], order[next_random() % i]);
}

static void run_block(std::vector<unsigned> &warps)
{
    int threads = (int)blockDim.x;
    memset(shared, POISON, shared_size);
    for (int thread = 0; thread < threads; thread++)
        reset_fiber(thread);
    do {
        shuffle(warps);
        for (unsigned warp : warps)
            run_warp(warp);
        require_together(fibers, threads, "barrier");
        if (fibers[0].has_waited && std::exchange(probing, false))
            hide_device_memory(false);
    } while (fibers[0].reason != stop::exit);
}

void run_grid(const std::function<void()> &kernel, dim3 grid, int threads, size_t shared_bytes, bool probes)
{
    probing = probes;
    if (probes)
        hide_device_memory(true);
    running_kernel = &kernel;
    gridDim = grid;
    blockDim = dim3(threads);
    shared_size = shared_bytes;
    char *const fences[] = {fenced_shared, shared + shared_size};
    for (char *fence : fences)
        memset(fence, POISON, FENCE_BYTES);
    forbid(fenced_shared, FENCE_BYTES);
    forbid(shared + shared_size, MAX_SHARED_BYTES + FENCE_BYTES - shared_size);

    std::vector<unsigned> blocks((size_t)grid.x * grid.y * grid.z);
    std::vector<unsigned> warps(threads / LANES);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::iota(warps.begin(), warps.end(), 0);
    shuffle(blocks);
    for (unsigned block : blocks) {
        blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
        run_block(warps);
    }

    permit(fenced_shared, sizeof fenced_shared);
    for (const char *fence : fences)
        REQUIRE(std::all_of(fence, fence + FENCE_BYTES, [](char byte) { return byte == (char)POISON; }),
                "a write overran %zu bytes of shared memory", shared_size);
}

bool is_shared(const void *start, size_t bytes)
{
    return start >= shared && (const char *)start + bytes <= shared + shared_size;
}

void converge_warp(warp_instruction instruction, void *operands, unsigned mask, int line)
{
    REQUIRE(mask == ~0U, "line %d uses part of a warp, which has no twin", line);
    lane_operands[threadIdx.x % LANES] = operands;
    pause(stop::warp, line, instruction);
}

void shuffle_xor(void *const *operands)
{
    for (int lane = 0; lane < LANES; lane++) {
        auto *mine = (shuffle_operands *)operands[lane];
        mine->result = ((const shuffle_operands *)operands[(lane ^ mine->distance) % LANES])->value;
    }
}

void reduce_max(void *const *operands)
{
    uint64_t largest = 0;
    for (int lane = 0; lane < LANES; lane++)
        largest = std::max(largest, ((const shuffle_operands *)operands[lane])->value);
    for (int lane = 0; lane < LANES; lane++)
        ((shuffle_operands *)operands[lane])->result = largest;
}

void finish_copies(size_t groups_left)
{
    fiber &self = fibers[threadIdx.x];
    auto copy = self.copies.begin();
    for (; copy != self.copies.end() && copy->group + groups_left < self.committed_groups; ++copy) {
        if (copy->source)
            memcpy(copy->target, copy->source, copy->bytes);
        else
            memset(copy->target, 0, copy->bytes);
    }
    self.copies.erase(self.copies.begin(), copy);
}

} // namespace harness

using namespace harness;

void __syncthreads(int line)
{
    harness::pause(stop::block, line, nullptr);
}

void *shared_memory()
{
    return shared;
}

void await_earlier_kernels()
{
    fibers[threadIdx.x].has_waited = true;
    if (probing)
        harness::pause(stop::block, __LINE__, nullptr);
}

void prefetch(const void *source)
{
    REQUIRE(is_device(source, 1), "a prefetch overruns a device allocation");
}

static void start_copy(void *target, const void *source, size_t bytes, bool wanted)
{
    REQUIRE(((uintptr_t)target | (uintptr_t)source) % bytes == 0, "cp.async is misaligned");
    REQUIRE(is_shared(target, bytes) && (!wanted || is_device(source, bytes)),
            "cp.async overruns shared memory or a device allocation");
    fiber &self = fibers[threadIdx.x];
    REQUIRE(self.has_waited, "a cp.async starts without waiting for the kernel before");
    self.copies.push_back({target, wanted ? source : nullptr, bytes, self.committed_groups});
    memset(target, POISON, bytes);
}

void copy_async(void *target, const void *source, bool wanted)
{
    start_copy(target, source, COPY_BYTES, wanted);
}

void copy_async_short(void *target, const void *source, bool wanted)
{
    start_copy(target, source, COPY_BYTES / 2, wanted);
}

void copy_async_commit()
{
    fibers[threadIdx.x].committed_groups++;
}
