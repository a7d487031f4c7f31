/* Products of each head with its own part of a matrix. */
#include "kernels/cpu/tuned.h"

/* So many rows pass a head's matrix while they and it stay in the level 2 cache. */
#define BAND_ROWS 48

struct product_job {
    const struct tuned *tuned;
    const struct head_product *product;
    int32_t rows;
    struct head_rows in;
    struct head_rows out;
};

/* Work items go through the bands of rows of each head in turn. */
static void multiply_band(void *argument, int32_t item, int32_t thread)
{
    (void)thread;
    const struct product_job *job = argument;
    const struct head_product *wanted = job->product;
    int32_t bands = DIVIDE_UP(job->rows, BAND_ROWS);
    enum dtype dtype = tuned_dtype_by_heads(job->tuned);
    size_t row = (size_t)(item % bands) * BAND_ROWS;
    size_t head = (size_t)(item / bands);
    size_t line = head * wanted->head_lines + wanted->lines.first;
    struct thin_product product = {
        .in = (const float *)job->in.values + row * job->in.row_stride + head * job->in.head_stride,
        .in_stride = (size_t)job->in.row_stride,
        .rows = MIN(BAND_ROWS, job->rows - (int32_t)row),
        .matrix = wanted->weight->panels + line * wanted->columns * dtype_size(dtype),
        .dtype = dtype,
        .stride = (size_t)wanted->columns,
        .lines = wanted->lines.count,
        .columns = (size_t)wanted->columns,
        .scale = 1,
        .out = (float *)job->out.values + row * job->out.row_stride + head * job->out.head_stride,
        .out_stride = (size_t)job->out.row_stride};
    for (int32_t i = 0; wanted->to_columns && i < product.rows; i++)
        memset(product.out + i * product.out_stride, 0, product.columns * sizeof(float));
    (wanted->to_columns ? job->tuned->kernels->expand : job->tuned->kernels->shrink)(&product);
}

void tuned_multiply_by_heads(struct backend *backend, int32_t rows, const struct head_product *product,
                             struct head_rows in, struct head_rows out)
{
    struct product_job job = {(struct tuned *)backend, product, rows, in, out};
    pool_run(job.tuned->pool, product->heads * DIVIDE_UP(rows, BAND_ROWS), multiply_band, &job);
}
