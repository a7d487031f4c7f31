#include "benchmarks/kernels/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "kernels/cpu/pool.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define READ_BYTES (512 * MIB)
#define TURNS 200000
#define CHAINS 12
#define SECONDS_PER_LIMIT 0.15

/* Runs CHAINS independent chains of `step`, which computes a new `sum` from `a` and `b`. The empty assembly
 * statements keep the compiler from moving any of it out of the loop. */
#define DEFINE_PEAK(name, attributes, type, constraint, step)            \
    attributes static void name(void *job, int32_t item, int32_t thread) \
    {                                                                    \
        (void)job, (void)item, (void)thread;                             \
        type sums[CHAINS] = {0};                                         \
        type a = {0};                                                    \
        type b = {0};                                                    \
        for (int turn = 0; turn < TURNS; turn++) {                       \
            _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; i++)    \
            {                                                            \
                type sum = sums[i];                                      \
                __asm__ volatile("" : constraint(a), constraint(b));     \
                sum = (step);                                            \
                __asm__ volatile("" : constraint(sum));                  \
                sums[i] = sum;                                           \
            }                                                            \
        }                                                                \
    }

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2,fma")))
#define AVX512(more) __attribute__((target("avx512f,avx512bw" more)))
DEFINE_PEAK(float32_avx2, AVX2, __m256, "+x", _mm256_fmadd_ps(a, b, sum))
DEFINE_PEAK(int16_avx2, AVX2, __m256i, "+x", _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)))
DEFINE_PEAK(int8_avx2, AVX2, __m256i, "+x", _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b)))
DEFINE_PEAK(float32_avx512, AVX512(""), __m512, "+v", _mm512_fmadd_ps(a, b, sum))
DEFINE_PEAK(bfloat16_avx512, AVX512(",avx512bf16"), __m512, "+v",
            _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b))
DEFINE_PEAK(int16_avx512, AVX512(",avx512vnni"), __m512i, "+v", _mm512_dpwssd_epi32(sum, a, b))
DEFINE_PEAK(int8_avx512, AVX512(",avx512vnni"), __m512i, "+v", _mm512_dpbusd_epi32(sum, a, b))
#elif defined(__aarch64__)
DEFINE_PEAK(float32_neon, , float32x4_t, "+w", vfmaq_f32(sum, a, b))
#endif

/* The best of several tries, in units of 10^9 a second. */
static double best_rate(struct pool *pool, int32_t threads, pool_work function, void *job, double work)
{
    double best = 0;
    for (double end = clock_seconds() + SECONDS_PER_LIMIT; clock_seconds() < end;) {
        double start = clock_seconds();
        pool_run(pool, threads, function, job);
        double rate = work / (clock_seconds() - start) * 1e-9;
        best = MAX(best, rate);
    }
    return best;
}

/* Each try reads the next stretch of the memory, so that none is in cache and a try is as short as a
 * kernel's. */
struct read_job {
    const char *memory;
    size_t stream_bytes;
    size_t streams; /* per thread */
    _Atomic size_t items_run;
};

/* One load is enough to fetch a whole cache line. */
static void read_streams(void *argument, int32_t item, int32_t thread)
{
    (void)item, (void)thread;
    struct read_job *job = argument;
    size_t item_bytes = job->streams * job->stream_bytes;
    const char *first = job->memory + job->items_run++ % (READ_BYTES / item_bytes) * item_bytes;
    for (size_t at = 0; at < job->stream_bytes; at += 64) {
        for (size_t stream = 0; stream < job->streams; stream++) {
            const char *line = first + stream * job->stream_bytes + at;
            __builtin_prefetch(line + KIB, 0, 2);
            (void)*(const volatile char *)line;
        }
    }
}

static double measure_reading(struct pool *pool, int32_t threads)
{
    char *memory = aligned_alloc(2 * MIB, READ_BYTES);
    CHECK(memory);
    madvise(memory, READ_BYTES, MADV_HUGEPAGE);
    memset(memory, 1, READ_BYTES);
    struct read_job job = {.memory = memory};
    double best = 0;
    for (job.streams = 1; job.streams <= 4; job.streams *= 2) {
        /* Not a power of two, so that the streams do not share cache sets. */
        job.stream_bytes = 4 * MIB / job.streams - 17 * KIB;
        double rate =
            best_rate(pool, threads, read_streams, &job, (double)(job.stream_bytes * job.streams * threads));
        best = MAX(best, rate);
    }
    free(memory);
    return best;
}

struct limits limits_measure(int32_t threads)
{
    struct error error;
    struct pool *pool = pool_create(threads, &error);
    CHECK(pool);
    struct limits limits = {.read_gbps = measure_reading(pool, threads)};
#define PEAK(function, products) \
    best_rate(pool, threads, function, NULL, 2.0 * (products)*CHAINS * TURNS * threads)
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) {
        limits.float32_gflops = PEAK(float32_avx2, 8);
        limits.int16_gops = PEAK(int16_avx2, 16);
        limits.int8_gops = PEAK(int8_avx2, 32);
    }
    if (__builtin_cpu_supports("avx512bw"))
        limits.float32_gflops = PEAK(float32_avx512, 16);
    if (__builtin_cpu_supports("avx512bf16"))
        limits.bfloat16_gflops = PEAK(bfloat16_avx512, 32);
    if (__builtin_cpu_supports("avx512vnni")) {
        limits.int16_gops = PEAK(int16_avx512, 32);
        limits.int8_gops = PEAK(int8_avx512, 64);
    }
#elif defined(__aarch64__)
    limits.float32_gflops = PEAK(float32_neon, 4);
#endif
    pool_destroy(pool);
    return limits;
}
