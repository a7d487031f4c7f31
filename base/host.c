#include "base/host.h"

#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/machine.h"

/* It stops after the first processor: the kernel is slow to describe them all. */
static cJSON *read_cpu_name(void)
{
    FILE *file = fopen("/proc/cpuinfo", "re");
    cJSON *name = NULL;
    for (char line[256]; file && !name && fgets(line, sizeof line, file) && line[0] != '\n';) {
        line[strcspn(line, "\n")] = '\0';
        const char *separator = strstr(line, ": ");
        if (separator && strncmp(line, "model name", strlen("model name")) == 0)
            name = cJSON_CreateString(separator + strlen(": "));
    }
    if (file)
        fclose(file);
    return name ? name : cJSON_CreateNull();
}

cJSON *host_describe_hardware(void)
{
    struct utsname system = {0};
    uname(&system);
    cJSON *hardware = cJSON_CreateObject();
    cJSON_AddStringToObject(hardware, "architecture", system.machine);
    cJSON_AddItemToObject(hardware, "cpu", read_cpu_name());
    cJSON_AddNumberToObject(hardware, "cores", machine_usable_cores());
    cJSON_AddNumberToObject(hardware, "memory_bytes",
                            (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE));
    return hardware;
}
