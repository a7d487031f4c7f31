/* Shows that the harness is as strict as it claims: each case breaks one rule in a child process, which must
 * die with the right words. */
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include "kernels/cuda/device.cuh"

struct probe {
    uint32_t *words;
    void (*before_waiting)(probe);
    void (*after_waiting)(probe); /* null: it does not wait */
};

constexpr size_t WORDS = 100;
static cudaStream_t stream;
static uint32_t *device_words;
static uint32_t *pinned_words;

static void finish()
{
    cudaFree(nullptr); /* which synchronizes */
}

static void do_nothing(probe)
{
}

static void probe_kernel(probe call)
{
    call.before_waiting(call);
    if (!call.after_waiting)
        return;
    await_earlier_kernels();
    call.after_waiting(call);
}

static void run(void (*body)(probe), dim3 grid = 1, int threads = 2 * WARP, size_t shared_bytes = 1024,
                void (*start)(probe) = do_nothing)
{
    enqueue_kernel(probe_kernel, grid, threads, shared_bytes, {stream, false},
                   probe{device_words, start, body});
    finish();
}

static void run_before_waiting(void (*start)(probe))
{
    run(do_nothing, 1, WARP, 1024, start);
}

/* For the cases whose symptom is a value, not a report. */
static void report_if_poison()
{
    cudaMemcpyAsync(pinned_words, device_words, sizeof(uint32_t), cudaMemcpyDeviceToHost, stream);
    finish();
    if (std::isnan(__uint_as_float(pinned_words[0]))) {
        fputs("read a NaN\n", stderr);
        abort();
    }
}

static void run_on_zeros(void (*kernel)(probe))
{
    cudaMemsetAsync(device_words, 0, WORDS * sizeof(uint32_t), stream);
    run(kernel, 1, WARP);
    report_if_poison();
}

static void read_shared(probe call)
{
    call.words[0] = *(uint32_t *)shared_memory();
}

template <bool WAIT_FIRST> static void copy_and_read(probe call)
{
    uint4 *mine = (uint4 *)shared_memory() + lane_index();
    *mine = make_uint4(0, 0, 0, 0);
    copy_async(mine, call.words + 4, true);
    copy_async_commit();
    copy_async_wait<WAIT_FIRST ? 0 : 1>();
    call.words[0] = mine->x;
    copy_async_wait<0>();
}

static void make_a_nan(probe call)
{
    call.words[0] = __float_as_uint(sqrtf(__uint_as_float(call.words[1]) - 1)) == 0x7FFFFFFFU ? ~0U : 0;
}

static void barrier_in_one_warp(probe)
{
    if (warp_index() == 0)
        __syncthreads();
}

static void shuffle_in_half_a_warp(probe call)
{
    if (lane_index() < 16)
        call.words[0] = __shfl_xor_sync(ALL_LANES, 1U, 1);
}

static void misaligned_vector(probe call)
{
    call.words[0] = ((const uint4 *)(call.words + 1))->x;
}

static void write_past_the_end(probe call)
{
    call.words[WORDS] = 0;
}

static void write_before_shared(probe)
{
    ((uint32_t *)shared_memory())[-1] = 0;
}

static void allocate_during_capture()
{
    void *block = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    cudaMalloc(&block, 16);
}

static void synchronize_during_capture()
{
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    finish();
}

static void reuse_staging_too_early()
{
    pinned_words[0] = 0;
    cudaMemcpyAsync(device_words, pinned_words, sizeof(uint32_t), cudaMemcpyHostToDevice, stream);
    pinned_words[0] = ~0U;
    report_if_poison();
}

static void copy_from_the_stack()
{
    uint32_t word = 0;
    cudaMemcpyAsync(device_words, &word, sizeof word, cudaMemcpyHostToDevice, stream);
}

static const struct rule {
    const char *name;
    const char *symptom; /* null: the case breaks no rule, and must survive */
    const char *sanitizer_symptom;
    void (*act)();
} rules[] = {
    {"a copy that is waited for", nullptr, nullptr, [] { run_on_zeros(copy_and_read<true>); }},
    {"a copy that is not", "read a NaN", nullptr, [] { run_on_zeros(copy_and_read<false>); }},
    {"fresh device memory", "read a NaN", nullptr, report_if_poison},
    {"fresh shared memory", "read a NaN", nullptr, [] { run_on_zeros(read_shared); }},
    {"the GPU's NaN", "read a NaN", nullptr, [] { run_on_zeros(make_a_nan); }},
    {"staging reused too early", "read a NaN", nullptr, reuse_staging_too_early},
    {"a divergent barrier", "divergent barrier", nullptr, [] { run(barrier_in_one_warp); }},
    {"a divergent shuffle", "divergent warp", nullptr, [] { run(shuffle_in_half_a_warp); }},
    {"a misaligned vector", "misaligned", nullptr, [] { run(misaligned_vector); }},
    {"an overrun", "overran", "use-after-poison", [] { run(write_past_the_end); }},
    {"a negative index", "overran", "use-after-poison", [] { run(write_before_shared); }},
    {"a prefetch before the wait", nullptr, nullptr,
     [] { run_before_waiting([](probe call) { prefetch(call.words); }); }},
    {"a write before it", "Segmentation fault", "SEGV", [] { run_before_waiting(read_shared); }},
    {"a copy before it", "without waiting", nullptr, [] { run_before_waiting(copy_and_read<true>); }},
    {"no wait at all", "without waiting", nullptr, [] { run(nullptr); }},
    {"an overlap on an old GPU", "need compute capability 9.0", nullptr,
     [] {
         enqueue_kernel(probe_kernel, 1, WARP, 0, {stream, true}, probe{});
     }},
    {"a tall grid", "launch limits", nullptr, [] { run(do_nothing, dim3(1, 65536)); }},
    {"an empty grid", "launch limits", nullptr, [] { run(do_nothing, 0); }},
    {"a large block", "launch limits", nullptr, [] { run(do_nothing, 1, 2 * MAX_THREADS); }},
    {"shared memory not opted into", "launch limit", nullptr, [] { run(do_nothing, 1, WARP, 49 * KIB); }},
    {"the host reading the device", "Segmentation fault", "SEGV", [] { pinned_words[0] = device_words[0]; }},
    {"pageable memory", "not pinned", nullptr, copy_from_the_stack},
    {"allocation during capture", "during stream capture", nullptr, allocate_during_capture},
    {"synchronization during capture", "during stream capture", nullptr, synchronize_during_capture},
};

static bool behaves(const rule &tested)
{
    int ends[2];
    if (pipe(ends) != 0)
        return false;
    pid_t child = fork();
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        tested.act();
        _exit(0);
    }
    close(ends[1]);
    std::string output;
    char piece[4096];
    for (ssize_t length = 0; (length = read(ends[0], piece, sizeof piece)) > 0;)
        output.append(piece, length);
    close(ends[0]);
    int status = 0;
    waitpid(child, &status, 0);
    if (WIFSIGNALED(status))
        output += strsignal(WTERMSIG(status));

    auto shows = [&](const char *symptom) { return symptom && output.find(symptom) != std::string::npos; };
    bool right = tested.symptom ? status != 0 && (shows(tested.symptom) || shows(tested.sanitizer_symptom))
                                : status == 0;
    fprintf(stderr, "%s: %s\n%s", tested.name, right ? "ok" : "WRONG", right ? "" : output.c_str());
    return right;
}

int main()
{
    cudaSetDevice(0);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaMalloc(&device_words, WORDS * sizeof(uint32_t));
    cudaHostAlloc(&pinned_words, WORDS * sizeof(uint32_t), cudaHostAllocDefault);
    int wrong = 0;
    for (const rule &tested : rules)
        wrong += !behaves(tested);
    return wrong;
}
