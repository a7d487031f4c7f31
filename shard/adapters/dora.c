#include "shard/adapters/dora.h"

#include <math.h>
#include <stdlib.h>

#include "shard/adapters/floats.h"

/* The base weight as it is stored, and the update as the product of `left` and `right`. */
struct updated_matrix {
    const struct checkpoint *checkpoint;
    const struct tensor *tensor;
    struct range rows;
    struct range columns;
    int32_t rank;
    const float *left;  /* [rows, rank] */
    const float *right; /* [rank, columns] */
    float scale;
    bool outputs_are_columns;
};

static void add_multiple(float *restrict values, const float *restrict addend, float factor, size_t count)
{
    for (size_t i = 0; i < count; i++)
        values[i] += factor * addend[i];
}

static void add_squares_of_row(const struct updated_matrix *matrix, size_t row, float *values,
                               double *squares)
{
    size_t width = (size_t)matrix->columns.count;
    for (size_t line = 0; line < (size_t)matrix->rank; line++)
        add_multiple(values, matrix->right + line * width,
                     matrix->scale * matrix->left[row * matrix->rank + line], width);
    for (size_t column = 0; column < width; column++)
        squares[matrix->outputs_are_columns ? column : row] += (double)values[column] * values[column];
}

static bool sum_squares(const struct updated_matrix *matrix, double *squares, struct error *error)
{
    int32_t at_once = adapter_rows_at_once(matrix->columns.count);
    for (int32_t done = 0; done < matrix->rows.count; done += at_once) {
        struct range some = {matrix->rows.first + done, MIN(at_once, matrix->rows.count - done)};
        float *values = adapter_read_floats(matrix->checkpoint, matrix->tensor, some, matrix->columns, error);
        if (!values)
            return false;
        for (size_t row = 0; row < (size_t)some.count; row++)
            add_squares_of_row(matrix, done + row, values + row * matrix->columns.count, squares);
        free(values);
    }
    return true;
}

bool dora_factors(const struct adapter_files *files, const struct adapted_module *module, float scale,
                  struct range outputs, float *factors, struct error *error)
{
    if (!module->whole && !module->base.tensor)
        return FAIL(error, "use_dora needs the base model's own weights; leave --load-format dummy out");
    struct range ranks = {0, (int32_t)module->a->shape[0]};
    struct range inputs = {0, (int32_t)module->a->shape[1]};
    float *a = adapter_read_floats(&files->tensors, module->a, ranks, inputs, error);
    float *b = adapter_read_floats(&files->tensors, module->b, outputs, ranks, error);
    float *magnitudes =
        adapter_read_floats(&files->tensors, module->magnitude, (struct range){0, 1}, outputs, error);
    double *squares = memory_new((size_t)outputs.count, sizeof *squares);
    bool ok = a && b && magnitudes;
    bool transposed = module->base.transposed;
    if (ok && transposed) {
        a = adapter_transpose(a, ranks.count, inputs.count);
        b = adapter_transpose(b, outputs.count, ranks.count);
    }
    struct updated_matrix matrix = {.checkpoint = module->whole ? &files->tensors : files->base.checkpoint,
                                    .tensor = module->whole ? module->whole : module->base.tensor,
                                    .rows = transposed ? inputs : outputs,
                                    .columns = transposed ? outputs : inputs,
                                    .rank = ranks.count,
                                    .left = transposed ? a : b,
                                    .right = transposed ? b : a,
                                    .scale = scale,
                                    .outputs_are_columns = transposed};
    ok = ok && sum_squares(&matrix, squares, error);
    for (int32_t i = 0; ok && i < outputs.count; i++)
        factors[i] = (float)(magnitudes[i] / sqrt(squares[i]));
    free(a);
    free(b);
    free(magnitudes);
    free(squares);
    return ok;
}
