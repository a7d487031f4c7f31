/* The devices that a plan is made for: named kinds, this machine's own, or either with figures replaced. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/cuda/plugin.h"

enum {
    HARDWARE_MAX_DEVICES = 512
};

struct device_figures {
    const char *kind;
    struct cuda_device_memory memory; /* on a host, all of it is free and none reserved */
    double bytes_per_second;          /* of its memory */
    double operations_per_second;
};

struct wire {
    double bytes_per_second; /* of one device, in one direction */
    double latency;          /* seconds */
};

/* On the CPU a device is one shard's share of a host. */
struct hardware {
    bool on_gpu;
    bool guessed; /* the speeds are neither published figures nor given by the user */
    int32_t count;
    int32_t per_host;
    struct wire link; /* within a host */
    struct wire network;
    struct device_figures devices[HARDWARE_MAX_DEVICES];
};

/* The command line. Zero leaves a figure to the kind. */
struct hardware_options {
    const char *devices; /* "8xh100" or "h100,2xa100"; NULL for this machine's */
    int32_t per_host;
    int32_t memory_count; /* 1 for all devices, or one each */
    int64_t memory[HARDWARE_MAX_DEVICES];
    double memory_gbps;
    double teraflops;
    double link_gbps;
    double network_gbps;
};

/* Unless `options` names devices, they are this machine's GPUs, or else `cpu_shards` shards on its CPU.
 * `device` is --device. */
bool hardware_describe(const struct hardware_options *options, int32_t device, int32_t cpu_shards,
                       struct hardware *hardware, struct error *error);
