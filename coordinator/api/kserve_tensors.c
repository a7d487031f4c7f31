#include "coordinator/api/kserve_tensors.h"

#include <endian.h>
#include <inttypes.h>
#include <math.h>

#include "base/utf8.h"

#define MAX_TENSORS 64

enum element_kind {
    ELEMENT_TEXT, /* preceded by its length, in `size` bytes */
    ELEMENT_BOOL,
    ELEMENT_UNSIGNED,
    ELEMENT_SIGNED,
    ELEMENT_FLOAT,
};

static const struct datatype {
    const char *name;
    enum element_kind kind;
    size_t size;
} datatypes[] = {
    {"BYTES", ELEMENT_TEXT, 4},      {"BOOL", ELEMENT_BOOL, 1},       {"UINT8", ELEMENT_UNSIGNED, 1},
    {"UINT16", ELEMENT_UNSIGNED, 2}, {"UINT32", ELEMENT_UNSIGNED, 4}, {"UINT64", ELEMENT_UNSIGNED, 8},
    {"INT8", ELEMENT_SIGNED, 1},     {"INT16", ELEMENT_SIGNED, 2},    {"INT32", ELEMENT_SIGNED, 4},
    {"INT64", ELEMENT_SIGNED, 8},    {"FP32", ELEMENT_FLOAT, 4},      {"FP64", ELEMENT_FLOAT, 8},
};

/* Instill's spellings are TYPE_STRING, TYPE_UINT32 and so on. */
static const struct datatype *find_datatype(const char *name)
{
    name += strncmp(name, "TYPE_", strlen("TYPE_")) == 0 ? strlen("TYPE_") : 0;
    for (size_t i = 0; i < COUNT_OF(datatypes); i++)
        if (strcmp(strcmp(name, "STRING") == 0 ? "BYTES" : name, datatypes[i].name) == 0)
            return &datatypes[i];
    return NULL;
}

static bool check_shape(const cJSON *shape, struct error *error)
{
    if (!cJSON_IsArray(shape))
        return FAIL(error, "shape must be a list");
    for (const cJSON *size = shape->child; size; size = size->next)
        if (cJSON_GetNumberValue(size) != 1)
            return FAIL(error, "its shape must be [1]; send one request for each prompt");
    return true;
}

static bool copy_element(const struct datatype *type, const cJSON *data, struct buffer *out,
                         struct error *error)
{
    if (!cJSON_IsArray(data))
        return FAIL(error, "it needs a list in data, or binary_data_size in its parameters");
    while (cJSON_IsArray(data) && data->child && !data->child->next)
        data = data->child;
    if (!(type->kind == ELEMENT_TEXT   ? cJSON_IsString(data)
          : type->kind == ELEMENT_BOOL ? cJSON_IsBool(data)
                                       : cJSON_IsNumber(data)))
        return FAIL(error, "data must hold one element of type %s", type->name);
    json_write_value(out, data);
    return true;
}

static bool write_float(uint64_t bits, size_t size, struct buffer *out, struct error *error)
{
    float narrow;
    double value;
    memcpy(&narrow, &(uint32_t){(uint32_t)bits}, sizeof narrow);
    memcpy(&value, &bits, sizeof value);
    value = size == sizeof narrow ? narrow : value;
    buffer_printf(out, "%.17g", value);
    return isfinite(value) || FAIL(error, "its element is not a finite number");
}

static bool decode_element(const struct datatype *type, const char *bytes, size_t length, struct buffer *out,
                           struct error *error)
{
    uint64_t bits = 0;
    memcpy(&bits, bytes, length < type->size ? 0 : type->size);
    bits = le64toh(bits);
    if (length != type->size + (type->kind == ELEMENT_TEXT ? bits : 0))
        return FAIL(error, "its %zu bytes are not one element of type %s", length, type->name);
    uint64_t sign = (uint64_t)1 << (8 * type->size - 1);
    switch (type->kind) {
    case ELEMENT_TEXT:
        json_write_bytes(out, bytes + type->size, bits);
        return utf8_valid_prefix(bytes + type->size, bits) == bits || FAIL(error, "its text is not UTF-8");
    case ELEMENT_BOOL:
        buffer_append_string(out, bits ? "true" : "false");
        return true;
    case ELEMENT_UNSIGNED:
        buffer_printf(out, "%" PRIu64, bits);
        return true;
    case ELEMENT_SIGNED:
        buffer_printf(out, "%" PRId64, (int64_t)((bits ^ sign) - sign));
        return true;
    default:
        return write_float(bits, type->size, out, error);
    }
}

/* Appends the element as JSON. `used` counts the binary bytes of the tensors so far. */
static bool write_element(const struct api_input *input, const cJSON *tensor, size_t *used,
                          struct buffer *out, struct error *error)
{
    const char *name = json_get_string(tensor, "datatype");
    const struct datatype *type = name ? find_datatype(name) : NULL;
    if (!type)
        return FAIL(error, "datatype must be BYTES, BOOL, FP32, FP64 or an integer type");
    int64_t length = -1;
    if (!check_shape(json_get(tensor, "shape"), error) ||
        !json_read_int64(json_get(tensor, "parameters"), "binary_data_size", 0,
                         (int64_t)(input->tail_length - *used), &length, error))
        return false;
    if (length < 0)
        return copy_element(type, json_get(tensor, "data"), out, error);
    *used += (size_t)length;
    return decode_element(type, input->tail + *used - length, (size_t)length, out, error);
}

static bool write_tensors(const struct api_input *input, struct buffer *out, struct error *error)
{
    const cJSON *tensors = json_get(input->body, "inputs");
    if (!cJSON_IsArray(tensors) || cJSON_GetArraySize(tensors) > MAX_TENSORS)
        return FAIL(error, "inputs must be a list of at most %d tensors", MAX_TENSORS);
    size_t used = 0;
    for (const cJSON *tensor = tensors->child; tensor; tensor = tensor->next) {
        const char *name = json_get_string(tensor, "name");
        if (!name)
            return FAIL(error, "each of inputs is an object with a string in name");
        for (const cJSON *earlier = tensors->child; earlier != tensor; earlier = earlier->next)
            if (strcmp(json_get_string(earlier, "name"), name) == 0)
                return FAIL(error, "inputs has %.100s twice", name);
        json_write_string(api_next_item(out), name);
        buffer_append_byte(out, ':');
        if (!write_element(input, tensor, &used, out, error)) {
            error_prefix(error, "input %.100s", name);
            return false;
        }
    }
    return used == input->tail_length ||
           FAIL(error, "%zu bytes follow the JSON, but the inputs' binary_data_size add up to %zu",
                input->tail_length, used);
}

cJSON *kserve_read_tensors(const struct api_input *input, struct error *error)
{
    struct buffer text = {0};
    buffer_append_byte(&text, '{');
    bool ok = write_tensors(input, &text, error);
    buffer_append_byte(&text, '}');
    cJSON *values = ok ? json_parse(text.data, text.length, error) : NULL;
    buffer_free(&text);
    return values;
}
