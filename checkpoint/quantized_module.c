/* Finds, checks and reads the tensors of one quantized module. */
#include "checkpoint/quantized_module.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/buffer.h"

char *module_tensor_name(const struct module *module, const char *leaf)
{
    struct buffer name = {0};
    buffer_printf(&name, "%.*s%c%s", module->stem, module->name, module->separator, leaf);
    return name.data;
}

struct tensor *module_find(const struct module *module, const char *leaf)
{
    char *name = module_tensor_name(module, leaf);
    struct tensor *tensor = (struct tensor *)checkpoint_find(module->checkpoint, name);
    free(name);
    return tensor;
}

bool module_take(const struct module *module, const char *leaf, bool required, struct tensor *copy)
{
    struct tensor *tensor = module_find(module, leaf);
    if (!tensor)
        return !required || FAIL(module->error, "tensor %.*s%c%s is missing from the checkpoint",
                                 module->stem, module->name, module->separator, leaf);
    tensor->spare = true;
    *copy = *tensor;
    return true;
}

int64_t module_element_count(const struct tensor *tensor)
{
    int64_t count = 1;
    for (int32_t i = 0; i < tensor->rank; i++)
        count *= tensor->shape[i];
    return count;
}

bool module_require(const struct module *module, struct tensor *tensor, const char *type, int64_t rows,
                    int64_t columns)
{
    if (!tensor->name)
        return true;
    if (type ? !tensor_has_type(tensor, type) : tensor->dtype == DTYPE_AUTO)
        return FAIL(module->error, "tensor %s has dtype %s; supported: %s", tensor->name, tensor->stored_type,
                    type ? type : "BF16, F16, F32");
    bool fits = tensor->rank == 2 ? tensor->shape[0] == rows && tensor->shape[1] == columns
                                  : tensor->rank < 2 && MIN(rows, columns) == 1 &&
                                        module_element_count(tensor) == rows * columns;
    if (!fits)
        return FAIL(module->error,
                    "tensor %s has the wrong shape: its codes and quantization_config imply [%" PRId64
                    ", %" PRId64 "]",
                    tensor->name, rows, columns);
    tensor->rank = 2;
    tensor->shape[0] = rows;
    tensor->shape[1] = columns;
    return true;
}

bool module_set_shape(const struct module *module, int64_t outputs, int64_t inputs)
{
    struct quantized_tensor *matrix = module->matrix;
    if (MIN(outputs, inputs) < 1 || MAX(outputs, inputs) > MODULE_MAX_SIDE ||
        outputs * matrix->experts > INT32_MAX / 2)
        return FAIL(module->error, "tensor %s stands for a matrix of [%" PRId64 ", %" PRId64 "]",
                    module->name, outputs, inputs);
    matrix->outputs = (int32_t)outputs;
    matrix->inputs = (int32_t)inputs;
    matrix->group_size = matrix->group_size ? matrix->group_size : matrix->inputs;
    matrix->groups = DIVIDE_UP(matrix->inputs, matrix->group_size);
    return true;
}

void *module_read_part(const struct checkpoint *checkpoint, const struct tensor *tensor, struct range rows,
                       struct range columns, struct error *error)
{
    void *values = memory_new((size_t)rows.count * columns.count, (size_t)tensor->element_bytes);
    if (tensor->rank == 3 ? stack_read(checkpoint, tensor, rows, columns, values, error)
                          : checkpoint_read(checkpoint, tensor, rows, columns, values, error))
        return values;
    free(values);
    return NULL;
}
