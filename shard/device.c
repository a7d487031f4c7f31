#include "shard/device.h"

#include "kernels/cpu/cpu.h"

/* Enough rows to reach the arithmetic's peak, and few enough that streams keep moving during a long prompt.
 */
#define CPU_MAX_ROWS 512

struct backend *device_open(const struct engine_options *engine, struct backend_options *options,
                            struct error *error)
{
    if (engine->device == DEVICE_CUDA) {
        error_format(error, "this build has no CUDA back end; use --device cpu");
        return NULL;
    }
    if (options->max_rows == 0)
        options->max_rows = MAX(CPU_MAX_ROWS, options->max_slots);
    return cpu_backend_create(options, (enum cpu_kernel_choice)engine->cpu_kernels, error);
}
