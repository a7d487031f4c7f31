/* How a link opens. Each side proves that it knows the secret by signing the other's random nonce, so the
 * secret never crosses the network. What follows is neither signed nor encrypted. */
#pragma once

#include "comm/link/link.h"

#define LINK_SECRET_VARIABLE "TRIREME_LINK_TOKEN"

enum {
    LINK_NONCE_BYTES = 16,
    LINK_PROOF_BYTES = 32,
};

/* Every version starts its first frame with this. */
struct link_version {
    char magic[8];
    uint32_t number;
};

struct link_challenge {
    struct link_version version;
    uint8_t nonce[LINK_NONCE_BYTES];
};

/* Who a shard is. */
struct link_identity {
    uint64_t group; /* the same random number on all shards of a replica */
    int32_t rank;
    int32_t count;
    int32_t pid;
    uint32_t cpu_features;
    char host[LINK_HOST_BYTES];
};

struct link_hello {
    struct link_identity identity;
    char build[LINK_BUILD_ID_BYTES];
    uint8_t nonce[LINK_NONCE_BYTES];
    uint8_t proof[LINK_PROOF_BYTES]; /* of the challenge and the fields above */
};

struct link_welcome {
    uint8_t proof[LINK_PROOF_BYTES];
};

struct link_secret {
    char text[65];
};

struct link_secret link_new_secret(void);
uint64_t link_new_group(void);

/* The coordinator's side. */
struct link_challenge link_challenge(void);
bool link_hello_is_signed(const struct link_hello *hello, const struct link_challenge *challenge,
                          const char *secret);
struct link_welcome link_welcome(const struct link_hello *hello, const struct link_challenge *challenge,
                                 const char *secret);

/* The shard's side, over a blocking socket. */
bool link_greet(int socket, const struct link_identity *identity, const char *secret, struct error *error);
