/* A description of this host, for reports. */
#pragma once

#include <cJSON.h>

/* A new object with `architecture`, `cpu` (null where the kernel names none), the `cores` that this process
 * may use, and `memory_bytes`. */
cJSON *host_describe_hardware(void);
