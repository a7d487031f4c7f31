#include "planner/hardware.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/machine.h"
#include "base/memory.h"
#include "comm/link/link.h"
#include "kernels/cuda/load.h"

/* The makers' figures: dense 16-bit arithmetic, and links in one direction. Memory is what CUDA can address,
 * rounded down. */
static const struct kind {
    const char *name;
    const char *driver_name; /* part of what the driver calls it */
    int capability;
    double gibibytes, memory_gbps, teraflops, link_gbps, network_gbps;
} kinds[] = {
    {"h100", "H100", 9, 79, 3350, 989, 450, 50},
    {"h200", "H200", 9, 139, 4800, 989, 450, 50},
    {"gb200", "GB200", 10, 184, 8000, 2500, 900, 50}, /* before the name that is part of its own */
    {"b200", "B200", 10, 178, 7700, 2250, 900, 50},
    {"b300", "B300", 10, 267, 7700, 2250, 900, 100},
    {"a100", "A100-SXM4-80", 8, 79, 2039, 312, 300, 25},
    {"a100-40gb", "A100", 8, 39, 1555, 312, 300, 25},
    {"l40s", "L40S", 8, 44, 864, 362, 32, 3},
    {"l4", "L4", 8, 22, 300, 121, 32, 3},
    {"rtxpro6000", "RTX PRO 6000", 12, 94, 1597, 480, 64, 25}, /* the server edition */
    {"rtx4090", "4090", 8, 23, 1008, 165, 32, 1.25},
};
static const struct kind unknown_gpu = {"gpu", "", 8, 0, 800, 100, 32, 1.25};
/* For each core, near what docs/performance.md measured. A host's memory gives no more than CPU_MOST_GBPS. */
static const struct kind cpu_core = {"cpu", "", 0, 0, 12, 0.04, 10, 1.25};
#define CPU_MOST_GBPS 150.0
#define GPUS_PER_HOST 8

static void add_device(struct hardware *hardware, const struct kind *kind, struct cuda_device_memory memory)
{
    bool on_gpu = kind != &cpu_core;
    /* The slowest link sets the pace. */
    if (hardware->count == 0 || kind->link_gbps * 1e9 < hardware->link.bytes_per_second) {
        hardware->link = (struct wire){kind->link_gbps * 1e9, on_gpu ? 4e-6 : 2e-6};
        hardware->network = (struct wire){kind->network_gbps * 1e9, on_gpu ? 15e-6 : 50e-6};
    }
    hardware->on_gpu = on_gpu;
    hardware->guessed |= kind->gibibytes == 0;
    hardware->devices[hardware->count++] =
        (struct device_figures){kind->name, memory, kind->memory_gbps * 1e9, kind->teraflops * 1e12};
}

static struct cuda_device_memory empty_gpu(uint64_t bytes, int capability)
{
    return (struct cuda_device_memory){bytes, bytes, cuda_reserved_bytes(capability, bytes), capability};
}

static const struct kind *kind_of_gpu(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strstr(name, kinds[i].driver_name))
            return &kinds[i];
    return &unknown_gpu;
}

static const struct kind *find_kind(const char *name, size_t length, struct error *error)
{
    struct buffer known = {0};
    const struct kind *found = NULL;
    for (size_t i = 0; i <= COUNT_OF(kinds); i++) {
        const struct kind *kind = i < COUNT_OF(kinds) ? &kinds[i] : &cpu_core;
        if (strlen(kind->name) == length && strncasecmp(name, kind->name, length) == 0)
            found = kind;
        buffer_printf(&known, "%s%s", i ? ", " : "", kind->name);
    }
    if (!found)
        error_format(error, "--devices names \"%.*s\"; the kinds are %s, each with a count as in 8xh100",
                     (int)length, name, known.data);
    buffer_free(&known);
    return found;
}

static bool add_named(struct hardware *hardware, const char *list, struct error *error)
{
    for (const char *item = list;; item++) {
        char *end;
        long count = strtol(item, &end, 10);
        bool counted = end > item && *end == 'x';
        const char *name = counted ? end + 1 : item;
        item = name + strcspn(name, ",");
        count = counted ? count : 1;
        const struct kind *kind = find_kind(name, (size_t)(item - name), error);
        if (!kind)
            return false;
        if (count < 1 || count > HARDWARE_MAX_DEVICES - hardware->count)
            return FAIL(error,
                        "--devices is \"%s\"; each count must be 1 or more, and all together at most %d",
                        list, HARDWARE_MAX_DEVICES);
        if (hardware->count > 0 && hardware->on_gpu == (kind == &cpu_core))
            return FAIL(error, "--devices is \"%s\"; a cluster is all GPUs or all CPUs", list);
        while (count-- > 0)
            add_device(hardware, kind,
                       empty_gpu((uint64_t)(kind->gibibytes * (double)GIB), kind->capability));
        if (!*item)
            break;
    }
    hardware->per_host = hardware->on_gpu ? GPUS_PER_HOST : 1;
    return true;
}

static bool add_local(struct hardware *hardware, int32_t device, int32_t cpu_shards, struct error *error)
{
    struct cuda_devices gpus = {0};
    if (device != DEVICE_CPU && cuda_plugin_probe(&gpus, error)) {
        for (int32_t i = 0; i < gpus.count; i++)
            add_device(hardware, kind_of_gpu(gpus.names[i]), gpus.memory[i]);
    } else if (device == DEVICE_CUDA) {
        return FAIL(error, "--device cuda needs a GPU: %s; or name some, as in --devices 8xh100",
                    error->message);
    } else if (cpu_shards > HARDWARE_MAX_DEVICES) {
        return FAIL(error, "the layout has more than %d shards, the most that can be planned",
                    HARDWARE_MAX_DEVICES);
    } else {
        while (hardware->count < cpu_shards)
            add_device(hardware, &cpu_core, (struct cuda_device_memory){0});
    }
    hardware->per_host = hardware->count;
    return true;
}

/* Every host is taken to be like this one. */
static void share_hosts(struct hardware *hardware)
{
    cpu_set_t allowed;
    int32_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    int32_t quota = machine_core_quota();
    double share = MIN(cores, quota) / (double)hardware->per_host;
    uint64_t bytes = machine_memory_available() / (uint64_t)hardware->per_host;
    for (struct device_figures *device = hardware->devices; device < hardware->devices + hardware->count;
         device++) {
        device->memory = (struct cuda_device_memory){.free_bytes = bytes, .total_bytes = bytes};
        device->bytes_per_second =
            MIN(device->bytes_per_second * share, CPU_MOST_GBPS * 1e9 / hardware->per_host);
        device->operations_per_second *= share;
    }
}

static void replace(double *figure, double given, double unit)
{
    if (given > 0)
        *figure = given * unit;
}

bool hardware_describe(const struct hardware_options *options, int32_t device, int32_t cpu_shards,
                       struct hardware *hardware, struct error *error)
{
    *hardware = (struct hardware){0};
    if (!(options->devices ? add_named(hardware, options->devices, error)
                           : add_local(hardware, device, cpu_shards, error)))
        return false;
    if (device != DEVICE_AUTO && hardware->on_gpu != (device == DEVICE_CUDA))
        return FAIL(error, "--device contradicts --devices %s; leave it out", options->devices);
    if (options->memory_count > 1 && options->memory_count != hardware->count)
        return FAIL(
            error,
            "--device-memory has %d sizes, and there are %d devices; give one for each, or one for all",
            options->memory_count, hardware->count);
    hardware->per_host = MIN(options->per_host ? options->per_host : hardware->per_host, hardware->count);
    if (!hardware->on_gpu)
        share_hosts(hardware);

    for (int32_t i = 0; i < hardware->count; i++) {
        struct device_figures *figures = &hardware->devices[i];
        uint64_t bytes = options->memory_count ? (uint64_t)options->memory[i % options->memory_count] : 0;
        if (bytes)
            figures->memory = hardware->on_gpu
                                  ? empty_gpu(bytes, figures->memory.capability)
                                  : (struct cuda_device_memory){.free_bytes = bytes, .total_bytes = bytes};
        replace(&figures->bytes_per_second, options->memory_gbps, 1e9);
        replace(&figures->operations_per_second, options->teraflops, 1e12);
    }
    replace(&hardware->link.bytes_per_second, options->link_gbps, 1e9);
    replace(&hardware->network.bytes_per_second, options->network_gbps, 1e9);
    hardware->guessed &= !(options->memory_gbps > 0 && options->teraflops > 0);
    return true;
}
