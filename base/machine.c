#include "base/machine.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

/* The number that follows `label` in a file, or `otherwise`. A cgroup writes "max" or -1 for no limit. */
static uint64_t read_number(const char *folder, const char *name, const char *label, uint64_t otherwise)
{
    char *path = file_join(folder, name);
    struct buffer text = {0};
    struct error ignored;
    const char *at = file_read_text(path, &text, &ignored) ? strstr(buffer_text(&text), label) : NULL;
    uint64_t value = otherwise;
    if (at) {
        at += strlen(label);
        at += strspn(at, " \t");
        if (*at >= '0' && *at <= '9')
            value = strtoull(at, NULL, 10);
    }
    buffer_free(&text);
    free(path);
    return value;
}

struct limit {
    uint64_t value;
    uint64_t group; /* the inode of its folder */
};

/* A search for the least of `measure` over this process's control group and the groups above it. */
struct search {
    const char *controller; /* of cgroup v1; "" for the one hierarchy of v2 */
    uint64_t (*measure)(const char *folder);
    struct limit least;
};

/* Whether `word` is in a list with commas between. */
static bool is_listed(const char *list, const char *word)
{
    for (size_t length;; list += length + 1) {
        length = strcspn(list, ",");
        if (length == strlen(word) && strncmp(list, word, length) == 0)
            return true;
        if (!list[length])
            return false;
    }
}

/* `group` is a path from the folder `mount`. */
static void search_upwards(struct search *search, const char *mount, const char *group)
{
    struct buffer folder = {0};
    buffer_printf(&folder, "%s%s", mount, group);
    for (char *slash = folder.data + folder.length; slash;
         slash = strrchr(folder.data + strlen(mount), '/')) {
        *slash = '\0';
        uint64_t value = search->measure(folder.data);
        struct stat status;
        if (value < search->least.value && stat(folder.data, &status) == 0)
            search->least = (struct limit){value, status.st_ino};
    }
    buffer_free(&folder);
}

/* The kernel writes a space or a backslash in a path as a backslash and three octal digits. */
static char *unescape(char *path)
{
    char *out = path;
    for (const char *at = path; *at; at++) {
        bool escaped = *at == '\\' && strspn(at + 1, "01234567") >= 3;
        *out++ = (char)(escaped ? (at[1] - '0') * 64 + (at[2] - '0') * 8 + (at[3] - '0') : *at);
        at += escaped ? 3 : 0;
    }
    *out = '\0';
    return path;
}

/* A line of mountinfo is "ID PARENT DEVICE ROOT MOUNT OPTIONS... - TYPE SOURCE CONTROLLERS". In a container,
 * ROOT is often the container's own cgroup. Modifies `line`. */
static void search_mount(struct search *search, char *line, const char *group)
{
    bool is_v1 = *search->controller;
    const char *type = strstr(line, is_v1 ? " - cgroup " : " - cgroup2 ");
    if (!type || (is_v1 && !is_listed(strrchr(type, ' ') + 1, search->controller)))
        return;
    char *fields[5];
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (!(fields[i] = strsep(&line, " ")))
            return;
    const char *root = unescape(fields[3]);
    size_t length = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (strncmp(group, root, length) == 0 && (group[length] == '/' || !group[length]))
        search_upwards(search, unescape(fields[4]), group + length);
}

static void search_hierarchy(struct search *search, const char *controllers, const char *group)
{
    struct buffer mounts = {0};
    struct error ignored;
    file_read_text("/proc/self/mountinfo", &mounts, &ignored);
    for (char *rest = mounts.data; rest;)
        search_mount(search, strsep(&rest, "\n"), group);
    buffer_free(&mounts);
    /* Sandboxes show the groups in the usual place without listing a mount that fits. */
    char *usual = file_join("/sys/fs/cgroup", controllers);
    search_upwards(search, usual, group);
    free(usual);
}

static struct limit least_in_hierarchy(const char *controller, uint64_t (*measure)(const char *folder))
{
    struct search search = {controller, measure, {UINT64_MAX, 0}};
    struct buffer groups = {0};
    struct error ignored;
    file_read_text("/proc/self/cgroup", &groups, &ignored);
    for (char *rest = groups.data; rest;) {
        /* A line is "NUMBER:CONTROLLERS:GROUP". */
        char *group = strsep(&rest, "\n");
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (group && is_listed(controllers, controller))
            search_hierarchy(&search, controllers, group);
    }
    buffer_free(&groups);
    return search.least;
}

static uint64_t room(uint64_t limit, uint64_t used)
{
    return limit > used ? limit - used : 0;
}

/* File pages are given back under pressure, so only anonymous memory counts as used. */
static uint64_t memory_room_v2(const char *folder)
{
    return room(read_number(folder, "memory.max", "", UINT64_MAX),
                read_number(folder, "memory.stat", "anon ", 0));
}

static uint64_t memory_room_v1(const char *folder)
{
    return room(read_number(folder, "memory.limit_in_bytes", "", UINT64_MAX),
                read_number(folder, "memory.stat", "total_rss ", 0));
}

static uint64_t host_memory_room(void)
{
    return read_number("/proc", "meminfo", "MemAvailable:", UINT64_MAX / KIB) * KIB;
}

static struct limit group_memory_room(void)
{
    struct limit v2 = least_in_hierarchy("", memory_room_v2);
    struct limit v1 = least_in_hierarchy("memory", memory_room_v1);
    return v1.value < v2.value ? v1 : v2;
}

uint64_t machine_memory_available(void)
{
    uint64_t host = host_memory_room();
    uint64_t group = group_memory_room().value;
    return MIN(host, group);
}

uint64_t machine_memory_share(struct collectives *job, int32_t loading)
{
    uint64_t host = host_memory_room() / (uint64_t)loading;
    struct member {
        struct limit room;
        char host[72];
    } mine = {.room = group_memory_room()};
    gethostname(mine.host, sizeof mine.host - 1);
    struct member *all = memory_new((size_t)job->count, sizeof *all);
    job->all_gather(job, &mine, all, sizeof mine);
    int32_t elsewhere = 0;
    int32_t inside = 1;
    for (int32_t rank = 0; rank < job->count; rank++)
        if (rank != job->rank && strcmp(all[rank].host, mine.host) == 0)
            ++*(all[rank].room.group == mine.room.group ? &inside : &elsewhere);
    free(all);
    /* A cgroup that holds all of this replica's shards on the host may hold the other replicas' shards
     * too. */
    return MIN(host, mine.room.value / (uint64_t)(elsewhere ? inside : loading));
}

uint64_t machine_address_space_available(void)
{
    struct rlimit space;
    struct rlimit data;
    if (getrlimit(RLIMIT_AS, &space) != 0 || getrlimit(RLIMIT_DATA, &data) != 0)
        return UINT64_MAX;
    uint64_t all = room(space.rlim_cur, read_number("/proc/self", "status", "VmSize:", 0) * KIB);
    uint64_t private = room(data.rlim_cur, read_number("/proc/self", "status", "VmData:", 0) * KIB);
    return MIN(all, private);
}

static uint64_t whole_cores(uint64_t quota, uint64_t period)
{
    return quota && period ? DIVIDE_UP(quota, period) : UINT64_MAX;
}

static uint64_t core_quota_v2(const char *folder)
{
    return whole_cores(read_number(folder, "cpu.max", "", 0), read_number(folder, "cpu.max", " ", 0));
}

static uint64_t core_quota_v1(const char *folder)
{
    return whole_cores(read_number(folder, "cpu.cfs_quota_us", "", 0),
                       read_number(folder, "cpu.cfs_period_us", "", 0));
}

int32_t machine_core_quota(void)
{
    uint64_t v2 = least_in_hierarchy("", core_quota_v2).value;
    uint64_t v1 = least_in_hierarchy("cpu", core_quota_v1).value;
    return (int32_t)MIN(MIN(v1, v2), (uint64_t)INT32_MAX);
}

int32_t machine_usable_cores(void)
{
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                     : sysconf(_SC_NPROCESSORS_ONLN);
    int32_t quota = machine_core_quota();
    return (int32_t)MAX(MIN(cores, quota), 1);
}

void machine_allow_many_connections(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}
