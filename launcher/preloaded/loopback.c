/* A library that is preloaded into an mpirun whose ranks are all on this host.
 *
 * mpirun always listens on every interface for the daemons of other hosts, and none of its settings changes
 * that. So this `bind` takes the place of the C library's, and binds to loopback instead. Unlike a network
 * namespace, that needs no privilege and no feature of the kernel, and leaves the ranks their network. */
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int really_bind(int socket, const void *address, socklen_t size)
{
    return (int)syscall(SYS_bind, socket, address, size);
}

static int bind_v4(int socket, struct sockaddr_in address)
{
    if (ntohl(address.sin_addr.s_addr) >> IN_CLASSA_NSHIFT != IN_LOOPBACKNET)
        address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return really_bind(socket, &address, sizeof address);
}

static int bind_v6(int socket, struct sockaddr_in6 address)
{
    address.sin6_addr = in6addr_loopback;
    int result = really_bind(socket, &address, sizeof address);
    if (result == 0 || errno != EADDRNOTAVAIL)
        return result;
    /* IPv6 is off on loopback, as in many containers. This is ::ffff:127.0.0.1. */
    address.sin6_addr = (struct in6_addr){.s6_addr = {[10] = 0xff, 0xff, 127, 0, 0, 1}};
    setsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    return really_bind(socket, &address, sizeof address);
}

/* The name differs only because the C library declares `bind` with a union of its own for the address. */
__attribute__((visibility("default"))) int bind_to_loopback(int socket, const struct sockaddr *address,
                                                            socklen_t size) __asm__("bind");

int bind_to_loopback(int socket, const struct sockaddr *address, socklen_t size)
{
    if (size >= sizeof(struct sockaddr_in) && address->sa_family == AF_INET)
        return bind_v4(socket, *(const struct sockaddr_in *)address);
    if (size >= sizeof(struct sockaddr_in6) && address->sa_family == AF_INET6)
        return bind_v6(socket, *(const struct sockaddr_in6 *)address);
    return really_bind(socket, address, size);
}

/* `mpirun` may be a script, and Open MPI 5's only starts `prterun`. So the library stays in LD_PRELOAD until
 * it is loaded into the process that holds Open MPI's runtime. That process's children, the ranks, do not get
 * the library. */
__attribute__((constructor)) static void leave_the_environment(void)
{
    const char *libraries = getenv("LD_PRELOAD");
    Dl_info self;
    if (!libraries || !(dlsym(RTLD_DEFAULT, "orte_init") || dlsym(RTLD_DEFAULT, "prte_init")) ||
        !dladdr((const void *)really_bind, &self))
        return;
    char *others = strdup(libraries);
    char *own = others ? strstr(others, self.dli_fname) : NULL;
    if (own) {
        const char *after = own + strlen(self.dli_fname);
        own -= own > others; /* the colon before it */
        memmove(own, after, strlen(after) + 1);
        if (*others)
            setenv("LD_PRELOAD", others, 1);
        else
            unsetenv("LD_PRELOAD");
    }
    free(others);
}
