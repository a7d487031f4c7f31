/* The reference back end's products with the two matrices of each head of latent attention. */
#include "kernels/cpu/reference.h"

static double element_of(const struct latent_shape *shape, const struct weight *expansion, size_t head,
                         size_t line, size_t column)
{
    return dtype_load(expansion->values, expansion->dtype,
                      (head * (shape->unrotated + shape->value_size) + line) * shape->rank + column);
}

static void latent_attention(struct backend *backend, const struct batch *batch, const struct latent *latent,
                             const struct latent_layer *layer, void *queries, void *out)
{
    const struct latent_shape *shape = &latent->shape;
    size_t heads = (size_t)shape->heads;
    size_t rank = (size_t)shape->rank;
    /* An index counts through each row's heads. A row of `latent->qkv` has one more, its key. */
    for (size_t index = 0; index < batch->row_count * heads; index++) {
        const float *query = (const float *)queries + index * (shape->unrotated + shape->rotated);
        float *absorbed = latent->qkv + (index + index / heads) * (shape->rotated + rank) + shape->rotated;
        for (size_t column = 0; column < rank; column++) {
            double sum = 0;
            for (size_t i = 0; i < (size_t)shape->unrotated; i++)
                sum += query[i] * element_of(shape, layer->expansion, index % heads, i, column);
            absorbed[column] = (float)sum;
        }
    }
    host_latent_attend(backend, batch, latent, layer, queries);
    for (size_t index = 0; index < batch->row_count * heads; index++) {
        for (size_t i = 0; i < (size_t)shape->value_size; i++) {
            double sum = 0;
            for (size_t column = 0; column < rank; column++)
                sum += latent->results[index * rank + column] *
                       element_of(shape, layer->expansion, index % heads, shape->unrotated + i, column);
            ((float *)out)[index * shape->value_size + i] = (float)sum;
        }
    }
}

void reference_add_latent(struct ops *ops)
{
    ops->latent_attention = latent_attention;
}
