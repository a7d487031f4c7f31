/* The input is a safetensors file or, if it starts with a brace, only the header of one. Its metadata may
 * hold a `quantization_config`. Every tensor of a file that opens can be read. */
#include "checkpoint/module_formats.h"
#include "checkpoint/quantized_tensor.h"
#include "tests/fuzz/fuzz.h"

#define DATA_BYTES 8192
#define MOST_ROWS 3
#define MOST_COLUMNS 70

static void write_file(const char *data, size_t size)
{
    struct buffer file = {0};
    bool header_alone = size > 0 && data[0] == '{';
    if (header_alone)
        buffer_append(&file, &(uint64_t){size}, sizeof(uint64_t));
    buffer_append(&file, data, size);
    /* Mostly zeros, which are valid in a group index. */
    for (uint64_t i = 0; header_alone && i < DATA_BYTES / sizeof i; i++)
        buffer_append(&file, &(uint64_t){size % 4 ? 0 : random_at(size, i)}, sizeof i);
    fuzz_write("model.safetensors", buffer_text(&file), file.length);
    buffer_free(&file);
}

static struct range last_of(int64_t size, int32_t most)
{
    int32_t count = (int32_t)MIN(size, most);
    return (struct range){(int32_t)(size - count), count};
}

static void read_corner(const struct checkpoint *checkpoint, const struct tensor *tensor)
{
    CHECK(checkpoint_find(checkpoint, tensor->name));
    if (!tensor->quantized && (tensor->rank < 1 || tensor->rank > 2 || tensor->element_bytes == 0 ||
                               tensor->shape[0] == 0 || tensor->shape[tensor->rank - 1] == 0))
        return;
    int64_t all_rows = 1;
    for (int32_t axis = 0; axis < tensor->rank - 1; axis++)
        all_rows *= tensor->shape[axis];
    struct range rows = last_of(all_rows, MOST_ROWS);
    struct range columns = last_of(tensor->shape[tensor->rank - 1], MOST_COLUMNS);
    void *values = memory_new((size_t)rows.count * columns.count,
                              tensor->quantized ? sizeof(float) : (size_t)tensor->element_bytes);
    struct error error;
    CHECK(checkpoint_read(checkpoint, tensor, rows, columns, values, &error) || tensor->quantized);
    free(values);
}

static cJSON *parse_header(const char *data, size_t size, struct error *error)
{
    uint64_t length = 0;
    if (size < sizeof length || data[0] == '{')
        return json_parse(data, size, error);
    memcpy(&length, data, sizeof length);
    return json_parse(data + sizeof length, MIN(length, size - sizeof length), error);
}

/* A rule gives only formats that the config declares. */
static void match_rules(const struct quantization_config *config, const struct tensor *tensor)
{
    const char *const names[] = {tensor->name, "model.layers.0.mlp.experts.0.up_proj"};
    enum weight_format format =
        module_format(&config->modules, names, COUNT_OF(names), config->modules.others);
    CHECK(format == WEIGHT_FLOAT || config->schemes[format].is_declared);
}

void fuzz_one(const char *data, size_t size)
{
    write_file(data, size);
    struct error error;
    cJSON *header = parse_header(data, size, &error);
    const cJSON *metadata = json_get(header, "__metadata__");
    struct checkpoint checkpoint;
    struct quantization_config config = {0};
    if (checkpoint_open(&checkpoint, fuzz_folder(), &error) &&
        quantization_config_read(fuzz_folder(), metadata, &config, &error) &&
        quantized_tensors_join(&checkpoint, &config, &error))
        for (size_t i = 0; i < checkpoint.tensors.count; i++) {
            read_corner(&checkpoint, &checkpoint.tensors.items[i]);
            match_rules(&config, &checkpoint.tensors.items[i]);
        }
    checkpoint_close(&checkpoint);
    cJSON_Delete(header);
}
