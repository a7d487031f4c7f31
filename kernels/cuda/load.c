#include "kernels/cuda/load.h"

#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"

static const char *chosen_plugin(void)
{
    const char *chosen = getenv(CUDA_PLUGIN_VARIABLE);
    return chosen && *chosen ? chosen : NULL;
}

bool cuda_plugin_locate(char path[PATH_MAX], struct error *error)
{
    const char *chosen = chosen_plugin();
    if (chosen) {
        snprintf(path, PATH_MAX, "%s", chosen);
        return true;
    }
    ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - sizeof CUDA_PLUGIN_FILE);
    char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;
    if (!slash)
        return FAIL(error, "/proc/self/exe cannot be read; name the CUDA plug-in in " CUDA_PLUGIN_VARIABLE);
    memcpy(slash + 1, CUDA_PLUGIN_FILE, sizeof CUDA_PLUGIN_FILE);
    return access(path, F_OK) == 0 ||
           FAIL(error, "there is no %s; it is built when CMake finds the CUDA toolkit and NCCL", path);
}

static long read_hexadecimal(const char *folder, const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    struct buffer text = {0};
    struct error ignored;
    long value = file_read_text(path, &text, &ignored) ? strtol(buffer_text(&text), NULL, 16) : 0;
    buffer_free(&text);
    return value;
}

/* The PCI bus lists a GPU whatever has been installed for it. */
bool cuda_host_has_gpu(void)
{
    enum {
        NVIDIA = 0x10DE,
        DISPLAY_CONTROLLER = 0x03
    };
    glob_t devices = {0};
    glob("/sys/bus/pci/devices/*", GLOB_NOSORT, NULL, &devices);
    bool found = false;
    for (size_t i = 0; !found && i < devices.gl_pathc; i++)
        found = read_hexadecimal(devices.gl_pathv[i], "vendor") == NVIDIA &&
                read_hexadecimal(devices.gl_pathv[i], "class") >> 16 == DISPLAY_CONTROLLER;
    globfree(&devices);
    return found;
}

/* The plug-in brings a gigabyte of libraries, which a host without a GPU need not map. One that was named
 * may be the harness, which needs no driver. */
static bool is_worth_loading(struct error *error)
{
    return chosen_plugin() || dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) ||
           FAIL(error, "no NVIDIA driver was found (libcuda.so.1 does not load)");
}

const struct cuda_plugin *cuda_plugin_load(struct error *error)
{
    char path[PATH_MAX];
    if (!cuda_plugin_locate(path, error) || !is_worth_loading(error))
        return NULL;
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const struct cuda_plugin *plugin = library ? dlsym(library, CUDA_PLUGIN_SYMBOL) : NULL;
    if (!plugin) {
        error_format(error,
                     "the CUDA plug-in does not load (%s); it needs cuBLASLt and NCCL on the library path",
                     dlerror());
        return NULL;
    }
    if (strcmp(plugin->version, TRIREME_VERSION) != 0 || plugin->layout != CUDA_PLUGIN_LAYOUT) {
        error_format(error, "%s is from another build (version %s; this is %s); build the two together", path,
                     plugin->version, TRIREME_VERSION);
        return NULL;
    }
    return plugin;
}

struct probe_answer {
    bool found;
    struct cuda_devices devices;
    struct error error;
};

bool cuda_plugin_probe(struct cuda_devices *devices, struct error *error)
{
    struct probe_answer *answer =
        mmap(NULL, sizeof *answer, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (answer == MAP_FAILED)
        return FAIL(error, "no memory to look for GPUs: %s", strerror(errno));
    error_format(&answer->error, "the process that looks for GPUs did not finish; check nvidia-smi");

    pid_t child = fork();
    if (child == 0) {
        const struct cuda_plugin *plugin = cuda_plugin_load(&answer->error);
        answer->found = plugin && plugin->probe(&answer->devices, &answer->error);
        _exit(EXIT_SUCCESS);
    }
    while (child > 0 && waitpid(child, NULL, 0) < 0 && errno == EINTR)
        continue;

    bool found = answer->found;
    *devices = answer->devices;
    if (!found)
        *error = answer->error;
    munmap(answer, sizeof *answer);
    return found;
}
