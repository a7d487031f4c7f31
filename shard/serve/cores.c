#include "shard/serve/cores.h"

#include <hwloc.h>
#include <hwloc/glibc-sched.h>
#include <sched.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/memory.h"
#include "base/numbers.h"

struct claim {
    char host[72];
    cpu_set_t allowed;
};

/* This shard's index, and the count, among the shards of its host that may run on exactly the same cores. If
 * all of this replica's shards on the host do, the other replicas' shards are assumed to share those cores
 * too. */
static struct range find_place(struct collectives *collectives, const struct claim *mine)
{
    struct claim *all = memory_new((size_t)collectives->count, sizeof *all);
    collectives->all_gather(collectives, mine, all, sizeof *mine);
    struct range place = {0, 1};
    bool all_alike = true;
    for (int32_t rank = 0; rank < collectives->count; rank++) {
        if (rank == collectives->rank || strcmp(all[rank].host, mine->host) != 0)
            continue;
        bool alike = CPU_EQUAL(&all[rank].allowed, &mine->allowed);
        place.first += alike && rank < collectives->rank;
        place.count += alike;
        all_alike = all_alike && alike;
    }
    free(all);
    return all_alike ? (struct range){collectives->seat, collectives->seats} : place;
}

/* Only the cores in `allowed`; NULL if the topology cannot be read. */
static hwloc_topology_t load_topology(const cpu_set_t *allowed)
{
    hwloc_topology_t topology;
    if (hwloc_topology_init(&topology) != 0)
        return NULL;
    hwloc_bitmap_t set = hwloc_bitmap_alloc();
    hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
    bool ok = hwloc_topology_load(topology) == 0 &&
              hwloc_cpuset_from_glibc_sched_affinity(topology, set, allowed, sizeof *allowed) == 0 &&
              hwloc_topology_restrict(topology, set, HWLOC_RESTRICT_FLAG_REMOVE_CPULESS) == 0;
    hwloc_bitmap_free(set);
    if (ok)
        return topology;
    hwloc_topology_destroy(topology);
    return NULL;
}

static void bind_to(hwloc_topology_t topology, int depth, struct range cores)
{
    hwloc_bitmap_t set = hwloc_bitmap_alloc();
    for (int32_t core = cores.first; core < cores.first + cores.count; core++)
        hwloc_bitmap_or(set, set, hwloc_get_obj_by_depth(topology, depth, (unsigned)core)->cpuset);
    hwloc_set_cpubind(topology, set, HWLOC_CPUBIND_THREAD); /* a failure to bind only costs speed */
    hwloc_bitmap_free(set);
}

int32_t cores_claim(struct collectives *collectives, int32_t requested)
{
    struct claim mine = {0};
    gethostname(mine.host, sizeof mine.host - 1);
    sched_getaffinity(0, sizeof mine.allowed, &mine.allowed);
    struct range place = find_place(collectives_job(collectives), &mine);

    hwloc_topology_t topology = load_topology(&mine.allowed);
    int depth = topology ? hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE) : 0;
    int32_t cores = topology ? (int32_t)hwloc_get_nbobjs_by_depth(topology, depth) : CPU_COUNT(&mine.allowed);
    struct range share = range_split(cores, place.count, place.first);
    int32_t quota = machine_core_quota();
    int32_t threads = requested ? requested : MAX(MIN(share.count, quota / collectives->seats), 1);

    if (topology && place.count > 1 && place.count <= cores && threads <= share.count)
        bind_to(topology, depth, share);
    if (topology)
        hwloc_topology_destroy(topology);
    return threads;
}
