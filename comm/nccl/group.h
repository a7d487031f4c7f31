/* An NCCL communicator of some shards, one GPU each. Its work is enqueued on the caller's stream and may be
 * recorded in a graph. Every shard makes the same calls in the same order, from one thread. */
#pragma once

#include <cuda_runtime_api.h>

#include "base/error.h"
#include "base/types/collectives.h"
#include "base/types/dtype.h"

struct nccl_group;

/* Such as 22807 for 2.28.7, or 0 if it does not say. */
int nccl_library_version(void);

/* A hash of NCCL_HOSTID; 0 if that is not set. */
uint64_t nccl_host_id(void);

/* Sets NCCL's variables, other than those that the operator has set. NCCL reads each once, so this comes
 * before the first group. Collective. */
void nccl_set_defaults(struct collectives *stage);

/* Whether these shards are on one host, and each has loaded an NCCL whose symmetric windows give right sums.
 * Collective. */
bool nccl_windows_are_sound(struct collectives *shards);

/* Call it with this shard's GPU current. A call that waits for NCCL longer than `deadline_seconds` ends the
 * process. */
struct nccl_group *nccl_group_create(struct collectives *shards, double deadline_seconds,
                                     struct error *error);
/* The shards that have this one's place in each pipeline stage, ranked by stage. It needs no buffer.
 * Collective over all stages. */
struct nccl_group *nccl_group_create_pipeline(struct collectives *stage, double deadline_seconds,
                                              struct error *error);
/* Destroy every graph that holds a collective first. After a failure it waits for no other shard. */
void nccl_group_destroy(struct nccl_group *group, bool after_failure);

/* One of these two gives a group its buffer: plain device memory, or a symmetric window, in which small sums
 * are faster. Each fails on every shard or on none, and after a failure the group can only be destroyed. */
bool nccl_group_make_buffer(struct nccl_group *group, struct collectives *shards, size_t bytes,
                            struct error *error);
bool nccl_group_make_window(struct nccl_group *group, struct collectives *shards, size_t bytes,
                            struct error *error);
void *nccl_group_buffer(const struct nccl_group *group);
/* Sums the start of that buffer in place. */
bool nccl_group_sum(struct nccl_group *group, size_t count, enum dtype dtype, cudaStream_t stream,
                    struct error *error);
/* Takes the start of that buffer as [shards, piece], and gives shard r the sum of all shards' piece r, in
 * `mine`. That lies outside the buffer. */
bool nccl_group_scatter_sum(struct nccl_group *group, void *mine, size_t piece, enum dtype dtype,
                            cudaStream_t stream, struct error *error);
/* `all` is [shards, bytes], and `mine` may be this shard's part of it. In the group's buffer, both must have
 * the same offsets on every shard. */
bool nccl_group_gather(struct nccl_group *group, const void *mine, void *all, size_t bytes,
                       cudaStream_t stream, struct error *error);
/* Cuts `values` into pieces of `piece` values, and gives piece r of every shard to shard r, in its
 * inbox[shards, piece]. The last pieces may be short. */
bool nccl_group_deal(struct nccl_group *group, const float *values, size_t count, float *inbox, size_t piece,
                     cudaStream_t stream, struct error *error);
/* Gives shard r the bytes of every shard's `sent` from starts[r] up to starts[r + 1], one after another in
 * its `received`. */
bool nccl_group_deal_parts(struct nccl_group *group, const void *sent, const size_t *starts, void *received,
                           cudaStream_t stream, struct error *error);

/* The stream may stop at a send until its peer has reached the receive. */
bool nccl_group_send(struct nccl_group *group, int32_t peer, const void *data, size_t bytes,
                     cudaStream_t stream, struct error *error);
bool nccl_group_receive(struct nccl_group *group, int32_t peer, void *data, size_t bytes, cudaStream_t stream,
                        struct error *error);

/* False once NCCL has met an error in the background, after which no result can be trusted. */
bool nccl_group_healthy(struct nccl_group *group, struct error *error);
