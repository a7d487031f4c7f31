/* The reference back end's mixture of experts. */
#include <math.h>

#include "kernels/cpu/reference.h"

static bool is_chosen(struct expert_routing routing, const float *logits, int32_t expert)
{
    int32_t better = 0;
    for (int32_t other = 0; other < routing.experts; other++)
        better += logits[other] > logits[expert] || (logits[other] == logits[expert] && other < expert);
    return better < routing.per_token;
}

static double share_of(struct expert_routing routing, const float *logits, int32_t expert)
{
    double total = 0;
    for (int32_t other = 0; other < routing.experts; other++)
        if (!routing.renormalize || is_chosen(routing, logits, other))
            total += exp((double)logits[other] - logits[expert]);
    return 1 / total;
}

static void mix_experts(struct backend *backend, int32_t rows, const void *in, const struct mixture *mixture,
                        float *out)
{
    struct expert_routing routing = mixture->routing;
    size_t hidden = (size_t)mixture->router->shape.inputs;
    float *logits = ((struct reference *)backend)->expert_row;
    float *gated = logits + routing.experts;
    float *output = gated + routing.width;
    memset(out, 0, rows * hidden * sizeof *out);
    for (size_t start = 0; start < rows * hidden; start += hidden) {
        backend->ops->linear(backend, 1, (const float *)in + start, mixture->router, logits, DTYPE_FLOAT32);
        for (int32_t expert = 0; expert < routing.experts; expert++) {
            if (!is_chosen(routing, logits, expert))
                continue;
            backend->ops->gated_linear(backend, 1, (const float *)in + start,
                                       mixture->experts[expert].gate_up, gated);
            backend->ops->linear(backend, 1, gated, mixture->experts[expert].down, output, DTYPE_FLOAT32);
            double share = share_of(routing, logits, expert);
            for (size_t i = 0; i < hidden; i++)
                out[start + i] += (float)(share * output[i]);
        }
    }
}

void reference_add_mixture(struct ops *ops)
{
    ops->mix_experts = mix_experts;
}
