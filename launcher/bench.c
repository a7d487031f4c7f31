#include "launcher/bench.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/log.h"
#include "launcher/serve.h"

struct server {
    pid_t pid;
    int exit_descriptor; /* readable once it has ended */
};

/* Takes a free port if `*port` is 0. A taken one is refused here, or its owner would be measured. */
static bool choose_port(const char *host, int32_t *port, struct error *error)
{
    char service[16];
    snprintf(service, sizeof service, "%d", *port);
    struct addrinfo *found;
    int code = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (code != 0)
        return FAIL(error, "cannot find --host %s: %s", host, gai_strerror(code));
    int probe = socket(found->ai_family, SOCK_STREAM, 0);
    struct sockaddr_in6 address = {0}; /* IPv4 has its port in the same place */
    socklen_t length = sizeof address;
    bool ok =
        (probe >= 0 && setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
         bind(probe, found->ai_addr, found->ai_addrlen) == 0 &&
         getsockname(probe, (struct sockaddr *)&address, &length) == 0) ||
        FAIL(error, "cannot start a server on %s port %d: %s; without --host and --port it takes a free one",
             host, *port, strerror(errno));
    *port = ntohs(address.sin6_port);
    if (probe >= 0)
        close(probe);
    freeaddrinfo(found);
    return ok;
}

static bool start_server(struct options *options, struct server *server, struct error *error)
{
    options->coordinator.host = options->bench.host;
    options->coordinator.port = options->bench.port;
    int alive[2];
    pid_t parent = getpid();
    server->pid = pipe2(alive, O_CLOEXEC) == 0 ? fork() : -1;
    if (server->pid < 0)
        return FAIL(error, "cannot start the server: %s", strerror(errno));
    if (server->pid == 0) {
        /* In a group of its own it misses the terminal's Ctrl-C, and outlasts the requests in flight. */
        setpgid(0, 0);
        signal(SIGTTOU, SIG_IGN);
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        dup2(STDERR_FILENO, STDOUT_FILENO);
        _exit(getppid() == parent ? serve(options) : EXIT_FAILURE);
    }
    close(alive[1]);
    server->exit_descriptor = alive[0];
    return true;
}

static void stop_server(const struct server *server)
{
    kill(server->pid, SIGTERM);
    waitpid(server->pid, NULL, 0);
    close(server->exit_descriptor);
}

/* `options` is a copy, which the benchmark and its server complete for each other. */
static bool run(struct options *options, struct error *error)
{
    if (options->coordinator.served_names.count)
        options->bench.model = options->coordinator.served_names.items[0];
    options->bench.tokenizer = options->coordinator.tokenizer;
    bool own_server = options->coordinator.model;
    if (own_server && !choose_port(options->bench.host, &options->bench.port, error))
        return false;
    struct server server = {-1, -1};
    struct bench *benchmark = bench_create(&options->bench, error);
    bool ok = benchmark && (!own_server || start_server(options, &server, error)) &&
              bench_run(benchmark, server.exit_descriptor, error);
    if (server.pid > 0)
        stop_server(&server);
    if (benchmark)
        bench_destroy(benchmark);
    return ok;
}

int bench(const struct options *options)
{
    struct options completed = *options;
    struct error error;
    if (run(&completed, &error))
        return EXIT_SUCCESS;
    log_error("%s", error.message);
    return EXIT_FAILURE;
}
