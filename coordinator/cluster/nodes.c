#include "coordinator/cluster/nodes.h"

#include <event2/buffer.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/log.h"
#include "comm/link/socket.h"
#include "coordinator/cluster/gate.h"

struct agent {
    struct node *node;
    struct bufferevent *link;
    struct link_daemon daemon; /* its id is 0 until the agent has sent it */
    TAILQ_ENTRY(agent) all;
};

struct node {
    struct nodes *nodes;
    int32_t rank;
    struct bufferevent *link; /* NULL while it is away */
    TAILQ_HEAD(, agent) agents;
};

struct nodes {
    struct node *items; /* by rank; the first is not used */
    int32_t count;
    uint64_t last_id;
    bool is_draining;
};

static void send_frame(struct bufferevent *link, enum link_frame frame, const void *payload, size_t length)
{
    bufferevent_write(link, &(struct link_header){(uint32_t)length, frame}, sizeof(struct link_header));
    if (length)
        bufferevent_write(link, payload, length);
}

/* An agent that is given a reason fails with it, which ends its mpirun. */
static void dismiss_agent(struct agent *agent, const char *reason)
{
    TAILQ_REMOVE(&agent->node->agents, agent, all);
    gate_dismiss(agent->link, reason);
    free(agent);
}

static void on_agent_closed(struct bufferevent *link, short events, void *argument)
{
    (void)link, (void)events;
    struct agent *agent = argument;
    if (agent->node->link && agent->daemon.id)
        send_frame(agent->node->link, LINK_DAEMON_STOP, &agent->daemon.id, sizeof agent->daemon.id);
    dismiss_agent(agent, NULL);
}

static void on_agent_readable(struct bufferevent *link, void *argument)
{
    struct agent *agent = argument;
    struct node *node = agent->node;
    struct link_header header;
    if (evbuffer_get_length(bufferevent_get_input(link)) < sizeof header + sizeof agent->daemon)
        return;
    bufferevent_read(link, &header, sizeof header);
    if (agent->daemon.id || header.frame != LINK_DAEMON_START || header.length != sizeof agent->daemon) {
        on_agent_closed(link, 0, agent);
        return;
    }
    bufferevent_read(link, &agent->daemon, sizeof agent->daemon);
    agent->daemon.id = ++node->nodes->last_id;
    if (node->link)
        send_frame(node->link, LINK_DAEMON_START, &agent->daemon, sizeof agent->daemon);
    else
        log_info("waiting for node %d of --nnodes %d to connect", node->rank, node->nodes->count);
}

static void dismiss_agents(struct node *node, const char *reason)
{
    for (struct agent *agent = TAILQ_FIRST(&node->agents), *next; agent; agent = next) {
        next = TAILQ_NEXT(agent, all);
        dismiss_agent(agent, reason);
    }
}

/* A node ends its daemons when its link closes. */
static void lose_node(struct node *node, const char *reason)
{
    log_warning("node %d has left: %s", node->rank, reason);
    gate_dismiss(node->link, reason);
    node->link = NULL;
    dismiss_agents(node, "it has left");
}

static void on_node_closed(struct bufferevent *link, short events, void *node)
{
    (void)link;
    lose_node(node, events & BEV_EVENT_EOF ? "it has closed its link" : "its link is broken");
}

static bool take_ending(struct node *node, struct link_reader payload)
{
    uint64_t id;
    if (!link_read(&payload, &id, sizeof id))
        return false;
    struct error reason;
    error_format(&reason, "%.*s", (int)payload.left, payload.next);
    struct agent *agent;
    TAILQ_FOREACH (agent, &node->agents, all) {
        if (agent->daemon.id == id) {
            dismiss_agent(agent, payload.left ? reason.message : NULL);
            break;
        }
    }
    return true;
}

static void on_node_readable(struct bufferevent *link, void *node)
{
    struct evbuffer *input = bufferevent_get_input(link);
    struct link_header header;
    while (evbuffer_copyout(input, &header, sizeof header) == sizeof header) {
        size_t size = sizeof header + header.length;
        bool ok = header.frame == LINK_DAEMON_ENDED && header.length <= LINK_LONGEST_NODE_FRAME;
        if (ok && evbuffer_get_length(input) < size)
            return;
        const char *frame = ok ? (char *)evbuffer_pullup(input, (ssize_t)size) : NULL;
        if (!ok || !take_ending(node, (struct link_reader){frame + sizeof header, header.length})) {
            lose_node(node, "it has sent a malformed frame");
            return;
        }
        evbuffer_drain(input, size);
    }
}

/* The later of two nodes with one rank wins: the earlier link may be that of a host that has lost power. */
static void admit_node(struct node *node, struct bufferevent *link, const char *host)
{
    if (node->link)
        lose_node(node, "another node has connected with the same --node-rank");
    log_info("node %d has connected, from %s", node->rank, host);
    node->link = link;
    link_keep_alive(bufferevent_getfd(link), LINK_NODE_SILENCE_SECONDS);
    bufferevent_setcb(link, on_node_readable, NULL, on_node_closed, node);
    if (node->nodes->is_draining)
        send_frame(link, LINK_DRAINING, NULL, 0);
    const struct agent *agent;
    TAILQ_FOREACH (agent, &node->agents, all)
        if (agent->daemon.id)
            send_frame(link, LINK_DAEMON_START, &agent->daemon, sizeof agent->daemon);
}

void nodes_admit(struct nodes *nodes, struct bufferevent *link, const struct link_identity *identity,
                 const char *refusal)
{
    bool is_agent = identity->group == LINK_GROUP_OF_AGENTS;
    struct error error;
    if (refusal)
        error_format(&error,
                     "node %d on %s has another build than node 0, which has %s; run one build everywhere",
                     identity->rank, identity->host, link_build_id);
    else
        error_format(&error, "node %d on %s has --nnodes %d, and node 0 has %d", identity->rank,
                     identity->host, identity->count, nodes->count);
    if (refusal || (!is_agent && identity->count != nodes->count) || identity->rank < 1 ||
        identity->rank >= nodes->count) {
        log_warning("refused a node: %s", error.message);
        gate_dismiss(link, error.message);
        return;
    }
    struct node *node = &nodes->items[identity->rank];
    if (!is_agent) {
        admit_node(node, link, identity->host);
        return;
    }
    struct agent *agent = memory_new(1, sizeof *agent);
    agent->node = node;
    agent->link = link;
    TAILQ_INSERT_TAIL(&node->agents, agent, all);
    bufferevent_setcb(link, on_agent_readable, NULL, on_agent_closed, agent);
}

void nodes_announce_drain(struct nodes *nodes)
{
    nodes->is_draining = true;
    for (int32_t rank = 1; rank < nodes->count; rank++)
        if (nodes->items[rank].link)
            send_frame(nodes->items[rank].link, LINK_DRAINING, NULL, 0);
}

void nodes_name_absent(const struct nodes *nodes, struct error *error)
{
    struct buffer ranks = {0};
    for (int32_t rank = 1; rank < nodes->count; rank++)
        if (!nodes->items[rank].link)
            buffer_printf(&ranks, "%s%d", ranks.length ? ", " : "", rank);
    if (ranks.length)
        error_prefix(error, "no node with --node-rank %s is connected", ranks.data);
    buffer_free(&ranks);
}

struct nodes *nodes_create(int32_t count)
{
    struct nodes *nodes = memory_new(1, sizeof *nodes);
    *nodes = (struct nodes){.items = memory_new((size_t)count, sizeof *nodes->items), .count = count};
    for (int32_t rank = 0; rank < count; rank++) {
        nodes->items[rank] = (struct node){.nodes = nodes, .rank = rank};
        TAILQ_INIT(&nodes->items[rank].agents);
    }
    return nodes;
}

void nodes_destroy(struct nodes *nodes)
{
    for (struct node *node = nodes->items; node < nodes->items + nodes->count; node++) {
        dismiss_agents(node, NULL);
        if (!node->link)
            continue;
        /* The loop has ended, so nothing else writes what is still queued. */
        struct evbuffer *queued = bufferevent_get_output(node->link);
        evbuffer_unfreeze(queued, true);
        evbuffer_write(queued, bufferevent_getfd(node->link));
        gate_dismiss(node->link, NULL);
    }
    free(nodes->items);
    free(nodes);
}
