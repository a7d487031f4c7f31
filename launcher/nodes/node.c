#include "launcher/nodes/node.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "launcher/nodes/daemon.h"

#define RETRY_SECONDS 0.25
/* Kubernetes signals all pods of a group at about the same time, and node 0 may then want to drain. */
#define SECONDS_TO_HEAR_OF_A_DRAIN 2.0
#define SECONDS_FOR_DAEMONS_TO_END 1.0

static const int stop_signals[] = {SIGINT, SIGTERM};

struct daemon {
    struct node *node;
    uint64_t id;
    pid_t pid;
    struct job *job;
    LIST_ENTRY(daemon) all;
};

struct node {
    const struct node_config *config;
    struct link_address address;
    struct node_shards shards;
    struct event_base *loop;
    struct event *dial;
    struct event *grace; /* pending after the first SIGTERM */
    struct event *on_link;
    int link; /* or -1 */
    bool is_greeted;
    bool has_said_why_it_waits;
    bool is_draining;
    bool was_signalled;
    double deadline; /* for finding a coordinator */
    LIST_HEAD(, daemon) daemons;
    bool failed;
    struct error *error;
};

static void after(struct event *timer, double seconds)
{
    struct timeval wait = clock_timeval(seconds);
    event_add(timer, &wait);
}

static void end(struct node *node, bool ok)
{
    node->failed = !ok;
    event_base_loopbreak(node->loop);
}

static void report_ending(const struct node *node, uint64_t id, const char *reason)
{
    struct buffer payload = {0};
    buffer_append(&payload, &id, sizeof id);
    buffer_append_string(&payload, reason);
    link_send_frame(node->link, LINK_DAEMON_ENDED, payload.data, payload.length);
    buffer_free(&payload);
}

static void remove_daemon(struct daemon *daemon, double seconds)
{
    job_destroy(daemon->job, seconds);
    LIST_REMOVE(daemon, all);
    free(daemon);
}

static void remove_daemons(struct node *node, double seconds)
{
    for (struct daemon *daemon = LIST_FIRST(&node->daemons), *next; daemon; daemon = next) {
        next = LIST_NEXT(daemon, all);
        remove_daemon(daemon, seconds);
    }
}

static void on_daemon_end(void *context)
{
    struct daemon *daemon = context;
    siginfo_t status = {0};
    waitid(P_PID, (id_t)daemon->pid, &status, WEXITED | WNOWAIT);
    report_ending(
        daemon->node, daemon->id,
        status.si_status ? "Open MPI's daemon has failed; its message, if any, is in that node's log" : "");
    log_info("this node's shards have ended");
    remove_daemon(daemon, 0);
}

static void start_daemon(struct node *node, const struct link_daemon *asked)
{
    struct job_process process;
    struct error error;
    if (!daemon_start(asked, &node->shards, &process, &error)) {
        log_warning("%s", error.message);
        report_ending(node, asked->id, error.message);
        return;
    }
    log_info("starting this node's shards; they log on node 0");
    struct daemon *daemon = memory_new(1, sizeof *daemon);
    *daemon = (struct daemon){node, asked->id, process.pid,
                              .job = job_watch(node->loop, process, on_daemon_end, daemon)};
    LIST_INSERT_HEAD(&node->daemons, daemon, all);
}

static void stop_daemon(const struct node *node, uint64_t id)
{
    const struct daemon *daemon;
    LIST_FOREACH(daemon, &node->daemons, all)
    if (daemon->id == id)
        job_await_end(daemon->job);
}

static void close_link(struct node *node)
{
    if (node->link < 0)
        return;
    event_free(node->on_link);
    close(node->link);
    node->link = -1;
    node->is_greeted = node->is_draining = false;
}

static void dial_again(struct node *node)
{
    close_link(node);
    if (clock_seconds() > node->deadline) {
        error_prefix(node->error, "node 0 has not answered for %g s (--group-timeout)",
                     node->config->patience);
        end(node, false);
        return;
    }
    if (!node->has_said_why_it_waits)
        log_info("waiting for node 0: %s", node->error->message);
    node->has_said_why_it_waits = true;
    after(node->dial, RETRY_SECONDS);
}

/* Node 0 may be started again, with new shards. */
static void lose_coordinator(struct node *node)
{
    remove_daemons(node, 0);
    if (node->was_signalled) {
        end(node, true);
        return;
    }
    node->deadline = clock_seconds() + node->config->patience;
    node->has_said_why_it_waits = false;
    error_format(node->error, "the link to %s has closed", node->address.text);
    dial_again(node);
}

static void take_frame(struct node *node)
{
    struct buffer payload = {0};
    enum link_frame frame = link_receive(node->link, LINK_LONGEST_NODE_FRAME, &payload);
    struct link_reader reader = {payload.data, payload.length};
    struct link_daemon asked;
    if (frame == LINK_DAEMON_START && link_read(&reader, &asked, sizeof asked)) {
        start_daemon(node, &asked);
    } else if (frame == LINK_DAEMON_STOP && link_read(&reader, &asked.id, sizeof asked.id)) {
        stop_daemon(node, asked.id);
    } else if (frame == LINK_DRAINING) {
        node->is_draining = true;
    } else if (frame == LINK_FAREWELL) {
        log_info("stopping: node 0 has shut down");
        end(node, true);
    } else if (frame == LINK_FAILURE) {
        end(node, FAIL(node->error, "node 0 refuses this node: %s", buffer_text(&payload)));
    } else {
        lose_coordinator(node);
    }
    buffer_free(&payload);
}

/* A coordinator listens before it has read the model, and speaks only afterwards. */
static void greet(struct node *node)
{
    if (recv(node->link, &(char){0}, 1, MSG_PEEK) <= 0) {
        error_format(node->error, "%s closed the connection", node->address.text);
        dial_again(node);
        return;
    }
    const struct node_options *nodes = &node->config->nodes;
    struct link_identity identity = {
        .group = LINK_GROUP_OF_NODES, .rank = nodes->rank, .count = nodes->count, .pid = getpid()};
    gethostname(identity.host, sizeof identity.host - 1);
    node->is_greeted = link_greet(node->link, &identity, node->config->secret, node->error);
    if (node->is_greeted) {
        log_info("connected to %s as node %d; the flags of node 0 apply", node->address.text, nodes->rank);
        return;
    }
    error_prefix(node->error, "cannot join --master-addr and --master-port %s", node->address.text);
    end(node, false);
}

static void on_link(evutil_socket_t unused, short events, void *argument)
{
    (void)unused;
    struct node *node = argument;
    if (node->is_greeted && events & EV_READ) {
        take_frame(node);
    } else if (events & EV_READ) {
        greet(node);
    } else if (!node->is_greeted) {
        error_format(node->error, "what listens on %s says nothing", node->address.text);
        dial_again(node);
    }
}

static void on_dial(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct node *node = argument;
    node->link = link_connect(node->address.text, node->error);
    if (node->link < 0) {
        dial_again(node);
        return;
    }
    link_keep_alive(node->link, LINK_NODE_SILENCE_SECONDS);
    link_limit_reads(node->link, LINK_NODE_SILENCE_SECONDS);
    node->on_link = event_new(node->loop, node->link, EV_READ | EV_PERSIST, on_link, node);
    CHECK(node->on_link);
    after(node->on_link, node->config->patience);
}

static void on_grace_over(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct node *node = argument;
    if (node->is_draining)
        log_info("stopping once node 0 has finished its requests; another signal stops at once");
    else
        end(node, true);
}

static void on_signal(evutil_socket_t number, short events, void *argument)
{
    (void)events;
    struct node *node = argument;
    log_info("stopping: %s", strsignal(number));
    if (number != SIGTERM || node->was_signalled || LIST_EMPTY(&node->daemons))
        end(node, true);
    node->was_signalled = true;
    after(node->grace, SECONDS_TO_HEAR_OF_A_DRAIN);
}

bool node_run(const struct node_config *config, struct error *error)
{
    struct stat model;
    char *folder =
        stat(config->model, &model) == 0 && S_ISDIR(model.st_mode) ? realpath(config->model, NULL) : NULL;
    struct node node = {.config = config,
                        .address = node_options_dialled(&config->nodes),
                        .shards = {config->nodes.rank, node.address.text, folder},
                        .loop = event_base_new(),
                        .link = -1,
                        .deadline = clock_seconds() + config->patience,
                        .error = error};
    CHECK(node.loop);
    node.dial = evtimer_new(node.loop, on_dial, &node);
    node.grace = evtimer_new(node.loop, on_grace_over, &node);
    CHECK(node.dial && node.grace);
    struct event *signals[COUNT_OF(stop_signals)];
    for (size_t i = 0; i < COUNT_OF(signals); i++) {
        signals[i] = evsignal_new(node.loop, stop_signals[i], on_signal, &node);
        CHECK(signals[i] && event_add(signals[i], NULL) == 0);
    }
    after(node.dial, 0);
    event_base_dispatch(node.loop);

    close_link(&node);
    remove_daemons(&node, node.was_signalled ? 0 : SECONDS_FOR_DAEMONS_TO_END);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        event_free(signals[i]);
    event_free(node.dial);
    event_free(node.grace);
    event_base_free(node.loop);
    free(folder);
    return !node.failed;
}
