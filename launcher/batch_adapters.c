#include "launcher/batch_adapters.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "checkpoint/fingerprint.h"
#include "hub/cache.h"

/* The path that one value of --lora-modules gives to `name`, or NULL. The caller frees it. */
static char *path_in(const char *value, const char *name)
{
    if (strncmp(value, name, strlen(name)) == 0 && value[strlen(name)] == '=')
        return memory_duplicate_string(value + strlen(name) + 1);
    struct error ignored;
    cJSON *json = json_parse(value, strlen(value), &ignored);
    bool is_list = cJSON_IsArray(json);
    char *path = NULL;
    for (const cJSON *item = is_list ? json->child : json; item && !path;
         item = is_list ? item->next : NULL) {
        const char *named = json_get_string(item, "name");
        if (named && strcmp(named, name) == 0 && json_get_string(item, "path"))
            path = memory_duplicate_string(json_get_string(item, "path"));
    }
    cJSON_Delete(json);
    return path;
}

/* Where the server finds the adapter of that name, or NULL. The caller frees it. */
static char *folder_of(const struct adapter_options *options, const char *name)
{
    const struct name_list lists[] = {options->modules, options->prompt_modules};
    char *path = NULL;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (int32_t j = 0; !path && j < lists[i].count; j++)
            path = path_in(lists[i].items[j], name);
    struct error ignored; /* the server will say why the request fails */
    char *folder = path ? hub_resolve(path, NULL, HUB_ADAPTER, &ignored)
                   : options->folder && hub_is_inner_path(name) ? file_join(options->folder, name)
                                                                : NULL;
    free(path);
    return folder;
}

static uint32_t hash_content(const char *folder)
{
    struct checkpoint checkpoint = {0};
    struct error ignored;
    uint64_t weights = 0;
    if (safetensors_open(&checkpoint, folder, ADAPTER_WEIGHTS_FILE, &ignored))
        fingerprint_contents(&checkpoint, &weights, &ignored);
    safetensors_close(&checkpoint);
    return (uint32_t)random_at(weights, file_hash(folder, ADAPTER_CONFIG_FILE));
}

static int compare_names(const void *first, const void *second)
{
    return strcmp(((const struct batch_adapter *)first)->name, ((const struct batch_adapter *)second)->name);
}

static const struct batch_adapter *meet(struct batch_adapters *adapters, char *name, bool is_path)
{
    struct batch_adapter **known =
        tfind(&(struct batch_adapter){.name = name}, &adapters->met, compare_names);
    if (known)
        return *known;
    struct error ignored;
    struct batch_adapter *adapter = memory_new(1, sizeof *adapter);
    adapter->name = memory_duplicate_string(name);
    adapter->folder = is_path ? hub_resolve(name, NULL, HUB_ADAPTER, &ignored)
                              : folder_of(&adapters->options->adapters, name);
    adapter->stamp = adapter->folder ? adapter_stamp(adapter->folder) : 0;
    adapter->hash = adapter->stamp ? hash_content(adapter->folder) : 0;
    CHECK(tsearch(adapter, &adapters->met, compare_names));
    return adapter;
}

void batch_adapters_init(struct batch_adapters *adapters, const struct coordinator_options *options,
                         const char *own_folder)
{
    *adapters = (struct batch_adapters){.options = options};
    /* The server's own hash of the weights covers its content. */
    if (own_folder)
        adapters->own = (struct batch_adapter){.folder = memory_duplicate_string(own_folder),
                                               .stamp = adapter_stamp(own_folder)};
}

static void free_adapter(void *node)
{
    struct batch_adapter *adapter = node;
    free(adapter->name);
    free(adapter->folder);
    free(adapter);
}

void batch_adapters_free(struct batch_adapters *adapters)
{
    free(adapters->own.folder);
    tdestroy(adapters->met, free_adapter);
}

bool batch_adapters_hash(struct batch_adapters *adapters, const struct batch_request *request, uint32_t *hash,
                         struct error *error)
{
    const struct batch_adapter *adapter = request->adapter_path && adapters->options->api.runtime_adapters
                                              ? meet(adapters, request->adapter_path, true)
                                          : request->model ? meet(adapters, request->model, false)
                                                           : NULL;
    if (!adapter || (!adapter->stamp && adapters->own.folder))
        adapter = &adapters->own;
    *hash = adapter->hash;
    return !adapter->folder || adapter_stamp(adapter->folder) == adapter->stamp ||
           FAIL(error, "the files of the adapter %s changed during the run", adapter->folder);
}
