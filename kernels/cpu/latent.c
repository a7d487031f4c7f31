/* The products of latent attention with each head's two matrices; host_latent.h has the rest. */
#include "kernels/cpu/tuned.h"

/* So many rows pass a head's matrix while they and it stay in the level 2 cache. */
#define BAND_ROWS 48

struct latent_job {
    const struct tuned *tuned;
    const struct latent *latent;
    const struct weight *expansion;
    int32_t rows;
    const float *queries;
    float *out;
};

/* Work items go through the bands of rows of each head in turn. */
static struct thin_product product_of(const struct latent_job *job, int32_t item, int32_t first_line,
                                      size_t *row, size_t *head)
{
    const struct latent_shape *shape = &job->latent->shape;
    int32_t bands = DIVIDE_UP(job->rows, BAND_ROWS);
    enum dtype dtype = tuned_dtype_by_heads(job->tuned);
    *row = (size_t)(item % bands) * BAND_ROWS;
    *head = (size_t)(item / bands);
    size_t line = *head * (shape->unrotated + shape->value_size) + first_line;
    return (struct thin_product){.rows = MIN(BAND_ROWS, job->rows - (int32_t)*row),
                                 .matrix = job->expansion->panels + line * shape->rank * dtype_size(dtype),
                                 .dtype = dtype,
                                 .stride = (size_t)shape->rank,
                                 .columns = (size_t)shape->rank,
                                 .scale = 1};
}

static void absorb(void *argument, int32_t item, int32_t thread)
{
    (void)thread;
    const struct latent_job *job = argument;
    const struct latent_shape *shape = &job->latent->shape;
    size_t query_size = (size_t)shape->unrotated + shape->rotated;
    size_t row;
    size_t head;
    struct thin_product product = product_of(job, item, 0, &row, &head);
    product.lines = shape->unrotated;
    product.in_stride = shape->heads * query_size;
    product.in = job->queries + row * product.in_stride + head * query_size;
    product.out_stride = (size_t)qkv_width(&job->latent->absorbed.heads);
    product.out =
        job->latent->qkv + row * product.out_stride + head * (shape->rotated + shape->rank) + shape->rotated;
    for (int32_t i = 0; i < product.rows; i++)
        memset(product.out + i * product.out_stride, 0, product.columns * sizeof(float));
    job->tuned->kernels->expand(&product);
}

static void make_values(void *argument, int32_t item, int32_t thread)
{
    (void)thread;
    const struct latent_job *job = argument;
    const struct latent_shape *shape = &job->latent->shape;
    size_t row;
    size_t head;
    struct thin_product product = product_of(job, item, shape->unrotated, &row, &head);
    product.lines = shape->value_size;
    product.in_stride = (size_t)shape->heads * shape->rank;
    product.in = job->latent->results + row * product.in_stride + head * shape->rank;
    product.out_stride = (size_t)shape->heads * shape->value_size;
    product.out = job->out + row * product.out_stride + head * shape->value_size;
    job->tuned->kernels->shrink(&product);
}

void tuned_latent_attention(struct backend *backend, const struct batch *batch, const struct latent *latent,
                            const struct latent_layer *layer, void *queries, void *out)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct latent_job job = {tuned, latent, layer->expansion, batch->row_count, queries, out};
    int32_t items = latent->shape.heads * DIVIDE_UP(batch->row_count, BAND_ROWS);
    pool_run(tuned->pool, items, absorb, &job);
    host_latent_attend(backend, batch, latent, layer, queries);
    pool_run(tuned->pool, items, make_values, &job);
}
