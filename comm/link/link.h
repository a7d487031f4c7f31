/* The protocol between the coordinator and each shard: frames of a header and a payload.
 *
 *   coordinator  LINK_CHALLENGE
 *   shard        LINK_HELLO
 *   coordinator  LINK_WELCOME
 *   coordinator  LINK_SETUP       once all shards of the group have said hello
 *   shard        LINK_READY       once all have loaded their slices
 *   coordinator  LINK_PLAN ...    to the first shard of each stage; several may be unanswered
 *   coordinator  LINK_ATTACHMENT  to the first shard of all, ahead of a plan that needs it
 *   shard        LINK_RESULT ...  from the first shard of the last stage: one per plan, in order
 *   coordinator  LINK_FAREWELL
 *
 * Between plans the coordinator may send LINK_LOAD_ADAPTER, to the same shards. Every shard of the group
 * answers it over its own link with LINK_ADAPTER_LOADED, at any time, and meanwhile goes on with plans.
 *
 * weights.h has the orders by which a group takes other weights, or gives its memory back.
 *
 * From the welcome on, a shard also sends LINK_STATUS several times a second. Either side may send
 * LINK_FAILURE as its last frame. A shard exits when its link closes.
 *
 * Payloads are structs, little-endian, as they lie in memory. Both sides must have the same `link_build_id`,
 * so LINK_VERSION changes only with the frames of greeting.h. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/types/compute_settings.h"
#include "base/types/replacement.h"
#include "base/types/sampling.h"
#include "model/cache_groups.h"
#include "model/layout.h"

enum {
    LINK_VERSION = 2,
    LINK_MAX_PAYLOAD = 1 << 30,
    LINK_MAX_SHARDS = 1 << 16, /* in a group */
    LINK_HOST_BYTES = 72,
    LINK_BUILD_ID_BYTES = 16,
};

/* A hash of this program's sources. */
extern const char link_build_id[LINK_BUILD_ID_BYTES];

enum link_frame {
    LINK_CLOSED,    /* never sent */
    LINK_CHALLENGE, /* see greeting.h for the challenge, the hello and the welcome */
    LINK_HELLO,
    LINK_WELCOME,
    LINK_FAILURE,        /* a message for the operator */
    LINK_SETUP,          /* struct link_setup, then its trials */
    LINK_STATUS,         /* struct link_status */
    LINK_READY,          /* struct link_ready, then struct link_shard */
    LINK_PLAN,           /* see plan.h */
    LINK_RESULT,         /* struct link_result, then the samples, or a forward-only task's vectors */
    LINK_FAREWELL,       /* the coordinator is shutting down */
    LINK_ATTACHMENT,     /* struct link_attachment, then its data */
    LINK_LOAD_ADAPTER,   /* struct link_adapter */
    LINK_ADAPTER_LOADED, /* struct link_adapter_loaded, then the reason for a failure */
    LINK_DAEMON_START,   /* see nodes.h for this and the next three */
    LINK_DAEMON_STOP,
    LINK_DAEMON_ENDED,
    LINK_DRAINING,
    LINK_OFFLOAD_SAVE, /* see offload.h for this and the next three */
    LINK_OFFLOAD_FIND,
    LINK_OFFLOAD_FOUND,
    LINK_OFFLOAD_RESTORE,
    LINK_ORDER, /* see weights.h for this and the next */
    LINK_ORDER_DONE,
};

struct link_header {
    uint32_t length; /* of the payload */
    uint32_t frame;
};

enum device_choice {
    DEVICE_AUTO,
    DEVICE_CPU,
    DEVICE_CUDA,
};

enum load_format {
    LOAD_AUTO,
    LOAD_SAFETENSORS,
    LOAD_DUMMY,
};

/* Where KV is kept besides the device's pool. All zeros is nowhere. */
struct offload_options {
    double host_gib;      /* of all shards of a replica together */
    int64_t folder_bytes; /* 0 leaves it to the shards */
    char folder[1024];    /* an absolute path, or empty */
};

static inline bool offload_is_on(const struct offload_options *options)
{
    return options->host_gib > 0 || options->folder[0];
}

/* The options of the command line that shards need. A number that is zero is chosen by the shards. */
struct engine_options {
    struct compute_settings compute;
    int32_t device;       /* enum device_choice */
    int32_t cpu_kernels;  /* enum cpu_kernel_choice */
    int32_t load_format;  /* enum load_format */
    int32_t quantization; /* enum weight_format */
    int32_t threads;
    int32_t max_sequences;
    int32_t max_rows;
    int32_t max_context;
    int32_t max_loras;        /* adapter slots; 0 for a server without adapters */
    int32_t max_lora_rank;    /* up to ADAPTER_MAX_RANK */
    int32_t supplied_rows;    /* in the store of `struct store_shape`; 0 for no store */
    int32_t image_rows;       /* further rows in that store, if the model has a vision tower */
    int64_t kv_bytes;         /* per shard */
    struct layout layout;     /* decided, by the time it reaches a shard */
    bool stages_follow_hosts; /* no flag gave a layout, so `link_setup.gpu_layout` may take its place */
    bool had_gpus;            /* an earlier group ran on GPUs, so --device auto may not take the CPU */
    bool mpi_collectives;     /* even within one host */
    bool speculates;          /* steps may verify drafted tokens */
    bool takes_orders;        /* see weights.h. The files of the weights then stay open */
    bool lora_saved_modules;  /* each adapter slot has room for a whole embedding and output head */
};

/* A shard's index among the shards of all replicas on its host. */
struct link_seat {
    int32_t index;
    int32_t count;
    int32_t loading; /* the host's shards that have not yet allocated their memory, this one included */
};

/* An order to overwrite an adapter slot. Plans that were sent before may still use the slot's old adapter; no
 * later plan may use the slot until every shard has answered ADAPTER_LOADED. Shards load in the order in
 * which they were asked. */
struct link_adapter {
    uint64_t ticket;      /* the coordinator's own; it comes back in the answers */
    uint64_t fingerprint; /* `adapter_config.fingerprint` as the coordinator found it */
    int32_t slot;         /* 1 .. max_loras */
    char folder[4096];
    char repository[256]; /* as in `link_setup` */
};

/* An adapter that the shards load as a test, and then discard, before they are ready. If the load fails, so
 * does the start. */
struct link_trial {
    struct link_adapter order;
    char name[256];
};

/* A model that drafts for the served one. It runs on the shards of the last pipeline stage. */
struct link_drafter {
    struct model_config model; /* its `drafter.kind` is DRAFTER_NONE if there is none */
    int32_t quantization;      /* enum weight_format */
    uint64_t config_hash;
    char folder[4096];    /* as in `link_setup`; empty for the served model's own */
    char repository[256]; /* likewise */
    char subfolder[256];  /* empty, or the drafter's place within the served model's folder */
};

struct link_setup {
    struct engine_options options;
    struct model_config model;
    struct link_drafter drafter;
    struct layout gpu_layout; /* replaces `options.layout` if the group finds GPUs */
    struct offload_options offload;
    struct link_seat seat;
    uint32_t cpu_features_off; /* what other shards' CPUs lack, under --deterministic */
    uint64_t config_hash;      /* of config.json */
    char folder[4096];
    char repository[256];    /* if the folder is a snapshot of this hub model, which other hosts download */
    uint64_t weights_number; /* these two as in `struct link_weights` */
    bool has_other_folder;
    bool stays_idle; /* the shards load nothing, and do not answer, until they get an order */
    int32_t trial_count;
    struct link_trial *trials; /* each side's own pointer; they follow the setup in its frame */
};

/* The size of the first stage's store of supplied rows. Those are input embeddings that do not come from the
 * token table, such as an image's. The coordinator decides which cell holds what. */
struct store_shape {
    int32_t cells;
    int32_t cell_rows;
    int32_t tiles_per_step; /* the most tiles that the vision tower encodes between two steps */
};

static inline int32_t store_shape_rows(struct store_shape shape)
{
    return shape.cells * shape.cell_rows;
}

enum attachment_kind {
    ATTACHMENT_VECTORS, /* [rows, hidden] float32 */
    ATTACHMENT_TILE, /* a struct link_tile, then [height, width, 3] bytes, which the tower turns into rows */
};

/* The vision tower's input is pixel value * scale + offset, for each of red, green and blue. */
struct link_tile {
    float scale[3];
    float offset[3];
    int32_t width; /* in pixels */
    int32_t height;
};

struct link_attachment {
    int32_t kind;      /* enum attachment_kind */
    struct range rows; /* of the store */
};

struct link_ready {
    /* Of each shard. A plan numbers the pages of a whole team: its page p is page p / size of the member at
     * place p % size. */
    int32_t kv_pages;
    int32_t team_place; /* of the shard that says this */
    struct cache_groups groups;
    int32_t state_slots; /* 0 without recurrent layers */
    int32_t max_context; /* the model's, or less if the pool holds less */
    int32_t max_rows;
    int32_t max_draws; /* per step */
    struct store_shape store;
};

/* How many sequences a replica runs at once. Each needs a state slot if the model has any, and a quarter of
 * those are kept for snapshots. */
static inline int32_t link_most_running(int32_t max_sequences, int32_t state_slots)
{
    return state_slots > 0 ? MIN(max_sequences, MAX(state_slots - DIVIDE_UP(state_slots, 4), 1))
                           : max_sequences;
}

struct link_shard {
    char device[64];
    char description[96];
    struct range layers;
    int32_t threads;
    int32_t query_heads;
    int32_t kv_heads;
    int32_t dtype; /* enum dtype: --dtype, or what auto has come to */
    uint64_t weight_bytes;
    uint64_t kv_bytes;
    uint64_t state_bytes; /* of all state slots */
    /* A hash of all that the group loaded, the same on every layout; 0 for dummy weights. */
    uint64_t weights_hash;
    bool on_gpu;
    char why_no_gpu[256]; /* empty unless --device auto took the CPU */
    struct replacements replaced;
};

struct link_result {
    uint64_t plan_number;
    uint64_t sample_count;
};

enum adapter_outcome {
    ADAPTER_LOADED,
    ADAPTER_FAILED,
    ADAPTER_CHANGED, /* the files on this shard's host do not have that fingerprint */
};

struct link_adapter_loaded {
    uint64_t ticket;
    int32_t slot;
    int32_t outcome; /* enum adapter_outcome */
};

/* Seconds that a shard has spent since it was ready. */
struct link_times {
    double compute;
    double collectives; /* includes the wait for slower shards */
    double waiting;     /* for a plan */
};

struct link_status {
    uint64_t activity; /* see base/activity.h */
    struct link_times times;
    float share_done; /* of the phase */
    int32_t phase;    /* counts up while loading, so that the shard with the lowest is the late one */
    char phase_name[48];
};

/* Starts a frame in `out`. Append its payload, then end it with what this returned. */
size_t link_begin_frame(struct buffer *out, enum link_frame frame);
void link_end_frame(struct buffer *out, size_t start);

/* Walks a payload. */
struct link_reader {
    const char *next;
    size_t left;
};

/* False if fewer bytes are left. */
bool link_read(struct link_reader *reader, void *target, size_t bytes);

/* A sample takes 12 bytes, and 8 more for each top token. */
void link_write_sample(struct buffer *out, const struct sample *sample);
/* The caller points `sample->top` to room for as many bytes as the reader has left. */
bool link_read_sample(struct link_reader *reader, struct sample *sample);
