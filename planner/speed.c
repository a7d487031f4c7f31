#include "planner/speed.h"

#include <math.h>

#include "kernels/cuda/scratch.h"
#include "planner/attention.h"
#include "shard/memory/limits.h"

/* The shares of the makers' figures that good kernels reach, and the time between a layer's kernels. */
#define MEMORY_SHARE 0.85
#define ARITHMETIC_SHARE 0.65
#define WIRE_SHARE 0.7
#define LAYER_GAP_SECONDS 16e-6
/* For each value of a recurrent state, a token costs up to three multiplications and additions. */
#define STATE_OPERATIONS 6

struct replica {
    const struct question *question;
    const struct layout *layout;
    int32_t first_device;
    const struct shard_estimate *shards;
};

/* The all-reduces of a step. */
struct sums {
    double wide; /* of the hidden size: one before each block and the output head, and those within blocks */
    double narrow; /* of a few numbers for each row, which cost only their latency */
};

static struct sums sums_of(const struct model_config *model, const struct partition *partition)
{
    struct sums sums = {.wide = partition->samples};
    for (int32_t i = 0; i < partition->layers.count; i++) {
        const struct layer_spec *layer = &model->stack.layers[partition->layers.first + i];
        for (int32_t place = 0; place < layer->block_count; place++) {
            const struct block_spec *block = &model->stack.blocks[layer->blocks[place]];
            sums.wide +=
                block->type == BLOCK_EXPERTS && block->experts.shared_role == SHARED_NORMED_APART ? 3 : 1;
            sums.narrow += block->type == BLOCK_ATTENTION && block->attention.norm_form == NORM_ACROSS_HEADS;
        }
    }
    return sums;
}

/* The bytes that each shard sends in a ring all-reduce, as a multiple of the array's size. */
static double ring_share(const struct layout *layout)
{
    return 2.0 * (layout->tensor_shards - 1) / layout->tensor_shards;
}

static double handed_on_bytes(const struct model_config *model, const struct partition *partition)
{
    struct stage_handover widths = stack_handover(&model->stack);
    double words = widths.partial + widths.residual + widths.stream_weights + widths.selection;
    return partition->samples ? 0 : words * sizeof(float);
}

double speed_sent_bytes(const struct question *question, const struct layout *layout,
                        const struct footprint *footprint)
{
    const struct model_config *model = &question->setup.model;
    const struct partition *partition = &footprint->partition;
    double length = question->sequence_length;
    return sums_of(model, partition).wide * ring_share(layout) * model->stack.hidden_size * sizeof(float) +
           handed_on_bytes(model, partition) +
           attention_cost_of(question, footprint, (struct step_shape){1, 1, 1, length, length}).bytes_sent;
}

struct matrices {
    double bytes;
    double weights;
};

/* The share of its experts that the busiest of `shards` shards reads, if each has `experts` whole ones and
 * reads the share `mean` on average. The others wait for that shard. */
static double busiest_share(double mean, int32_t experts, int32_t shards)
{
    return MIN(mean + sqrt(2 * log(shards) * mean * (1 - mean) / experts), 1);
}

/* In a mixture, each row is multiplied by the experts that it chose, and a step reads every expert that any
 * row chose. A shared expert and the projections around latent experts count among the layers. */
static struct matrices layers_used(const struct stack_spec *stack, const struct footprint *footprint,
                                   int32_t shards, double rows)
{
    struct matrices used = {(double)footprint->layers.bytes, (double)footprint->layers.values};
    for (int32_t i = 0; i < stack->block_count; i++) {
        if (stack->blocks[i].type != BLOCK_EXPERTS)
            continue;
        double chosen = (double)stack->blocks[i].experts.per_token / stack->blocks[i].experts.count;
        double read = 1 - pow(1 - chosen, rows);
        const struct block_share *share = &footprint->partition.blocks[i];
        if (share->has_whole_experts && share->experts.count > 0)
            read = busiest_share(read, share->experts.count, shards);
        used.bytes += (double)footprint->experts[i].bytes * read;
        used.weights += (double)footprint->experts[i].values * chosen;
    }
    return used;
}

static double roofline(const struct device_figures *device, double bytes, double operations)
{
    return MAX(bytes / (device->bytes_per_second * MEMORY_SHARE),
               operations / (device->operations_per_second * ARITHMETIC_SHARE));
}

static double compute_seconds(const struct replica *replica, int32_t shard, struct step_shape step)
{
    const struct link_setup *setup = &replica->question->setup;
    const struct device_figures *device = &replica->question->hardware.devices[replica->first_device + shard];
    const struct footprint *footprint = &replica->shards[shard].footprint;
    const struct partition *whole = &footprint->partition;

    struct matrices layers =
        layers_used(&setup->model.stack, footprint, replica->layout->tensor_shards, step.rows);
    struct matrices head = {(double)footprint->output_head.bytes, (double)footprint->output_head.values};
    struct attention_cost attention = attention_cost_of(replica->question, footprint, step);
    /* A run reads its recurrent state once, and writes it once. */
    double state = (double)footprint->units.state_bytes;
    return roofline(device, layers.bytes, 2 * layers.weights * step.rows) +
           roofline(device, head.bytes, 2 * head.weights * step.draws) +
           roofline(device, attention.bytes_read, attention.operations) +
           roofline(device, 2 * state * step.runs, STATE_OPERATIONS * state / sizeof(float) * step.rows) +
           LAYER_GAP_SECONDS * whole->layers.count;
}

static struct wire wire_between(const struct replica *replica, int32_t first_shard, int32_t last_shard)
{
    const struct hardware *hardware = &replica->question->hardware;
    bool one_host = (replica->first_device + first_shard) / hardware->per_host ==
                    (replica->first_device + last_shard) / hardware->per_host;
    return one_host ? hardware->link : hardware->network;
}

static double stage_seconds(const struct replica *replica, int32_t stage, struct step_shape step)
{
    const struct link_setup *setup = &replica->question->setup;
    int32_t shards = replica->layout->tensor_shards;
    int32_t first = stage * shards;
    double slowest = 0;
    for (int32_t shard = first; shard < first + shards; shard++) {
        double seconds = compute_seconds(replica, shard, step);
        slowest = MAX(slowest, seconds);
    }

    const struct footprint *footprint = &replica->shards[first].footprint;
    double values = step.rows * setup->model.stack.hidden_size;
    bool narrow = replica->question->hardware.on_gpu && footprint->weight_dtype == DTYPE_BFLOAT16 &&
                  !setup->options.compute.deterministic && values >= CUDA_NARROW_SUM_COUNT;
    struct wire within = wire_between(replica, first, first + shards - 1);
    double latency = within.latency * log2(shards);
    double sum = latency + ring_share(replica->layout) * values * (narrow ? 2 : 4) /
                               (within.bytes_per_second * WIRE_SHARE);

    struct wire onward = wire_between(replica, first, first + 2 * shards - 1);
    double bytes = step.rows * handed_on_bytes(&setup->model, &footprint->partition);
    double transfer = bytes > 0 ? 2 * onward.latency + bytes / (onward.bytes_per_second * WIRE_SHARE) : 0;
    struct sums sums = sums_of(&setup->model, &footprint->partition);
    struct attention_cost attention = attention_cost_of(replica->question, footprint, step);
    int32_t members = cache_groups_team(&footprint->groups);
    struct wire team = wire_between(replica, first, first + members - 1);
    double exchanges = attention.exchanges * team.latency * log2(members) +
                       attention.bytes_sent / (team.bytes_per_second * WIRE_SHARE);
    return slowest + sums.wide * sum + sums.narrow * latency + exchanges + transfer;
}

/* The seconds between two results for one batch, when `steps` such batches take turns in the pipeline
 * stages. */
static double round_seconds(const struct replica *replica, struct step_shape step, int32_t steps)
{
    double total = 0;
    double slowest = 0;
    for (int32_t stage = 0; stage < replica->layout->stages; stage++) {
        double seconds = stage_seconds(replica, stage, step);
        total += seconds;
        slowest = MAX(slowest, seconds);
    }
    return MAX(total, steps * slowest);
}

struct speed speed_of_replica(const struct question *question, const struct layout *layout,
                              int32_t first_device, const struct shard_estimate *shards, int32_t sequences)
{
    const struct replica replica = {question, layout, first_device, shards};
    double length = question->sequence_length;
    int32_t steps = MIN(layout->stages, sequences);
    double rows = (double)sequences / steps;
    double prompt_rows = limits_step_rows(&question->setup.options, question->hardware.on_gpu);
    struct step_shape prefill = {prompt_rows, prompt_rows / length, MAX(prompt_rows / length, 1),
                                 MAX(prompt_rows, length / 2), length / 2};
    return (struct speed){
        .token_seconds = round_seconds(&replica, (struct step_shape){1, 1, 1, length, length}, 1),
        .decode_rate =
            sequences /
            round_seconds(&replica, (struct step_shape){rows, rows, rows, rows * length, length}, steps),
        .prefill_rate = prompt_rows * layout->stages / round_seconds(&replica, prefill, layout->stages),
    };
}
