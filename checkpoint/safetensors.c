/* A safetensors file is a 64-bit length, that much JSON, and the tensors' bytes. */
#include "checkpoint/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json.h"

#define MAX_HEADER_BYTES (100 * MIB)

static bool read_at(const struct checkpoint_file *file, void *out, size_t bytes, uint64_t offset,
                    struct error *error)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pread(file->descriptor, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (count == 0)
            return FAIL(error, "%s is truncated at byte %" PRIu64 "; download it again", file->path,
                        offset + done);
        if (count < 0 && errno != EINTR)
            return FAIL(error, "cannot read %s: %s", file->path, strerror(errno));
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

static bool read_sizes(const cJSON *list, int64_t *sizes, int32_t capacity, int32_t *count)
{
    *count = 0;
    if (!cJSON_IsArray(list))
        return false;
    for (const cJSON *item = list->child; item; item = item->next, ++*count)
        if (*count == capacity || !json_to_integer(item, &sizes[*count]) || sizes[*count] < 0)
            return false;
    return true;
}

static void set_type(struct tensor *tensor, const char *name)
{
    static const struct {
        const char *name;
        enum dtype dtype;
        int32_t bytes;
    } types[] = {{"BF16", DTYPE_BFLOAT16, 2}, {"F16", DTYPE_FLOAT16, 2}, {"F32", DTYPE_FLOAT32, 4},
                 {"F8_E4M3", DTYPE_AUTO, 1},  {"I8", DTYPE_AUTO, 1},     {"I32", DTYPE_AUTO, 4},
                 {"I64", DTYPE_AUTO, 8},      {"U8", DTYPE_AUTO, 1},     {"F8_E8M0", DTYPE_AUTO, 1}};
    snprintf(tensor->stored_type, sizeof tensor->stored_type, "%s", name);
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        if (strcmp(name, types[i].name) == 0) {
            tensor->dtype = types[i].dtype;
            tensor->element_bytes = types[i].bytes;
        }
    }
}

/* Gives where the tensor's bytes end, counted from the end of the header. */
static bool parse_tensor(const cJSON *entry, struct tensor *tensor, uint64_t *end)
{
    const char *type = json_get_string(entry, "dtype");
    int64_t offsets[2];
    int32_t count;
    if (!type || !read_sizes(json_get(entry, "shape"), tensor->shape, TENSOR_MAX_RANK, &tensor->rank) ||
        !read_sizes(json_get(entry, "data_offsets"), offsets, 2, &count) || count != 2 ||
        offsets[0] > offsets[1])
        return false;
    set_type(tensor, type);
    tensor->offset += (uint64_t)offsets[0];
    *end = (uint64_t)offsets[1];
    int64_t bytes = tensor->element_bytes;
    if (bytes == 0)
        return true;
    for (int32_t i = 0; i < tensor->rank; i++)
        if (__builtin_mul_overflow(bytes, tensor->shape[i], &bytes))
            return false;
    return bytes == offsets[1] - offsets[0];
}

static cJSON *read_header(const struct checkpoint_file *file, uint64_t *data_start, struct error *error)
{
    uint64_t length;
    if (!read_at(file, &length, sizeof length, 0, error))
        return NULL;
    if (length > MAX_HEADER_BYTES) {
        bool pointer = memcmp(&length, "version ", sizeof length) == 0;
        error_format(error, "%s is %s", file->path,
                     pointer ? "a Git LFS pointer, not the weights; run git lfs pull"
                             : "not a safetensors file; download it again");
        return NULL;
    }
    char *text = memory_new(length, 1);
    cJSON *header = NULL;
    if (read_at(file, text, length, sizeof length, error)) {
        header = json_parse(text, length, error);
        if (!header)
            error_prefix(error, "%s has a broken header", file->path);
    }
    free(text);
    *data_start = sizeof length + length;
    return header;
}

bool safetensors_add(struct checkpoint *checkpoint, const char *folder, const char *name, struct error *error)
{
    struct checkpoint_file file = {.path = file_join(folder, name)};
    for (size_t i = 0; i < checkpoint->files.count; i++) {
        if (strcmp(checkpoint->files.items[i].path, file.path) == 0) {
            free(file.path);
            return true;
        }
    }
    file.descriptor = open(file.path, O_RDONLY | O_CLOEXEC);
    bool ok = (file.descriptor >= 0 && fstat(file.descriptor, &file.opened) == 0) ||
              FAIL(error, "cannot open %s: %s", file.path, strerror(errno));
    ARRAY_PUSH(&checkpoint->files, file);
    uint64_t data_start;
    cJSON *header = ok ? read_header(&file, &data_start, error) : NULL;
    if (!header)
        return false;

    uint64_t needed = data_start;
    ok = cJSON_IsObject(header) || FAIL(error, "%s has a broken header: it is no JSON object", file.path);
    for (const cJSON *entry = header->child; ok && entry; entry = entry->next) {
        if (strcmp(entry->string, "__metadata__") == 0)
            continue;
        struct tensor tensor = {.name = memory_duplicate_string(entry->string),
                                .file = checkpoint->files.count - 1,
                                .offset = data_start};
        uint64_t end = 0;
        ok = parse_tensor(entry, &tensor, &end) ||
             FAIL(error, "%s has a broken header: the dtype, shape and offsets of %s do not agree", file.path,
                  tensor.name);
        ARRAY_PUSH(&checkpoint->tensors, tensor);
        needed = MAX(needed, data_start + end);
    }
    cJSON_Delete(header);
    if (ok && needed > (uint64_t)file.opened.st_size)
        return FAIL(error,
                    "%s is truncated: it has %jd bytes and its header describes %" PRIu64
                    "; download it again",
                    file.path, (intmax_t)file.opened.st_size, needed);
    return ok;
}

static int by_name(const void *left, const void *right)
{
    return strcmp(((const struct tensor *)left)->name, ((const struct tensor *)right)->name);
}

void checkpoint_sort(struct checkpoint *checkpoint)
{
    qsort(checkpoint->tensors.items, checkpoint->tensors.count, sizeof(struct tensor), by_name);
}

bool safetensors_open(struct checkpoint *checkpoint, const char *folder, const char *name,
                      struct error *error)
{
    *checkpoint = (struct checkpoint){0};
    ARRAY_RESERVE(&checkpoint->tensors, 1);
    if (!safetensors_add(checkpoint, folder, name, error))
        return false;
    checkpoint_sort(checkpoint);
    return true;
}

void safetensors_close(struct checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->files.count; i++) {
        if (checkpoint->files.items[i].descriptor >= 0)
            close(checkpoint->files.items[i].descriptor);
        free(checkpoint->files.items[i].path);
    }
    for (size_t i = 0; i < checkpoint->tensors.count; i++)
        free(checkpoint->tensors.items[i].name);
    free(checkpoint->files.items);
    free(checkpoint->tensors.items);
    *checkpoint = (struct checkpoint){0};
}

const struct tensor *checkpoint_find(const struct checkpoint *checkpoint, const char *name)
{
    struct tensor key = {.name = (char *)name};
    if (checkpoint->tensors.count == 0)
        return NULL;
    return bsearch(&key, checkpoint->tensors.items, checkpoint->tensors.count, sizeof key, by_name);
}

bool safetensors_read(const struct checkpoint *checkpoint, const struct tensor *tensor, struct range rows,
                      struct range columns, void *out, struct error *error)
{
    const struct checkpoint_file *file = &checkpoint->files.items[tensor->file];
    size_t size = (size_t)tensor->element_bytes;
    size_t stride = (size_t)tensor->shape[tensor->rank - 1] * size;
    size_t width = columns.count * size;
    uint64_t start = tensor->offset + rows.first * stride + columns.first * size;
    if (width == stride)
        return read_at(file, out, rows.count * width, start, error);
    for (int32_t row = 0; row < rows.count; row++)
        if (!read_at(file, (char *)out + row * width, width, start + row * stride, error))
            return false;
    return true;
}

bool safetensors_read_bytes(const struct checkpoint *checkpoint, const struct tensor *tensor, uint64_t first,
                            size_t count, void *out, struct error *error)
{
    return read_at(&checkpoint->files.items[tensor->file], out, count, tensor->offset + first, error);
}

static uint64_t nanoseconds(struct timespec time)
{
    return (uint64_t)time.tv_sec * 1000000000U + (uint64_t)time.tv_nsec;
}

/* A writer can set the modification time back, as `cp -p` does, but not the change time. The change time also
 * moves when the file's last link is removed, but after that nobody can open the file to write. */
static bool may_have_changed(const struct stat *before, const struct stat *now)
{
    return now->st_size != before->st_size || nanoseconds(now->st_mtim) != nanoseconds(before->st_mtim) ||
           (now->st_nlink > 0 && nanoseconds(now->st_ctim) != nanoseconds(before->st_ctim));
}

uint64_t checkpoint_changes(const struct checkpoint *checkpoint, const char **path)
{
    uint64_t changes = 0;
    for (size_t i = 0; i < checkpoint->files.count; i++) {
        const struct checkpoint_file *file = &checkpoint->files.items[i];
        struct stat now = {0};
        if (fstat(file->descriptor, &now) == 0 && !may_have_changed(&file->opened, &now))
            continue;
        changes = random_at(random_at(changes, i), nanoseconds(now.st_ctim)) | 1;
        if (path)
            *path = file->path;
    }
    return changes;
}
