#include "coordinator/telemetry/page.h"

#include <event2/http.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <string.h>

struct base64_hash {
    unsigned char text[2 * SHA256_DIGEST_LENGTH];
};

static struct base64_hash hash_of(const unsigned char *text)
{
    unsigned char digest[SHA256_DIGEST_LENGTH];
    struct base64_hash hash;
    EVP_EncodeBlock(hash.text, SHA256(text, strlen((const char *)text), digest), sizeof digest);
    return hash;
}

/* Appends the markup up to the end tag of an empty element, and then that element's content. */
static const char *fill(struct buffer *out, const char *markup, const char *end_tag,
                        const unsigned char *content)
{
    const char *place = strstr(markup, end_tag);
    CHECK(place);
    buffer_append(out, markup, (size_t)(place - markup));
    buffer_append_string(out, (const char *)content);
    return place;
}

void page_send(void *unused, struct http_exchange *exchange)
{
    (void)unused;
    struct buffer body = {0};
    const char *rest = fill(&body, (const char *)page_html, "</style>", page_css);
    buffer_append_string(&body, fill(&body, rest, "</script>", page_js));

    http_add_header(exchange, "Content-Type", "text/html; charset=utf-8");
    http_add_header(exchange, "Cache-Control", "no-cache");
    http_add_header(exchange, "X-Content-Type-Options", "nosniff");
    http_add_header(exchange, "Referrer-Policy", "no-referrer");
    /* Only this style and this script apply. The second policy makes any use of a string as markup fail. */
    http_add_header(exchange, "Content-Security-Policy",
                    "default-src 'none'; style-src 'sha256-%s'; script-src 'sha256-%s'; connect-src 'self'; "
                    "img-src data:",
                    hash_of(page_css).text, hash_of(page_js).text);
    http_add_header(exchange, "Content-Security-Policy",
                    "require-trusted-types-for 'script'; base-uri 'none'; form-action 'none'; "
                    "frame-ancestors 'none'");
    http_reply(exchange, HTTP_OK, &body);
    buffer_free(&body);
}
