/* The double of the runtime's devices and memory. A device allocation is a mapping of its own, which starts
 * as NaNs, has a guard on both sides, and is unreadable whenever the device is not running. */
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <string>

#include "base/numbers.h"
#include "tests/cuda_host/harness.h"

namespace harness
{

constexpr size_t PAGE = 4096;
constexpr size_t ALIGNMENT = 256;
constexpr char FENCE = (char)0xFE; /* fills what is left of an allocation's pages */

using block_sizes = std::map<const char *, size_t>;
static block_sizes device_blocks;
static block_sizes pinned_blocks;
static size_t used_bytes = 0;
static int selected_device = -1;

static size_t total_bytes()
{
    return setting("TRIREME_HARNESS_MEMORY", 96 * MIB);
}

/* The TRIREME_HARNESS_DEVICES that there are, as CUDA_VISIBLE_DEVICES shows them. Gives -1 past the last. */
static int physical_device(int ordinal)
{
    const char *unplugged = getenv("TRIREME_HARNESS_UNPLUGGED");
    int count = unplugged && access(unplugged, F_OK) == 0 ? 0 : (int)setting("TRIREME_HARNESS_DEVICES", 4);
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list)
        return ordinal < count ? ordinal : -1;
    for (;; ordinal--) {
        char *end = nullptr;
        long device = strtol(list, &end, 10);
        if (end == list || device < 0 || device >= count)
            return -1;
        if (ordinal == 0)
            return (int)device;
        list = *end == ',' ? end + 1 : end;
    }
}

int current_device()
{
    REQUIRE(selected_device >= 0, "the device is used before cudaSetDevice");
    return selected_device;
}

uint64_t host_number()
{
    char name[72] = "";
    gethostname(name, sizeof name - 1);
    return std::hash<std::string>()(name);
}

static char *first_page(const char *block)
{
    return (char *)block - (uintptr_t)block % PAGE;
}

static size_t span_of(size_t bytes)
{
    return ROUND_UP(bytes, PAGE);
}

/* As nvidia-smi would, TRIREME_HARNESS_USAGE.<device> tells a test how many bytes are taken. */
static void report_usage()
{
    if (const char *path = getenv("TRIREME_HARNESS_USAGE"))
        std::ofstream(path + ("." + std::to_string(selected_device))) << used_bytes;
}

void *allocate_device(size_t bytes)
{
    current_device();
    if (ROUND_UP(bytes, ALIGNMENT) > total_bytes() - used_bytes)
        return nullptr;
    used_bytes += ROUND_UP(bytes, ALIGNMENT);
    size_t span = span_of(bytes);
    void *mapping = mmap(nullptr, span + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(mapping != MAP_FAILED, "the host has no room for %zu bytes of device memory", bytes);
    char *pages = (char *)mapping + PAGE;
    char *block = pages + span - ROUND_UP(bytes, ALIGNMENT);

    /* The harness calls mprotect on all device memory whenever the device starts or stops running. That takes
     * time for each page, so huge pages make it cheaper. */
    madvise(mapping, span + 2 * PAGE, MADV_HUGEPAGE);
    mprotect(pages, span, PROT_READ | PROT_WRITE);
    memset(pages, FENCE, block - pages);
    memset(block, POISON, bytes);
    memset(block + bytes, FENCE, pages + span - block - bytes);
    mprotect(pages, span, PROT_NONE);
    forbid(pages, block - pages);
    forbid(block + bytes, pages + span - block - bytes);
    device_blocks[block] = bytes;
    report_usage();
    return block;
}

void free_device(void *pointer)
{
    auto block = device_blocks.find((const char *)pointer);
    REQUIRE(block != device_blocks.end(), "%p is freed, but is no device allocation", pointer);
    size_t span = span_of(block->second);
    permit(first_page(block->first), span);
    munmap(first_page(block->first) - PAGE, span + 2 * PAGE);
    used_bytes -= ROUND_UP(block->second, ALIGNMENT);
    device_blocks.erase(block);
    report_usage();
}

static bool contains(const block_sizes &blocks, const void *start, size_t bytes)
{
    auto block = blocks.upper_bound((const char *)start);
    if (block == blocks.begin())
        return false;
    --block;
    return (const char *)start + bytes <= block->first + block->second;
}

bool is_device(const void *start, size_t bytes)
{
    return contains(device_blocks, start, bytes);
}

bool is_pinned(const void *start, size_t bytes)
{
    return contains(pinned_blocks, start, bytes);
}

void hide_device_memory(bool hidden)
{
    for (auto [block, bytes] : device_blocks)
        mprotect(first_page(block), span_of(bytes), hidden ? PROT_NONE : PROT_READ | PROT_WRITE);
}

device_access::device_access()
{
    hide_device_memory(false);
}

device_access::~device_access()
{
    for (auto [block, bytes] : device_blocks) {
        const char *start = first_page(block);
        auto is_fence = [](char byte) { return byte == FENCE; };
        REQUIRE(std::all_of(std::max(start, block - ALIGNMENT), block, is_fence) &&
                    std::all_of(block + bytes, start + span_of(bytes), is_fence),
                "a write overran a device allocation of %zu bytes", bytes);
        mprotect(first_page(block), span_of(bytes), PROT_NONE);
    }
}

} // namespace harness

using namespace harness;

cudaError_t cudaGetDeviceCount(int *count)
{
    if (physical_device(0) < 0)
        return cudaErrorNoDevice;
    for (*count = 0; physical_device(*count) >= 0;)
        ++*count;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    if (physical_device(device) < 0)
        return cudaErrorInvalidDevice;
    selected_device = physical_device(device);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device)
{
    if (physical_device(device) < 0)
        return cudaErrorInvalidDevice;
    *prop = {};
    snprintf(prop->name, sizeof prop->name, "host harness, not a GPU");
    const uint64_t uuid[] = {host_number(), (uint64_t)physical_device(device)};
    memcpy(prop->uuid.bytes, uuid, sizeof uuid);
    prop->pciBusID = 1 + physical_device(device);
    prop->totalGlobalMem = total_bytes();
    prop->major = (int)setting("TRIREME_HARNESS_CAPABILITY", 8);
    prop->minor = (int)setting("TRIREME_HARNESS_MINOR", prop->major == 8 ? 6 : 0);
    prop->multiProcessorCount = 8;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attr, int device)
{
    REQUIRE(attr == cudaDevAttrComputeCapabilityMajor, "device attribute %d has no double", attr);
    cudaDeviceProp properties = {};
    cudaError_t status = cudaGetDeviceProperties(&properties, device);
    *value = properties.major;
    return status;
}

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice)
{
    *canAccessPeer = device != peerDevice;
    return physical_device(device) < 0 || physical_device(peerDevice) < 0 ? cudaErrorInvalidDevice
                                                                          : cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    current_device();
    *total = total_bytes();
    *free = *total - used_bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    require_no_capture("cudaMalloc");
    *devPtr = size > 0 ? allocate_device(size) : nullptr;
    return *devPtr || size == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void *devPtr)
{
    synchronize_device("cudaFree");
    if (devPtr)
        free_device(devPtr);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags)
{
    require_no_capture("cudaHostAlloc");
    REQUIRE(flags == cudaHostAllocDefault, "cudaHostAlloc's flags %u have no double", flags);
    if (posix_memalign(pHost, ALIGNMENT, size) != 0)
        return cudaErrorMemoryAllocation;
    memset(*pHost, POISON, size);
    pinned_blocks[(const char *)*pHost] = size;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *ptr)
{
    synchronize_device("cudaFreeHost");
    REQUIRE(pinned_blocks.erase((const char *)ptr) == 1, "%p is freed, but is not pinned", ptr);
    free(ptr);
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error)
{
    switch (error) {
    case cudaErrorNoDevice:
        return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
        return "invalid device ordinal";
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorStreamCaptureInvalidated:
        return "operation failed due to a previous error during capture";
    default:
        return "unknown error";
    }
}
