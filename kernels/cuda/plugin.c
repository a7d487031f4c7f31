/* The plug-in's table, and the search for usable GPUs. */
#include "kernels/cuda/plugin.h"

#include <stdio.h>

#include "kernels/cuda/backend.h"
#include "kernels/cuda/measure.h"

enum {
    MINIMUM_CAPABILITY = 8,
};

int32_t cuda_count_devices(struct error *error)
{
    int count = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver) {
        error_format(error, "no NVIDIA driver for CUDA %d was found", CUDART_VERSION / 1000);
        return 0;
    }
    if (status != cudaSuccess || count == 0) {
        error_format(error, "no GPU is visible (%s); check nvidia-smi and CUDA_VISIBLE_DEVICES",
                     cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status));
        return 0;
    }
    for (int device = 0; device < count; device++) {
        int major = 0;
        status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
        if (status != cudaSuccess) {
            error_format(error, "GPU %d does not answer: %s", device, cudaGetErrorString(status));
            return 0;
        }
        if (major < MINIMUM_CAPABILITY) {
            error_format(
                error,
                "GPU %d has compute capability %d; the kernels need %d (Ampere) or newer; leave it out "
                "of CUDA_VISIBLE_DEVICES",
                device, major, MINIMUM_CAPABILITY);
            return 0;
        }
    }
    return MIN(count, CUDA_MAX_DEVICES);
}

static bool sees_any(void)
{
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

static bool probe(struct cuda_devices *devices, struct error *error)
{
    *devices = (struct cuda_devices){.count = cuda_count_devices(error)};
    for (int device = 0; device < devices->count; device++) {
        size_t free_bytes = 0;
        size_t total_bytes = 0;
        struct cudaDeviceProp properties;
        /* A GPU that another program holds exclusively counts as full. */
        if (cudaSetDevice(device) != cudaSuccess ||
            cudaMemGetInfo(&free_bytes, &total_bytes) != cudaSuccess ||
            cudaGetDeviceProperties(&properties, device) != cudaSuccess)
            continue;
        devices->memory[device] = (struct cuda_device_memory){
            free_bytes, total_bytes, cuda_reserved_bytes(properties.major, total_bytes), properties.major};
        snprintf(devices->names[device], sizeof devices->names[device], "%.63s", properties.name);
    }
    return devices->count > 0;
}

const struct cuda_plugin trireme_cuda_plugin = {
    .version = TRIREME_VERSION,
    .layout = CUDA_PLUGIN_LAYOUT,
    .count = cuda_count_devices,
    .sees_any = sees_any,
    .probe = probe,
    .create = cuda_create,
    .create_without = cuda_create_without,
    .copy_bandwidth = cuda_copy_bandwidth,
    .time_sum = cuda_time_sum,
    .stress_exchange = cuda_stress_exchange,
    .write_versions = cuda_write_versions,
    .write_topology = cuda_write_topology,
    .list_checks = cuda_list_checks,
};
