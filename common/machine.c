#include "common/machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/buffer.h"
#include "common/file.h"
#include "common/memory.h"
#include "common/numbers.h"

/* The number that follows `label` in a file, or `otherwise`. Control groups write "max" or -1 for no limit.
 */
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

/* The least of `measure` over this process's group and the groups above it. `label` picks the line of
 * /proc/self/cgroup, and `mount` is where that hierarchy is. */
static struct limit least_in_hierarchy(const char *label, const char *mount,
                                       uint64_t (*measure)(const char *folder))
{
    struct buffer groups = {0};
    struct buffer folder = {0};
    struct error ignored;
    struct limit least = {UINT64_MAX, 0};
    const char *line =
        file_read_text("/proc/self/cgroup", &groups, &ignored) ? strstr(buffer_text(&groups), label) : NULL;
    if (line) {
        line += strlen(label);
        buffer_printf(&folder, "%s%.*s", mount, (int)strcspn(line, "\n"), line);
        while (folder.length >= strlen(mount)) {
            uint64_t value = measure(folder.data);
            struct stat status;
            if (value < least.value && stat(folder.data, &status) == 0)
                least = (struct limit){value, status.st_ino};
            buffer_truncate(&folder, (size_t)(strrchr(folder.data, '/') - folder.data));
        }
    }
    buffer_free(&folder);
    buffer_free(&groups);
    return least;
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
    struct limit v2 = least_in_hierarchy("0::", "/sys/fs/cgroup", memory_room_v2);
    struct limit v1 = least_in_hierarchy(":memory:", "/sys/fs/cgroup/memory", memory_room_v1);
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
    /* A group that holds all of this replica's shards may hold the other replicas' too. */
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
    uint64_t v2 = least_in_hierarchy("0::", "/sys/fs/cgroup", core_quota_v2).value;
    uint64_t v1 = least_in_hierarchy(":cpu,cpuacct:", "/sys/fs/cgroup/cpu,cpuacct", core_quota_v1).value;
    return (int32_t)MIN(MIN(v1, v2), (uint64_t)INT32_MAX);
}

void machine_allow_many_connections(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}
