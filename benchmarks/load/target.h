/* The server under test: its address, its headers, and the questions put to it before the clock starts. */
#pragma once

#include <curl/curl.h>
#include <signal.h>

#include "benchmarks/load/settings.h"
#include "benchmarks/load/summary.h"

struct target {
    char *root; /* the URL that /v1 follows */
    char *url;  /* of the endpoint under load */
    char *model;
    struct curl_slist *headers;
    bool loopback;
    double request_seconds;
    const volatile sig_atomic_t *interrupted;
    CURL *questions;
};

/* Sends nothing. Call target_free whatever this returns. */
bool target_init(struct target *target, const struct settings *settings,
                 const volatile sig_atomic_t *interrupted, struct error *error);
void target_free(struct target *target);

/* Waits for the server as `bench_run` describes, and sets `target->model`. */
bool target_connect(struct target *target, const struct bench_options *options, int server_exit,
                    struct error *error);

/* The array of the token ids of `text`, a cJSON string's value, or NULL if the server does not tokenize. */
cJSON *target_tokenize(struct target *target, const char *text);

/* The JSON at a path that not every server has, or NULL. Call it after `target_connect`. */
cJSON *target_look_up(struct target *target, const char *path);

/* From vLLM's metrics; all zeros if the server has none. Call it after `target_connect`. */
struct draft_counts target_count_drafts(struct target *target);

/* A handle with the headers and limits that every request has. */
CURL *target_new_handle(const struct target *target);

/* Describes a reply that is not 200 by its status and the server's own message. */
void target_describe_refusal(long status, const struct buffer *body, struct error *error);
/* The message in an error object of any usual shape, or NULL. */
const char *target_error_message(const cJSON *reply);
