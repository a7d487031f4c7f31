#include "coordinator/cluster/gate.h"

#include <errno.h>
#include <event2/buffer.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/log.h"
#include "base/memory.h"
#include "comm/link/socket.h"

#define GREETING_SECONDS 10

/* A connection that has not yet sent LINK_HELLO. */
struct visitor {
    struct gate *gate;
    struct bufferevent *link;
    struct event *deadline;
    struct link_challenge challenge;
    struct link_address peer;
    TAILQ_ENTRY(visitor) all;
};

struct hello_frame {
    struct link_header header;
    struct link_hello hello;
};

struct gate {
    struct event *on_connection;
    struct event *resume;
    const char *secret;
    gate_callback callback;
    void *context;
    TAILQ_HEAD(, visitor) visitors;
};

/* A short frame on a link with nothing queued always fits the socket. */
void gate_dismiss(struct bufferevent *link, const char *reason)
{
    int socket = bufferevent_getfd(link);
    if (evbuffer_get_length(bufferevent_get_output(link)) == 0)
        link_send_frame(socket, reason ? LINK_FAILURE : LINK_FAREWELL, reason ? reason : "",
                        reason ? strlen(reason) : 0);
    shutdown(socket, SHUT_WR); /* libevent closes it only on its next turn */
    bufferevent_free(link);
}

/* Frees the visitor, and returns its link. */
static struct bufferevent *forget(struct visitor *visitor)
{
    struct bufferevent *link = visitor->link;
    TAILQ_REMOVE(&visitor->gate->visitors, visitor, all);
    event_free(visitor->deadline);
    free(visitor);
    return link;
}

static void on_hello(struct bufferevent *link, void *argument)
{
    struct visitor *visitor = argument;
    struct gate *gate = visitor->gate;
    struct hello_frame frame = {0};
    bufferevent_read(link, &frame, sizeof frame);
    struct link_hello *hello = &frame.hello;
    if (frame.header.frame != LINK_HELLO || frame.header.length != sizeof *hello ||
        !link_hello_is_signed(hello, &visitor->challenge, gate->secret)) {
        log_warning("refused a link from %s, which does not have the secret in " LINK_SECRET_VARIABLE,
                    visitor->peer.text);
        gate_dismiss(forget(visitor), LINK_SECRET_VARIABLE " is not the same on both sides");
        return;
    }
    struct link_welcome welcome = link_welcome(hello, &visitor->challenge, gate->secret);
    link_send_frame(bufferevent_getfd(link), LINK_WELCOME, &welcome, sizeof welcome);
    bufferevent_setwatermark(link, EV_READ, 0, 0);

    struct link_identity *identity = &hello->identity;
    identity->host[sizeof identity->host - 1] = hello->build[sizeof hello->build - 1] = '\0';
    struct error refusal;
    error_format(&refusal, "shard %d on %s has build %s and the coordinator %s; run one build everywhere",
                 identity->rank, identity->host, hello->build, link_build_id);
    gate->callback(gate->context, forget(visitor), identity,
                   strcmp(hello->build, link_build_id) == 0 ? NULL : refusal.message);
}

static void on_closed(struct bufferevent *link, short events, void *visitor)
{
    (void)link, (void)events;
    bufferevent_free(forget(visitor));
}

static void on_deadline(evutil_socket_t unused, short events, void *visitor)
{
    (void)unused, (void)events;
    bufferevent_free(forget(visitor));
}

static void on_connection(evutil_socket_t listener, short events, void *argument)
{
    (void)events;
    struct gate *gate = argument;
    struct link_address peer;
    int socket = link_accept(listener, &peer);
    /* With no descriptor left, the waiting connection would wake the loop again at once. */
    if (socket < 0 && (errno == EMFILE || errno == ENFILE)) {
        event_del(gate->on_connection);
        event_add(gate->resume, &(struct timeval){.tv_sec = 1});
    }
    if (socket < 0)
        return;
    struct event_base *loop = event_get_base(gate->on_connection);
    struct visitor *visitor = memory_new(1, sizeof *visitor);
    *visitor = (struct visitor){.gate = gate,
                                .link = bufferevent_socket_new(loop, socket, BEV_OPT_CLOSE_ON_FREE),
                                .deadline = evtimer_new(loop, on_deadline, visitor),
                                .challenge = link_challenge(),
                                .peer = peer};
    CHECK(visitor->link && visitor->deadline);
    TAILQ_INSERT_TAIL(&gate->visitors, visitor, all);
    event_add(visitor->deadline, &(struct timeval){.tv_sec = GREETING_SECONDS});
    link_send_frame(socket, LINK_CHALLENGE, &visitor->challenge, sizeof visitor->challenge);
    bufferevent_setwatermark(visitor->link, EV_READ, sizeof(struct hello_frame), sizeof(struct hello_frame));
    bufferevent_setcb(visitor->link, on_hello, NULL, on_closed, visitor);
    bufferevent_enable(visitor->link, EV_READ | EV_WRITE);
}

static void on_resume(evutil_socket_t unused, short events, void *gate)
{
    (void)unused, (void)events;
    event_add(((struct gate *)gate)->on_connection, NULL);
}

struct gate *gate_create(struct event_base *loop, int listener, const char *secret, gate_callback callback,
                         void *context)
{
    struct gate *gate = memory_new(1, sizeof *gate);
    *gate =
        (struct gate){.on_connection = event_new(loop, listener, EV_READ | EV_PERSIST, on_connection, gate),
                      .resume = evtimer_new(loop, on_resume, gate),
                      .secret = secret,
                      .callback = callback,
                      .context = context};
    TAILQ_INIT(&gate->visitors);
    CHECK(gate->on_connection && gate->resume && event_add(gate->on_connection, NULL) == 0);
    return gate;
}

void gate_destroy(struct gate *gate)
{
    for (struct visitor *visitor = TAILQ_FIRST(&gate->visitors), *next; visitor; visitor = next) {
        next = TAILQ_NEXT(visitor, all);
        gate_dismiss(forget(visitor), "it is shutting down");
    }
    event_free(gate->on_connection);
    event_free(gate->resume);
    free(gate);
}
