#include "common/fingerprint.h"

#include <string.h>
#include <unistd.h>

#include "common/activity.h"
#include "common/hash.h"

#define SAMPLE_BYTES ((uint64_t)64)

static uint64_t hash_tensor(uint64_t hash, const struct checkpoint *checkpoint, const struct tensor *tensor)
{
    hash = hash_bytes(hash, tensor->name, strlen(tensor->name));
    hash = hash_bytes(hash, tensor->shape, tensor->rank * sizeof *tensor->shape);
    uint64_t bytes = (uint64_t)tensor->element_bytes;
    for (int32_t i = 0; i < tensor->rank; i++)
        bytes *= (uint64_t)tensor->shape[i];
    uint64_t length = MIN(bytes, SAMPLE_BYTES);
    for (uint64_t half = 0; half <= 2; half++) {
        char sample[SAMPLE_BYTES];
        ssize_t count = pread(checkpoint->files.items[tensor->file].descriptor, sample, length,
                              (off_t)(tensor->offset + (bytes - length) * half / 2));
        hash = hash_bytes(hash, sample, (size_t)MAX(count, 0));
    }
    return hash;
}

uint64_t fingerprint_checkpoint(const struct checkpoint *checkpoint)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        hash = hash_tensor(hash, checkpoint, &checkpoint->tensors.items[i]);
        activity_note();
    }
    return hash;
}
