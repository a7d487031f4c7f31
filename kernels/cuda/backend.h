/* What the files of the CUDA back end call of each other. */
#pragma once

#include "kernels/cuda/state.h"

#define CUDA_REPORT_HINT "`trireme doctor --report FILE` writes what a bug report needs"

/* backend.c and plugin.c */

int32_t cuda_count_devices(struct error *error);
struct backend *cuda_create(const struct backend_options *options, struct error *error);
/* It does without the variants in `replaced`. */
struct backend *cuda_create_for_check(const struct backend_options *options, unsigned replaced,
                                      struct error *error);

/* start_check.c, rounding_check.c and exchange_check.c */

bool cuda_start_check_is_wanted(void);
bool cuda_run_start_check(struct backend *backend, struct error *error);
/* Adds the time since `started` to a part of the check. */
void cuda_note_check(struct cuda_backend *cuda, const char *name, double started);
/* These two check their operation at its first call of the warm-up. */
void cuda_check_head_product(struct cuda_backend *cuda, const struct head_product *product);
void cuda_check_streams(struct cuda_backend *cuda, const struct stream_mixing *mixing);
void cuda_check_fused_rounding(struct cuda_backend *cuda);
/* Replaces variants until the exchange is right. Collective. */
void cuda_check_exchange(struct cuda_backend *cuda);
bool cuda_stress_exchange(struct backend *backend, int32_t sums, uint32_t most_nanoseconds,
                          struct error *error);

/* status.c. After the first failure nothing more is enqueued. */

void cuda_fail(struct cuda_backend *cuda, const char *format, ...) PRINTF_LIKE(2);
/* Takes back a failure that was only a refused call, gives its reason, and returns whether there was one.
 * Only for a caller that began without a failure, and has since skipped no collective that other shards will
 * run. */
bool cuda_forgive(struct cuda_backend *cuda, struct error *reason);
bool cuda_check(struct cuda_backend *cuda, cudaError_t status, const char *call);
#define CUDA_TRY(cuda, call) ((void)(!(cuda)->failed && cuda_check(cuda, call, #call)))

/* How long the GPU may go without progress. */
double cuda_deadline_seconds(const struct cuda_backend *cuda);
/* The GPU's reaching this point of the stream will count as progress. */
void cuda_mark_progress(struct cuda_backend *cuda);
/* Looks once at an event that has been awaited since `started`, and at NCCL and the deadline. */
enum step_state cuda_poll(struct cuda_backend *cuda, cudaEvent_t event, double started);
bool cuda_wait(struct cuda_backend *cuda, cudaEvent_t event);
bool cuda_wait_for_stream(struct cuda_backend *cuda);
void cuda_timer_start(struct cuda_backend *cuda);
double cuda_timer_stop(struct cuda_backend *cuda); /* waits, and gives seconds of the GPU's time */
/* Collective over all stages. If any shard has failed, all have on return. */
bool cuda_shards_agree(struct cuda_backend *cuda);
/* The same, and it gives the failure to the caller. */
bool cuda_report(struct cuda_backend *cuda, struct error *error);

/* moves.c */

void *cuda_allocate_host(struct backend *backend, size_t bytes);
size_t cuda_kv_pool_packed_bytes(struct backend *backend, const struct kv_pool *pool);
void cuda_kv_pool_move(struct backend *backend, struct kv_pool *pool, const struct page_move *moves,
                       int32_t count, enum move_direction direction);
void cuda_move(struct backend *backend, void *device, void *host, size_t bytes,
               enum move_direction direction);
void cuda_await_moves(struct backend *backend);
void cuda_mark_moves(struct backend *backend);
bool cuda_moves_have_ended(struct backend *backend, bool wait);
void cuda_moves_stop(struct cuda_backend *cuda);

/* memory.c */

/* For the back end's own needs: zeroed, and a shortage is a failure. */
void *cuda_scratch(struct cuda_backend *cuda, size_t count, size_t size);
/* The size that scratch.h states for a buffer on this shard, and `cuda_scratch` of that size. */
size_t cuda_buffer_bytes(const struct cuda_backend *cuda, enum cuda_buffer buffer);
void *cuda_buffer(struct cuda_backend *cuda, enum cuda_buffer buffer);
/* Loses the contents, and so only before a graph has recorded the address. False when the device is full. */
bool cuda_grow(struct cuda_backend *cuda, struct growing_scratch *scratch, size_t bytes);
void cuda_release(struct cuda_backend *cuda, struct growing_scratch *scratch);
void *cuda_pinned(struct cuda_backend *cuda, size_t bytes);
void cuda_memory_start(struct cuda_backend *cuda);
void cuda_memory_stop(struct cuda_backend *cuda);
uint64_t cuda_memory_available(struct backend *backend);
void *cuda_allocate(struct backend *backend, size_t bytes);
void cuda_upload(struct backend *backend, void *device, const void *host, size_t bytes);
void cuda_download(struct backend *backend, void *host, const void *device, size_t bytes);
void cuda_copy(struct backend *backend, void *target, const void *source, size_t bytes);

/* weights.c */

struct weight *cuda_weight_create(struct backend *backend, struct weight_shape shape);
void cuda_weight_write(struct backend *backend, struct weight *weight, struct range rows, const void *source,
                       enum dtype source_dtype);
void cuda_weight_write_codes(struct backend *backend, struct weight *weight, struct range rows,
                             const struct weight_codes *codes);
bool cuda_weight_reorder(struct backend *backend, struct weight *weight, const int32_t *sources,
                         int32_t width);

/* linear.c */

void cuda_linear_start(struct cuda_backend *cuda);
void cuda_linear_stop(struct cuda_backend *cuda);
/* The plans that all weights of one shape share. */
struct linear_shape *cuda_linear_plans(struct cuda_backend *cuda, struct weight_shape shape);
void cuda_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                 void *out, enum dtype out_dtype);
void cuda_gated_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                       void *out);
/* out[rows, outputs], also of a gated weight. */
void cuda_multiply_ungated(struct cuda_backend *cuda, int32_t rows, const void *in,
                           const struct weight *weight, void *out, enum dtype out_dtype);
/* For a kernel that writes activations[rows, width]: how a product will want them rounded, or zeros. If it
 * does so, `cuda_note_rounding` after its launch saves that product a launch, provided that nothing else
 * comes between. */
struct rounded_rows cuda_rounding_wanted(const struct cuda_backend *cuda, const void *activations,
                                         int32_t rows, int32_t width);
void cuda_note_rounding(struct cuda_backend *cuda, const void *activations, int32_t width,
                        struct rounded_rows rounded);
/* Sets the tiles of a product of one weight. */
struct product_arguments cuda_product_of(const struct cuda_backend *cuda, const struct device_weight *weight,
                                         int32_t rows, int32_t tile_rows);
/* How many blocks should share the inputs of each tile of a product, of which `busy_tiles` are no padding. */
int32_t cuda_product_splits(const struct cuda_backend *cuda, const struct product_arguments *product,
                            int32_t busy_tiles);
/* From `gate_and_up` to out[rows, outputs / 2]. */
void cuda_gate(struct cuda_backend *cuda, int32_t rows, struct weight_shape shape, void *out);

/* lora.c */

void cuda_lora_start(struct cuda_backend *cuda);
void cuda_adapted_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                         const struct lora_site *site, const int32_t *slots, void *out, enum dtype out_dtype);
void cuda_adapt_embedding(struct backend *backend, const struct batch *batch, const struct lora_site *site,
                          float *partial);

/* mixture.c */

void cuda_mixture_start(struct cuda_backend *cuda);
void cuda_mixture_stop(struct cuda_backend *cuda);
void *cuda_allocate_expert(struct cuda_backend *cuda, struct weight_shape shape, size_t bytes);
struct mixture *cuda_mixture_create(struct backend *backend, struct expert_routing routing,
                                    const struct weight *router, const struct expert *experts);
void cuda_run_mixture(struct backend *backend, int32_t rows, const struct mixture *mixture,
                      struct mixture_rows matrices);

/* recurrence.c */

struct recurrence *cuda_recurrence_create(struct backend *backend, struct recurrence_shape shape);
void cuda_recurrence_stop(struct cuda_backend *cuda);
/* These three give zeros for a back end without states. */
struct recurrent_counts cuda_most_recurrent_work(const struct cuda_backend *cuda);
struct recurrent_counts cuda_recurrent_work_of_bucket(const struct cuda_backend *cuda,
                                                      struct step_bucket bucket);
/* Fills `lists`, which are host memory, or all zeros to count only. Without `states`, runs have no slots. */
struct recurrent_counts cuda_plan_recurrence(const struct cuda_backend *cuda, const struct batch *batch,
                                             struct recurrent_work lists);
void cuda_recur(struct backend *backend, const struct batch *batch, const struct recurrence *recurrence,
                const struct recurrence_weights *weights, struct state_array states,
                struct recurrence_rows rows);

/* exchange.c. All are collective. */

void cuda_find_sharers(struct cuda_backend *cuda);
void cuda_exchange_start(struct cuda_backend *cuda);
/* With new communicators, and without the variants that have been replaced. No graph may exist. */
void cuda_exchange_restart(struct cuda_backend *cuda);
void cuda_exchange_stop(struct cuda_backend *cuda);
/* Returns where the sum over all shards will be, and sets its type. */
const void *cuda_sum_shards(struct cuda_backend *cuda, float *values, size_t count, enum dtype *sum_dtype);
/* Whether a sum of so many rows is dealt out among the shards, by the next two. Not collective. */
bool cuda_scatters_sums(const struct cuda_backend *cuda, int32_t rows);
/* Leaves the sum of piece `rank` of all shards' values at the start of `values`, and returns its type. What
 * lies past `count` in the last pieces is undefined. */
enum dtype cuda_scatter_sum(struct cuda_backend *cuda, float *values, size_t count, size_t piece);
/* Only by NCCL. `all` is [shards, bytes], and `mine` may be this shard's part of it. */
void cuda_gather_pieces(struct cuda_backend *cuda, const void *mine, void *all, size_t bytes);
/* In place: `all` is [shards, bytes], with this shard's part filled in. */
void cuda_gather_shards(struct cuda_backend *cuda, void *all, size_t bytes);
/* The same among the members of this shard's team. */
void cuda_team_gather(struct cuda_backend *cuda, void *all, size_t bytes);
/* Member m gets the bytes of `sent` from starts[m] up to starts[m + 1]. `received` gets this shard's from
 * each member in turn. */
void cuda_team_deal(struct cuda_backend *cuda, const void *sent, const size_t *starts, void *received);
void cuda_transfer(struct cuda_backend *cuda, struct stage_transfer transfer);

/* operations.c */

void cuda_embed(struct backend *backend, const struct batch *batch, const struct weight *table,
                float *partial, float *residual);
void cuda_embed_supplied(struct backend *backend, const struct batch *batch, int32_t width,
                         const float *table, int32_t first_id, float *partial);
void cuda_add_supplied(struct backend *backend, const struct batch *batch, int32_t width, const float *table,
                       int32_t first_id, float *partial);
void cuda_embed_positions(struct backend *backend, const struct batch *batch, int32_t width,
                          const float *table, float *residual);
void cuda_sum_and_normalize(struct backend *backend, int32_t rows, float *partial, float *residual,
                            const struct norm *norm, void *out);
void cuda_sum_and_mix(struct backend *backend, int32_t rows, float *partial, float *streams, float *weights,
                      const struct stream_mixing *mixing, const struct norm *norm, void *out);
void cuda_sum_over_shards(struct backend *backend, int32_t rows, int32_t width, float *values);
void cuda_normalize_rows(struct backend *backend, int32_t rows, const void *in, const struct row_norm *norm,
                         void *out);
void cuda_gate_rows(struct backend *backend, int32_t rows, int32_t width, void *values, const void *gates,
                    int32_t gate_width);
void cuda_pointwise(struct backend *backend, int32_t rows, int32_t width, void *values, enum dtype dtype,
                    struct pointwise change);
void cuda_add_rows(struct backend *backend, int32_t rows, int32_t width, void *values, const void *table,
                   enum dtype dtype, const int32_t *indexes);
void cuda_pool(struct backend *backend, const struct batch *batch, enum pooling pooling, int32_t width,
               const void *in, float *totals, struct pooled_columns out);
void cuda_move_rows(struct backend *backend, int32_t rows, const struct row_move *move);
void cuda_select_draw_rows(struct backend *backend, const struct batch *batch, int32_t width, const void *in,
                           void *out);

/* head_operations.c */

void cuda_normalize_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                          const struct head_norms *norms);
void cuda_normalize_across_heads(struct backend *backend, int32_t rows, void *qkv,
                                 const struct head_layout *heads, int32_t query_heads,
                                 const struct head_norms *norms, float *squares);
void cuda_scale_queries(struct backend *backend, const struct batch *batch, void *qkv,
                        const struct head_layout *heads, struct query_temperature temperature);
void cuda_rope_rotations(struct backend *backend, const struct batch *batch, int32_t rotated,
                         const float *frequencies, float amplitude, float *rotations);
void cuda_rope_rotations_by_axis(struct backend *backend, const struct batch *batch, int32_t rotated,
                                 const float *frequencies, float amplitude, struct rope_sections sections,
                                 float *rotations);
void cuda_rotate_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                       const float *rotations);

/* attention.c */

struct attention_kind *cuda_attention_kind_create(struct backend *backend, struct attention_shape shape);
/* The same, where `latent` may be NULL. */
struct attention_kind *cuda_add_attention_kind(struct cuda_backend *cuda, struct attention_shape shape,
                                               const struct latent *latent);
/* These three take a NULL pool while warming up. The last leaves out the queries, the rule and the output. */
void *cuda_kv_layer(const struct attention_kind *kind, const struct kv_pool *pool, int32_t layer);
int32_t cuda_page_stride(const struct backend *backend, const struct kv_pool *pool);
struct attention_arguments cuda_attention_arguments(const struct cuda_backend *cuda,
                                                    const struct batch *batch,
                                                    const struct attention_kind *kind,
                                                    const struct kv_pool *pool, int32_t layer);
/* What `call` becomes for one band of the team's queries. */
struct attention_arguments cuda_attention_of_band(const struct cuda_backend *cuda,
                                                  const struct attention_kind *kind,
                                                  struct attention_arguments call,
                                                  const struct team_band *band);
struct page_source cuda_page_source(const struct cuda_backend *cuda, const struct attention_arguments *call);
/* Makes `call` read the exchange's pages in place of the pool's. */
void cuda_read_gathered_pages(const struct cuda_backend *cuda, const struct team_exchange *exchange,
                              struct attention_arguments *call);
/* Which attention kernels take runs of several rows, and of one. The general kernel takes the rest. */
bool cuda_uses_prefill_kernel(const struct cuda_backend *cuda, const struct attention_kind *kind);
bool cuda_uses_decode_kernel(const struct cuda_backend *cuda, const struct attention_kind *kind);
struct kv_pool *cuda_kv_pool_create(struct backend *backend, const struct head_layout *heads, int32_t layers,
                                    int32_t pages);
struct kv_pool *cuda_kv_pool_view(struct backend *backend, const struct kv_pool *pool,
                                  const struct head_layout *heads);
size_t cuda_kv_page_bytes(struct backend *backend, const struct head_layout *heads);
void cuda_rope_and_store(struct backend *backend, const struct batch *batch,
                         const struct attention_kind *kind, const float *rotations, void *qkv,
                         struct kv_pool *pool, int32_t layer);
void cuda_normalize_and_store(struct backend *backend, const struct batch *batch,
                              const struct attention_kind *kind, const struct head_layout *heads,
                              const struct head_norms *norms, const float *rotations, void *qkv,
                              struct kv_pool *pool, int32_t layer);
void cuda_attention(struct backend *backend, const struct batch *batch, const struct attention_kind *kind,
                    const void *qkv, const struct kv_pool *pool, int32_t layer, struct attention_rule rule,
                    void *out);
void cuda_whole_attention(struct backend *backend, const struct batch *batch, const void *qkv,
                          const struct head_layout *heads, float scale, void *out);
void cuda_kv_pool_copy(struct backend *backend, struct kv_pool *pool, const struct page_copy *copies,
                       int32_t count);

/* latent.c */

struct latent *cuda_latent_create(struct backend *backend, struct latent_shape shape);
/* Whether absorbed queries attend on the tensor cores. */
bool cuda_uses_latent_tiles(const struct cuda_backend *cuda, const struct latent *latent);
/* Such a run is in no work list. */
bool cuda_expands_run(const struct cuda_backend *cuda, const struct latent *latent, struct batch_run run);
void cuda_latent_store(struct backend *backend, const struct batch *batch, const struct latent *latent,
                       const struct latent_layer *layer, void *compressed, void *query_in);
void cuda_latent_attention(struct backend *backend, const struct batch *batch, const struct latent *latent,
                           const struct latent_layer *layer, void *queries, void *out);
void cuda_multiply_by_heads(struct backend *backend, int32_t rows, const struct head_product *product,
                            struct head_rows in, struct head_rows out);

/* sparse.c */

struct sparse *cuda_sparse_create(struct backend *backend, struct sparse_shape shape);
void cuda_sparse_stop(struct cuda_backend *cuda);
void cuda_change_heads(struct backend *backend, const struct batch *batch, int32_t heads,
                       const struct head_change *change, struct head_rows in, struct head_rows out);
void cuda_store_entries(struct backend *backend, const struct batch *batch, const struct head_change *change,
                        struct head_rows in, const struct entry_cache *cache);
void cuda_compress_entries(struct backend *backend, const struct batch *batch,
                           const struct compressor *compressor);
void cuda_select_entries(struct backend *backend, const struct batch *batch, const struct sparse *sparse,
                         const struct indexer_rows *indexer, int32_t *selection);
void cuda_sparse_attention(struct backend *backend, const struct batch *batch, const struct sparse *sparse,
                           const struct sparse_layer *layer, const void *queries, void *out);

/* attention_plan.c */

/* Rows of partial results, in any step. */
size_t cuda_most_partials(const struct cuda_backend *cuda, const struct attention_kind *kind);
/* Of any step, in all its bands together. */
struct attention_counts cuda_most_attention_work(const struct cuda_backend *cuda, bool is_of_team);
struct attention_work cuda_attention_work_of_band(struct attention_work work, int32_t band);
/* Enough for any step of the bucket. */
struct attention_counts cuda_attention_work_of_bucket(const struct cuda_backend *cuda,
                                                      const struct attention_kind *kind,
                                                      struct step_bucket bucket);
/* Writes the lists, which are host memory, or only counts them if they are NULL. */
struct attention_counts cuda_plan_attention(const struct cuda_backend *cuda,
                                            const struct attention_kind *kind, const struct batch *batch,
                                            struct attention_work lists);

/* sampling.c */

/* Returns the most bytes that one shard gives to `cuda_gather_shards`. */
size_t cuda_sampling_start(struct cuda_backend *cuda);
void cuda_sampling_stop(struct cuda_backend *cuda);
/* Enqueues the upload of the draws' masks, biases and tallies, and points the draws at the device's copies.
 * Returns what the draws need. */
unsigned cuda_upload_adjustments(struct cuda_backend *cuda, struct batch_draw *draws, int32_t count);
void cuda_sample(struct backend *backend, const struct batch *batch, const float *logits);

/* step_input.c */

int32_t cuda_page_tables(const struct cuda_backend *cuda); /* of each run; at least 1 */
size_t cuda_step_input_capacity(const struct cuda_backend *cuda);
/* Writes a step's input to `host`, sets `cuda->step` to where it will be on the device, and returns its size.
 * With a `bucket`, all that a graph freezes depends on the bucket alone. */
size_t cuda_pack_step(struct cuda_backend *cuda, const struct batch *batch, struct step_bucket bucket,
                      char *host);
/* The same for a step of nothing but padding. */
size_t cuda_pack_warm_up(struct cuda_backend *cuda, int32_t rows, bool adapted, char *host);

/* steps.c */

void cuda_steps_start(struct cuda_backend *cuda);
void cuda_steps_stop(struct cuda_backend *cuda);
/* Runs each bucket once, on nothing but padding. Collective. */
void cuda_warm_up(struct cuda_backend *cuda, forward_function forward, void *model);
bool cuda_prepare(struct backend *backend, forward_function forward, void *model, struct error *error);
void cuda_submit(struct backend *backend, const struct batch *batch, forward_function forward, void *model);
/* Before the first `cuda_submit`: runs a step that has a graph, by that or eagerly with the same padding. */
void cuda_run_now(struct cuda_backend *cuda, const struct batch *batch, bool replays, struct sample *samples);
void cuda_send(struct backend *backend, const void *data, size_t bytes);
void cuda_receive(struct backend *backend, void *data, size_t bytes);
void cuda_return_vectors(struct backend *backend, const struct batch *batch, const float *vectors);
enum step_state cuda_collect(struct backend *backend, bool wait, struct sample *samples, struct error *error);

/* graphs.c */

typedef void (*enqueue_function)(struct cuda_backend *cuda, void *context);

/* The same on every shard: a replacement counts only once they have settled. */
bool cuda_uses_graphs(const struct cuda_backend *cuda);
/* What to do without first, if a graph is refused or wrong: overlapping launches, or else `otherwise`. */
enum variant cuda_graph_suspect(const struct cuda_backend *cuda, enum variant otherwise);
/* The rows of the smallest bucket that holds so many, or 0 if none does. */
int32_t cuda_bucket_rows(const struct cuda_backend *cuda, int32_t rows, bool is_mixed);
/* The same among buckets of both kinds. */
int32_t cuda_any_bucket_rows(const struct cuda_backend *cuda, int32_t rows);
/* A graph of what `enqueue` does. NULL if the back end has failed, and with the `refusal` if only the capture
 * has. */
cudaGraphExec_t cuda_capture(struct cuda_backend *cuda, enqueue_function enqueue, void *context,
                             struct error *refusal);
bool cuda_record(struct backend *backend, forward_function forward, void *model, struct error *error);
void cuda_graphs_stop(struct cuda_backend *cuda);
/* Without rows for a step that has no graph. */
struct step_bucket cuda_bucket_of_step(const struct cuda_backend *cuda, const struct batch *batch,
                                       forward_function forward, const void *model);
/* While a step is recorded. */
void cuda_note_transfer(struct cuda_backend *cuda, struct stage_transfer transfer);
/* Enqueues the graph of `cuda->step`, and what goes around it. `batch` is that step before its padding. */
void cuda_replay(struct cuda_backend *cuda, const struct batch *batch, struct step_bucket bucket);
