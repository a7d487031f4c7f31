/* The activations that stand alone, and are no gate of an MLP. */
#pragma once

#include "kernels/cuda/device.cuh"

DEVICE float sigmoid(float value)
{
    return 1 / (1 + expf(-value));
}

/* Five instructions, and within a few roundings of float32. */
DEVICE float fast_silu(float value)
{
    return __fdividef(value, 1 + fast_exp2(-LOG2_E * value));
}

DEVICE float activate_alone(enum activation activation, float value)
{
    switch (activation) {
    case ACTIVATION_GELU:
        return value / 2 * erfcf(value * -(float)M_SQRT1_2);
    case ACTIVATION_RELU:
        return value < 0 ? 0 : value;
    case ACTIVATION_RELU_SQUARED:
        return value < 0 ? 0 : value * value;
    case ACTIVATION_TANH:
        return tanhf(value);
    case ACTIVATION_SIGMOID:
        return sigmoid(value);
    default:
        return activate(activation, value);
    }
}
