/* What the routes of forward-only tasks share. Each input is one prompt of an ordinary inference, which the
 * engine answers with raw vectors in place of tokens. inputs.c makes the prompts and outputs.c post-processes
 * the vectors; the other files are wire formats. Runs on worker threads. */
#pragma once

#include "coordinator/api/call.h"
#include "coordinator/api/fields.h"

enum cutting {
    CUT_AS_THE_LIBRARY, /* truncate texts to embed and pairs, and refuse other long inputs */
    CUT_ALWAYS,
    CUT_NEVER,
};

/* The activation that turns logits into scores. */
enum squash {
    SQUASH_NONE,
    SQUASH_SIGMOID,
    SQUASH_SOFTMAX,
};

struct pooled_inference {
    struct inference inference;

    const char *instruction; /* a prefix for each text, or NULL. Valid only while the request's body is */
    bool instruction_given;  /* the request gave the instruction */
    const cJSON *template_variables; /* the request's, or NULL. Valid only while its body is */
    bool add_special_tokens;
    enum cutting cutting;
    bool cuts_left;
    int32_t limit; /* the most tokens in one input */
    size_t rendered_bytes;

    bool activates; /* normalize embeddings, and apply `squash` to logits */
    enum squash squash;
    int32_t dimensions; /* of a vector in the reply */
    bool base64;
    int32_t pair_count; /* the documents, which are the last prompts; 0 if no pairs are scored */
    int32_t top_count;  /* how many of the best documents or labels are listed; 0 for all */
    bool single;        /* the input was one text, and not a list */
    bool ranks;         /* on POST /, list the pairs best first */
};

#define POOLED(member) offsetof(struct pooled_inference, member)
#define POOLED_DIALECT(needed, reader, ...)                           \
    (&(const struct dialect){.size = sizeof(struct pooled_inference), \
                             .ability = (needed),                     \
                             .read = (reader),                        \
                             .add_headers = pooled_add_headers,       \
                             .write = __VA_ARGS__})

/* fields.c: sets the defaults, and reads the fields that all these routes share and then `own`. */
bool pooled_read_fields(struct pooled_inference *self, const struct field *own, const cJSON *body,
                        struct error *error);
/* Reads the same fields from a second object, which may be NULL. */
bool pooled_read_more_fields(struct pooled_inference *self, const struct field *own, const cJSON *object,
                             struct error *error);

/* inputs.c. Each `text` is a cJSON `valuestring`, in which U+0000 is packed (base/json.h). */

bool pooled_add_text(struct pooled_inference *self, const char *text, struct error *error);
/* `inputs` is a string, a list of ids, or a list of those and of pairs. */
bool pooled_add_inputs(struct pooled_inference *self, const cJSON *inputs, struct error *error);
/* The body's `messages`: through the chat template if `templated`, and otherwise joined by spaces. */
bool pooled_add_chat(struct pooled_inference *self, cJSON *body, bool templated, struct error *error);
/* `queries` and `documents` are each a string or a list of strings. There is one query, or one for each
 * document. An embedding model gets the queries and then the documents as prompts; any other model gets one
 * prompt for each document. With `echo`, the documents' texts are kept. */
bool pooled_add_pairs(struct pooled_inference *self, const cJSON *queries, const cJSON *documents,
                      struct error *error);
/* Call after the last input has been added. */
bool pooled_complete(struct pooled_inference *self, struct error *error);

/* outputs.c */

/* Post-processes vector `row` of a prompt as the request wants it, and returns it, [dimensions]. This works
 * in place, so call it only once for each vector. */
const float *pooled_finish(const struct pooled_inference *self, const struct prompt *prompt, int32_t row);

struct ranked {
    int32_t index;
    float score;
    size_t dropped;            /* the number of tokens truncated from a pair */
    const struct buffer *text; /* a pair's document, with `echo` */
};

/* The scores of the documents in their order. The caller frees them. */
struct ranked *pooled_score_pairs(const struct pooled_inference *self);
/* Sorts best first; ties keep their order. */
void pooled_rank(struct ranked *items, int32_t count);
/* Ranks plain values likewise. The caller frees the result. */
struct ranked *pooled_rank_values(const float *values, int32_t count);
/* How many of `count` ranked items are listed. */
int32_t pooled_top(const struct pooled_inference *self, int32_t count);

/* Appends a label's name as a JSON string. */
void pooled_write_label(const struct pooled_inference *self, int32_t index, struct buffer *out);

/* Appends a JSON list of numbers. */
void pooled_write_floats(struct buffer *out, const float *values, int32_t count);
/* Post-processes and appends all of a prompt's vectors: as a list, a list of lists for each token or step, or
 * base64. */
void pooled_write_vectors(const struct pooled_inference *self, const struct prompt *prompt,
                          struct buffer *out);
/* Opens an object with its id, time and model. */
void pooled_open_reply(const struct pooled_inference *self, const char *id_prefix, const char *object,
                       struct buffer *out);
/* Closes an item's object. If its input was truncated, a member says so. */
void pooled_close_item(size_t dropped, struct buffer *out);
/* Closes the reply with its usage. */
void pooled_close_reply(const struct pooled_inference *self, int32_t completion_tokens, struct buffer *out);
/* For a dialect's `add_headers`. */
void pooled_add_headers(const struct inference *inference, struct http_exchange *exchange);

/* vectors.c: the reply of /v1/embeddings. */
void pooled_write_embeddings(struct inference *inference, struct buffer *out);
