/* What a reply was made with: the weights, the model's other files, the flags and the adapter. Each output
 * line has it in its `id`, so a run that resumes can tell whether its replies will match the earlier ones. */
#pragma once

#include "launcher/batch_input.h"
#include "launcher/options.h"

#define BATCH_ID_PREFIX "batch_req_"

struct batch_id {
    uint64_t request; /* `batch_request.hash` */
    uint64_t weights;
    /* These cover only what bears on this request. */
    uint32_t files;
    uint32_t flags;
    uint32_t adapter;
    uint32_t context; /* in tokens */
    /* Version 0.1.0 wrote only `request`, with the spelling of MODEL hashed into it. */
    bool is_bare;
};

struct batch_id_text {
    char text[96];
};

struct batch_id_text batch_id_spell(const struct batch_id *id);
/* Reads an id that ends in a quotation mark. */
bool batch_id_parse(const char *text, struct batch_id *id);

struct batch_identity;

/* For when the server is ready, and has told its `weights` and `context`. `options` must outlive it. */
struct batch_identity *batch_identity_create(const struct options *options, uint64_t weights, int32_t context,
                                             struct error *error);
void batch_identity_destroy(struct batch_identity *identity);

/* The server reads an adapter again when its files change, so this fails if the request's adapter has changed
 * since it was first met. */
bool batch_identity_of(struct batch_identity *identity, const struct batch_request *request,
                       struct batch_id *id, struct error *error);
/* Whether two replies to one request were made with the same things, apart from the context length. The
 * error's text completes a sentence that ends in "made with". */
bool batch_identity_compare(const struct batch_identity *identity, const struct batch_id *earlier,
                            const struct batch_id *present, struct error *error);
