/* Tables that read a JSON object's members into a request. Every field that would change the result has a
 * row, which either implements it or refuses it. */
#pragma once

#include "coordinator/api/request.h"

enum field_type {
    FIELD_SWITCH,   /* bool */
    FIELD_INTEGER,  /* int32_t */
    FIELD_NUMBER,   /* float */
    FIELD_LOGPROBS, /* int32_t, up to --max-logprobs */
    FIELD_CUSTOM,
    FIELD_REFUSED, /* an error unless it has the `neutral` value or, without one, is false or empty */
    FIELD_KNOWN,   /* read elsewhere, or it changes nothing */
};

/* `value->string` is the field's name. */
typedef bool field_reader(struct request *request, const cJSON *value, struct error *error);

/* A table ends with a row of zeros. */
struct field {
    const char *name;
    enum field_type type;
    size_t place; /* the offset from the start of the request; it may reach into a dialect's own struct */
    double lowest;
    double highest;
    field_reader *read;
    const char *neutral; /* as JSON text */
};

#define IN_REQUEST(member) offsetof(struct request, member)
#define SWITCH(key, at)                                    \
    {                                                      \
        .name = (key), .type = FIELD_SWITCH, .place = (at) \
    }
#define INTEGER(key, at, least, most)                                                             \
    {                                                                                             \
        .name = (key), .type = FIELD_INTEGER, .place = (at), .lowest = (least), .highest = (most) \
    }
#define NUMBER(key, at, least, most)                                                             \
    {                                                                                            \
        .name = (key), .type = FIELD_NUMBER, .place = (at), .lowest = (least), .highest = (most) \
    }
#define LOGPROBS(key, at)                                    \
    {                                                        \
        .name = (key), .type = FIELD_LOGPROBS, .place = (at) \
    }
#define CUSTOM(key, reader)                                   \
    {                                                         \
        .name = (key), .type = FIELD_CUSTOM, .read = (reader) \
    }
#define REFUSED(key, value)                                      \
    {                                                            \
        .name = (key), .type = FIELD_REFUSED, .neutral = (value) \
    }
#define KNOWN(key)                         \
    {                                      \
        .name = (key), .type = FIELD_KNOWN \
    }

/* Reads the fields that all dialects share, which have vLLM's names, and then those of `own`. `object` may be
 * NULL. Other members are ignored. */
bool fields_read(struct request *request, const struct field *own, const cJSON *object, struct error *error);
/* Like `fields_read`, but refuses other members unless they are false or empty. */
bool fields_read_all(struct request *request, const struct field *own, const cJSON *object,
                     struct error *error);
/* Reads only the fields of `table`. */
bool fields_read_table(struct request *request, const struct field *table, const cJSON *object,
                       struct error *error);

/* Whether `value` is absent, null, false, or has nothing in it. */
bool field_is_empty(const cJSON *value);
/* Whether `value`, which may be NULL, is this string. */
bool field_is_word(const cJSON *value, const char *word);
/* Fails unless the member is absent or an object. */
bool field_check_object(const cJSON *object, const char *name, struct error *error);

/* Reads how many logprobs to list for a token. An absent member leaves `*count` alone. */
bool field_read_logprobs(const struct request *request, const cJSON *object, const char *name, int32_t *count,
                         struct error *error);

/* Readers of shared fields, for dialects that give those fields other names. */
field_reader field_read_cache_salt;
field_reader field_read_request_id; /* the request must be part of a `struct inference` */
field_reader field_read_listed;     /* logprob_token_ids */
field_reader field_read_seed;
field_reader field_read_stops;
field_reader field_read_thinking_budget;
field_reader field_read_stop_tokens; /* one id, or a list */
