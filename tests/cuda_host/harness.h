/* What the parts of the host harness share. The harness stands in for a GPU, its runtime, cuBLASLt and NCCL,
 * and ends the process when the code under test breaks one of their rules. See
 * docs/internals/cuda-harness.md. */
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>
#include <functional>

extern "C" {
#include "base/types/dtype.h"
}

namespace harness
{

/* The limits of the smallest GPUs that the back end supports. */
constexpr size_t DEFAULT_SHARED_BYTES = size_t{48} << 10;
constexpr size_t MAX_SHARED_BYTES = size_t{99} << 10;
constexpr int MAX_BLOCK_THREADS = 1024;

/* Repeated, this byte is a NaN in every float format. */
constexpr int POISON = 0xFF;

/* What a GPU's arithmetic gives for every NaN. The host's has another sign and payload. */
constexpr uint32_t GPU_NAN = 0x7FFFFFFF;

/* As dtype_load, but fast enough for the inner loops. */
inline float widen_float16(uint16_t half)
{
    uint32_t magnitude = (uint32_t)(half & 0x7FFFU) << 13;
    uint32_t bits = float_to_bits(float_from_bits(magnitude) * 0x1p112F);
    return float_from_bits((uint32_t)(half & 0x8000U) << 16 | bits |
                           (magnitude >= 0xF800000U ? 0x7F800000U : 0));
}

/* support.cpp */

[[noreturn]] void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define REQUIRE(condition, ...) ((condition) ? (void)0 : harness::violation(__VA_ARGS__))

uint64_t setting(const char *name, uint64_t otherwise);
/* Whether TRIREME_HARNESS_<library>_FAULT names this fault, and TRIREME_HARNESS_FAULTY_RANK no other MPI
 * rank. */
bool has_fault(const char *library, const char *fault);
uint64_t next_random();
/* With TRIREME_HARNESS_TRACE=1, prints each kind of event the first time, so a test can tell what ran. With
 * 2, every time. */
void trace(const char *event);
/* Makes AddressSanitizer, if it is there, report or allow accesses to a range. */
void forbid(const void *start, size_t bytes);
void permit(const void *start, size_t bytes);

/* device.cpp */

int current_device();
/* Differs between the hosts that tests make. */
uint64_t host_number();
void *allocate_device(size_t bytes);
void free_device(void *pointer);
bool is_device(const void *start, size_t bytes);
bool is_pinned(const void *start, size_t bytes);

/* For a moment, while the device runs. */
void hide_device_memory(bool hidden);

/* Device memory can be touched only while one of these exists. */
struct device_access {
    device_access();
    ~device_access();
    device_access(const device_access &) = delete;
    device_access &operator=(const device_access &) = delete;
};

/* streams.cpp. Work runs as late as the rules allow: when the host asks whether it has finished. */

struct work {
    std::function<bool()> run; /* false: stuck, like a collective whose peer is gone */
    bool is_collective = false;
    const void *kernel = nullptr;          /* if it is one of the project's */
    std::function<void()> spoil = nullptr; /* called if the capture that holds it fails */
};

void enqueue(cudaStream_t stream, work item);
/* For a kernel that is launched to overlap the kernel before it, and does not wait for that one. */
void enqueue_overlapping(cudaStream_t stream, work item);
bool is_capturing(cudaStream_t stream);
void require_no_capture(const char *call);
void synchronize_device(const char *call);

/* threads.cpp */

/* With `probes`, the first block finds device memory unreadable until it has waited for the kernel before. */
void run_grid(const std::function<void()> &kernel, dim3 grid, int threads, size_t shared_bytes, bool probes);
bool is_shared(const void *start, size_t bytes);

} // namespace harness
