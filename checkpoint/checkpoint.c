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

bool checkpoint_add_folder(struct checkpoint *checkpoint, const char *folder, const char *inner,
                           struct error *error)
{
    char *path = file_join(folder, inner);
    struct checkpoint added;
    bool ok = checkpoint_open(&added, path, error);
    free(path);
    size_t first_file = checkpoint->files.count;
    for (size_t i = 0; ok && i < added.tensors.count; i++) {
        struct tensor *tensor = &added.tensors.items[i];
        char *name = file_join(inner, tensor->name);
        free(tensor->name);
        tensor->name = name;
    }
    if (!ok || (added.tensors.count > 0 && checkpoint_find(checkpoint, added.tensors.items[0].name))) {
        checkpoint_close(&added);
        return ok;
    }
    for (size_t i = 0; i < added.files.count; i++)
        ARRAY_PUSH(&checkpoint->files, added.files.items[i]);
    for (size_t i = 0; i < added.tensors.count; i++) {
        struct tensor tensor = added.tensors.items[i];
        tensor.file += first_file;
        tensor.spare = true;
        ARRAY_PUSH(&checkpoint->tensors, tensor);
    }
    free(added.files.items);
    free(added.tensors.items);
    checkpoint_sort(checkpoint);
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
