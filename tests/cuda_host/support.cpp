/* The harness's reports, settings and seeded randomness. */
#include "tests/cuda_host/harness.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <string>

#include "base/numbers.h"

extern "C" {
void __asan_poison_memory_region(const volatile void *start, size_t bytes) __attribute__((weak));
void __asan_unpoison_memory_region(const volatile void *start, size_t bytes) __attribute__((weak));
}

namespace harness
{

static uint64_t seed()
{
    static const uint64_t value = setting("TRIREME_HARNESS_SEED", 1);
    return value;
}

void violation(const char *format, ...)
{
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "cuda harness: %s (TRIREME_HARNESS_SEED=%llu)\n", message, (unsigned long long)seed());
    abort();
}

uint64_t setting(const char *name, uint64_t otherwise)
{
    const char *text = getenv(name);
    return text ? strtoull(text, nullptr, 10) : otherwise;
}

bool has_fault(const char *library, const char *fault)
{
    const char *named = getenv(("TRIREME_HARNESS_" + std::string(library) + "_FAULT").c_str());
    uint64_t rank = setting("OMPI_COMM_WORLD_RANK", 0);
    return named && strcmp(named, fault) == 0 && setting("TRIREME_HARNESS_FAULTY_RANK", rank) == rank;
}

uint64_t next_random()
{
    static uint64_t counter = 0;
    return random_at(seed(), counter++);
}

void trace(const char *event)
{
    static const uint64_t level = setting("TRIREME_HARNESS_TRACE", 0);
    static std::set<std::string> seen;
    if (level > 1 || (level == 1 && seen.insert(event).second))
        fprintf(stderr, "cuda harness saw: %s\n", event);
}

void forbid(const void *start, size_t bytes)
{
    if (__asan_poison_memory_region)
        __asan_poison_memory_region(start, bytes);
}

void permit(const void *start, size_t bytes)
{
    if (__asan_unpoison_memory_region)
        __asan_unpoison_memory_region(start, bytes);
}

} // namespace harness
