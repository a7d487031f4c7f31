#include "comm/link/greeting.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "comm/link/socket.h"

#define LONGEST_GREETING 2048

static const struct link_version own_version = {"trireme", LINK_VERSION};

static void fill_randomly(void *target, size_t bytes)
{
    CHECK(getrandom(target, bytes, 0) == (ssize_t)bytes);
}

struct link_secret link_new_secret(void)
{
    struct link_secret secret;
    uint8_t bytes[sizeof secret.text / 2];
    fill_randomly(bytes, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(secret.text + 2 * i, 3, "%02x", bytes[i]);
    return secret;
}

uint64_t link_new_group(void)
{
    uint64_t group;
    fill_randomly(&group, sizeof group);
    return group;
}

/* `signer` keeps one side's proof from serving as the other's. */
static void sign(uint8_t *proof, const char *signer, const struct link_hello *hello,
                 const struct link_challenge *challenge, const char *secret)
{
    struct buffer text = {0};
    buffer_append_string(&text, signer);
    buffer_append(&text, challenge, sizeof *challenge);
    buffer_append(&text, hello, offsetof(struct link_hello, proof));
    CHECK(HMAC(EVP_sha256(), secret, (int)strlen(secret), (uint8_t *)text.data, text.length, proof, NULL));
    buffer_free(&text);
}

struct link_challenge link_challenge(void)
{
    struct link_challenge challenge = {.version = own_version};
    fill_randomly(challenge.nonce, sizeof challenge.nonce);
    return challenge;
}

bool link_hello_is_signed(const struct link_hello *hello, const struct link_challenge *challenge,
                          const char *secret)
{
    uint8_t proof[LINK_PROOF_BYTES];
    sign(proof, "shard", hello, challenge, secret);
    return CRYPTO_memcmp(proof, hello->proof, sizeof proof) == 0;
}

struct link_welcome link_welcome(const struct link_hello *hello, const struct link_challenge *challenge,
                                 const char *secret)
{
    struct link_welcome welcome;
    sign(welcome.proof, "coordinator", hello, challenge, secret);
    return welcome;
}

/* Reads a frame of the kind `wanted`, and copies the first `bytes` of its payload to `target`. */
static bool expect(int socket, enum link_frame wanted, void *target, size_t bytes, struct error *error)
{
    struct buffer payload = {0};
    enum link_frame frame = link_receive(socket, LONGEST_GREETING, &payload);
    bool ok =
        frame == wanted && link_read(&(struct link_reader){payload.data, payload.length}, target, bytes);
    if (frame == LINK_FAILURE)
        error_format(error, "the coordinator refused: %s", buffer_text(&payload));
    else if (!ok)
        error_format(error, "no coordinator answered; --coordinator takes the address of its --link-listen");
    buffer_free(&payload);
    return ok;
}

bool link_greet(int socket, const struct link_identity *identity, const char *secret, struct error *error)
{
    struct link_challenge challenge;
    if (!expect(socket, LINK_CHALLENGE, &challenge, sizeof challenge, error))
        return false;
    if (memcmp(&challenge.version, &own_version, sizeof own_version) != 0)
        return FAIL(error,
                    "this shard speaks link version %d and the coordinator %u; run one build everywhere",
                    LINK_VERSION, challenge.version.number);

    struct link_hello hello = {.identity = *identity};
    memcpy(hello.build, link_build_id, sizeof hello.build);
    fill_randomly(hello.nonce, sizeof hello.nonce);
    sign(hello.proof, "shard", &hello, &challenge, secret);
    link_send_frame(socket, LINK_HELLO, &hello, sizeof hello);

    struct link_welcome welcome;
    struct link_welcome wanted = link_welcome(&hello, &challenge, secret);
    return expect(socket, LINK_WELCOME, &welcome, sizeof welcome, error) &&
           (CRYPTO_memcmp(&welcome, &wanted, sizeof welcome) == 0 ||
            FAIL(error, "what answered does not know the secret in " LINK_SECRET_VARIABLE));
}
