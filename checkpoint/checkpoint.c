#include "checkpoint/checkpoint.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "checkpoint/quantized_tensor.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"

static bool add_indexed_files(struct checkpoint *checkpoint, const char *folder, struct error *error)
{
    cJSON *index = json_parse_file(folder, INDEX_FILE, error);
    if (!index)
        return false;
    const cJSON *map = json_get(index, "weight_map");
    bool ok =
        (cJSON_IsObject(map) && map->child) || FAIL(error, "%s/" INDEX_FILE " has no weight_map", folder);
    for (const cJSON *entry = ok ? map->child : NULL; ok && entry; entry = entry->next)
        ok = cJSON_IsString(entry)
                 ? safetensors_add(checkpoint, folder, entry->valuestring, error)
                 : FAIL(error, "%s/" INDEX_FILE " names no file for %s", folder, entry->string);
    cJSON_Delete(index);
    return ok;
}

bool checkpoint_open(struct checkpoint *checkpoint, const char *folder, struct error *error)
{
    *checkpoint = (struct checkpoint){0};
    ARRAY_RESERVE(&checkpoint->tensors, 1);
    bool indexed = !file_exists(folder, SINGLE_FILE) && file_exists(folder, INDEX_FILE);
    if (!(indexed ? add_indexed_files(checkpoint, folder, error)
                  : safetensors_add(checkpoint, folder, SINGLE_FILE, error)))
        return false;

    struct tensor *tensors = checkpoint->tensors.items;
    checkpoint_sort(checkpoint);
    for (size_t i = 1; i < checkpoint->tensors.count; i++)
        if (strcmp(tensors[i - 1].name, tensors[i].name) == 0)
            return FAIL(error, "tensor %s is in both %s and %s", tensors[i].name,
                        checkpoint->files.items[tensors[i - 1].file].path,
                        checkpoint->files.items[tensors[i].file].path);
    return true;
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        struct quantized_tensor *quantized = checkpoint->tensors.items[i].quantized;
        if (quantized)
            free(quantized->codes.name);
        free(quantized);
    }
    safetensors_close(checkpoint);
}

bool checkpoint_read(const struct checkpoint *checkpoint, const struct tensor *tensor, struct range rows,
                     struct range columns, void *out, struct error *error)
{
    if (tensor->quantized)
        return quantized_read_floats(checkpoint, tensor->quantized, rows, columns, out, error);
    return safetensors_read(checkpoint, tensor, rows, columns, out, error);
}
