/* The case of hyper-connections: a first block, one in the middle, and the end of the model. */
#include "kernels/check/cases.h"

enum {
    ROWS = 18
};

struct streams_call {
    struct trial *trial;
    struct stream_mixing mixing;
    struct norm norm;
    float *partial;
    float *streams;
    float *weights;
    void *out;
};

static void mix(void *context, const struct batch *batch)
{
    const struct streams_call *call = context;
    call->trial->ops->sum_and_mix(call->trial->backend, batch->row_count, call->partial, call->streams,
                                  call->weights, &call->mixing, &call->norm, call->out);
}

static void run_streams(struct trial *trial)
{
    enum dtype dtype = trial->backend->activation_dtype;
    struct streams_call call = {trial, .mixing = *(const struct stream_mixing *)trial->detail};
    size_t hidden = (size_t)trial->options->max_hidden_size;
    size_t width = (size_t)call.mixing.streams * hidden;
    size_t logits = (size_t)stream_logits(&call.mixing);
    size_t weights = (size_t)ROWS * stream_weights(call.mixing.streams);
    call.mixing.projection = trial_array(trial, logits * width, DTYPE_FLOAT32, 0.125F);
    call.mixing.biases = trial_array(trial, logits, DTYPE_FLOAT32, 1);
    call.mixing.scales = trial_upload(trial, (float[]){0.5F, 1, 0.75F}, 3 * sizeof(float));
    call.norm = (struct norm){trial_array(trial, hidden, DTYPE_FLOAT32, 1), .epsilon = 1e-6F,
                              .width = (int32_t)hidden};
    call.streams = trial_array(trial, ROWS * width, DTYPE_FLOAT32, 1);
    call.weights = trial_array(trial, weights, DTYPE_FLOAT32, 1);
    call.out = trial_array(trial, ROWS * hidden, dtype, 1);
    for (int block = 0; block < 3; block++) {
        call.mixing.is_first = block == 0;
        call.mixing.is_last = block == 2;
        call.partial = trial_array(trial, ROWS * hidden, DTYPE_FLOAT32, 1);
        trial_step_rows(trial, ROWS, mix, &call);
        trial_record(trial, call.out, ROWS * hidden, dtype);
        trial_record(trial, call.weights, weights, DTYPE_FLOAT32);
    }
    trial_record(trial, call.streams, ROWS * width, DTYPE_FLOAT32);
}

/* Wide enough for several blocks to share a row. */
static void widen_rows(const struct backend_options *model, const void *detail, struct backend_options *small)
{
    (void)detail;
    small->max_hidden_size = trial_size_like(model->max_hidden_size, 160);
}

const struct trial_case trial_streams = {widen_rows, run_streams};
