#include "launcher/nodes/node_options.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "launcher/nodes/agent.h"

static bool read_number(const char *variable, int32_t least, int32_t *number, struct error *error)
{
    const char *text = getenv(variable);
    if (!text || !*text)
        return true;
    char *end;
    long value = strtol(text, &end, 10);
    *number = (int32_t)value;
    return (!*end && value >= least && value <= MOST_NODES) ||
           FAIL(error, "%s is \"%s\", and must be a number from %d to %d", variable, text, least, MOST_NODES);
}

bool node_options_complete(struct node_options *nodes, bool from_pod, struct error *error)
{
    if (from_pod && !nodes->count && !read_number("LWS_GROUP_SIZE", 1, &nodes->count, error))
        return false;
    if (from_pod && nodes->count > 1) {
        if (nodes->rank < 0 && !read_number("LWS_WORKER_INDEX", 0, &nodes->rank, error))
            return false;
        nodes->address = nodes->address ? nodes->address : getenv("LWS_LEADER_ADDRESS");
    }
    nodes->count = MAX(nodes->count, 1);
    nodes->rank = MAX(nodes->rank, 0);
    nodes->address = nodes->address && *nodes->address ? nodes->address : "127.0.0.1";
    if (nodes->rank >= nodes->count)
        return FAIL(error, "--node-rank %d is too high for --nnodes %d; ranks start at 0", nodes->rank,
                    nodes->count);
    if (nodes->headless && nodes->rank == 0)
        return FAIL(error, "node 0 serves HTTP; --headless needs --nnodes and a --node-rank above 0");
    const char *colon = strchr(nodes->address, ':');
    bool has_port = colon && colon == strrchr(nodes->address, ':');
    return nodes->count == 1 || (!has_port && !strpbrk(nodes->address, "/,@ ")) ||
           FAIL(error,
                "--master-addr is \"%s\", and must be only a host's name or address; the port goes in "
                "--master-port",
                nodes->address);
}

static struct link_address with_port(const char *host, int32_t port)
{
    struct link_address address;
    snprintf(address.text, sizeof address.text, strchr(host, ':') && *host != '[' ? "[%s]:%d" : "%s:%d", host,
             port);
    return address;
}

struct link_address node_options_dialled(const struct node_options *nodes)
{
    return with_port(nodes->address, nodes->port);
}

/* The name may not resolve yet, or may be that of a service in front of this host. */
struct link_address node_options_listened(const struct node_options *nodes)
{
    const char *host = nodes->address;
    bool is_literal_or_local =
        strchr(host, ':') || strncmp(host, "127.", 4) == 0 || strcmp(host, "localhost") == 0;
    return with_port(is_literal_or_local ? host : "0.0.0.0", nodes->port);
}

void node_options_hosts(const struct node_options *nodes, int32_t slots, struct hostfile *hosts)
{
    for (int32_t rank = 0; rank < nodes->count; rank++) {
        struct host host = {.slots = slots};
        gethostname(host.name, sizeof host.name - 1);
        if (rank > 0)
            snprintf(host.name, sizeof host.name, AGENT_HOST_PREFIX "%d", rank);
        ARRAY_PUSH(&hosts->hosts, host);
    }
}
