/* The double of the runtime's streams, events, copies, launches and graphs. A call's arguments are frozen
 * when it is enqueued or captured, and the memory they point to is read only when it runs.
 *
 * TRIREME_HARNESS_GRAPH_FAULT=refusal fails every capture, and =late_refusal only those of a model's step.
 * With =wrong, such a graph skips its first two nodes, and so embeds no token. With =early_start, a launch
 * that may overlap the kernel before it does not wait for that one. */
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "tests/cuda_host/harness.h"
#include "tests/cuda_host/intrinsics.h"

using namespace harness;

struct CUgraph_st {
    std::vector<work> nodes;
};

struct CUgraphExec_st {
    std::vector<work> nodes;
};

struct CUstream_st {
    std::deque<work> queue;
    uint64_t finished = 0;
    uint64_t graph_launches = 0;
    CUgraph_st *capture = nullptr;
    /* It began by waiting for another stream. It then stays behind, so that a missing wait for it shows. */
    bool lags = false;
};

struct CUevent_st {
    bool timed;
    cudaStream_t stream = nullptr;
    uint64_t position = 0;       /* it has happened when its stream has finished so much */
    uint64_t graph_launches = 0; /* of its stream, before it */
    int queries = 0;
};

/* A model's step has so many different kernels, and the graphs that only time or check something have fewer.
 */
constexpr size_t STEP_KERNELS = 6;

static std::set<cudaStream_t> streams;
static std::map<const void *, size_t> shared_limits;
static std::set<const void *> probed_kernels;

static int compiled_capability()
{
    return setting("TRIREME_HARNESS_CAPABILITY", 8) >= 9 ? 90 : 80;
}

static void require_usable(cudaStream_t stream)
{
    REQUIRE(streams.count(stream), "work is given to the default stream or to a destroyed one");
}

static bool run_until(cudaStream_t stream, uint64_t position)
{
    if (stream->finished >= position)
        return true;
    device_access access;
    for (; stream->finished < position; stream->finished++) {
        if (!stream->queue.front().run())
            return false;
        stream->queue.pop_front();
    }
    return true;
}

void harness::enqueue(cudaStream_t stream, work item)
{
    require_usable(stream);
    if (stream->capture)
        stream->capture->nodes.push_back(std::move(item));
    else
        stream->queue.push_back(std::move(item));
}

void harness::enqueue_overlapping(cudaStream_t stream, work item)
{
    auto insert = [&](auto &list) {
        list.insert(list.end() - (!list.empty() && list.back().kernel), std::move(item));
    };
    require_usable(stream);
    if (stream->capture)
        insert(stream->capture->nodes);
    else
        insert(stream->queue);
}

bool harness::is_capturing(cudaStream_t stream)
{
    require_usable(stream);
    return stream->capture != nullptr;
}

void harness::require_no_capture(const char *call)
{
    for (cudaStream_t stream : streams)
        REQUIRE(!stream->capture, "%s is called during stream capture", call);
}

void harness::synchronize_device(const char *call)
{
    require_no_capture(call);
    for (cudaStream_t stream : streams)
        REQUIRE(run_until(stream, stream->finished + stream->queue.size()), "%s would wait for ever", call);
}

cudaError_t harness::enqueue_grid(const void *kernel, std::function<void()> call, dim3 grid, int threads,
                                  size_t shared_bytes, launch_queue queue)
{
    size_t shared_limit = shared_limits.count(kernel) ? shared_limits[kernel] : DEFAULT_SHARED_BYTES;
    REQUIRE(grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.x <= INT32_MAX && grid.y <= 65535 &&
                grid.z <= 65535,
            "a grid of (%u, %u, %u) is beyond the launch limits", grid.x, grid.y, grid.z);
    REQUIRE(threads > 0 && threads <= MAX_BLOCK_THREADS && threads % 32 == 0,
            "a block of %d threads is beyond the launch limits, or is not whole warps", threads);
    REQUIRE(shared_bytes <= shared_limit,
            "%zu bytes of shared memory are beyond this kernel's launch limit of %zu", shared_bytes,
            shared_limit);
    REQUIRE(!queue.overlaps || compiled_capability() >= 90,
            "overlapping launches need compute capability 9.0");
    if (queue.overlaps)
        trace("an overlapping launch");
    auto run = [call = std::move(call), kernel, grid, threads, shared_bytes] {
        run_grid(call, grid, threads, shared_bytes, probed_kernels.insert(kernel).second);
        return true;
    };
    (queue.overlaps && has_fault("GRAPH", "early_start") ? enqueue_overlapping
                                                         : enqueue)(queue.stream, {run, false, kernel});
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attr, const void *)
{
    *attr = {};
    attr->ptxVersion = compiled_capability();
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *func, cudaFuncAttribute attr, int value)
{
    REQUIRE(attr == cudaFuncAttributeMaxDynamicSharedMemorySize, "kernel attribute %d has no double", attr);
    REQUIRE((size_t)value <= MAX_SHARED_BYTES, "%d bytes of shared memory are beyond the launch limits",
            value);
    shared_limits[func] = (size_t)value;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags)
{
    current_device();
    REQUIRE(flags == cudaStreamNonBlocking,
            "a blocking stream is tied to the default one, and breaks capture");
    *pStream = new CUstream_st;
    streams.insert(*pStream);
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    require_usable(stream);
    synchronize_device("cudaStreamDestroy");
    streams.erase(stream);
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    REQUIRE((kind == cudaMemcpyDeviceToHost ? is_pinned : is_device)(dst, count) &&
                (kind == cudaMemcpyHostToDevice ? is_pinned : is_device)(src, count),
            "a copy of %zu bytes overruns an allocation, has the wrong kind, or uses host memory that is not "
            "pinned",
            count);
    enqueue(stream, {[=] { return memcpy(dst, src, count) != nullptr; }});
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    REQUIRE(is_device(devPtr, count), "a fill of %zu bytes overruns its allocation", count);
    enqueue(stream, {[=] { return memset(devPtr, value, count) != nullptr; }});
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    *event = new CUevent_st{(flags & cudaEventDisableTiming) == 0};
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    REQUIRE(!is_capturing(stream),
            "an event is recorded during stream capture, where the host cannot wait for it");
    *event = {event->timed, stream, stream->finished + stream->queue.size(), stream->graph_launches};
    /* Other ranks wait for this one's collectives whether or not its host ever asks about them. */
    for (const work &item : stream->queue) {
        if (item.is_collective) {
            run_until(stream, event->position);
            break;
        }
    }
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    REQUIRE(flags == 0 && event->stream && !is_capturing(stream),
            "a stream waits for an event that was never recorded, or during stream capture");
    stream->lags |= stream->finished == 0 && stream->queue.empty();
    enqueue(stream, {[awaited = *event] {
                bool has_happened = run_until(awaited.stream, awaited.position);
                hide_device_memory(false); /* that run has hidden it, and this one goes on */
                return has_happened;
            }});
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    require_no_capture("cudaEventQuery");
    if (!event->stream)
        return cudaSuccess;
    bool is_due = event->queries++ >= (event->stream->lags ? 6 : 1);
    return is_due && run_until(event->stream, event->position) ? cudaSuccess : cudaErrorNotReady;
}

/* Times are seeded noise, so that whatever is chosen by timing is chosen every way. */
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end)
{
    for (cudaEvent_t event : {start, end})
        REQUIRE(event->timed && event->stream && event->stream->finished >= event->position,
                "the time is asked of an event that has none, or has not happened");
    trace(end->graph_launches > start->graph_launches ? "a timed graph" : "timed eager launches");
    *ms = 1 + (float)(next_random() % 1000) / 1000;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode)
{
    REQUIRE(!is_capturing(stream), "a stream is captured twice");
    REQUIRE(mode == cudaStreamCaptureModeThreadLocal, "capture mode %d has no double", mode);
    stream->capture = new CUgraph_st;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph)
{
    REQUIRE(is_capturing(stream), "a capture is ended that never began");
    *pGraph = std::exchange(stream->capture, nullptr);
    std::vector<work> &nodes = (*pGraph)->nodes;
    std::set<const void *> kernels;
    for (const work &node : nodes)
        kernels.insert(node.kernel);
    kernels.erase(nullptr);
    bool is_step = kernels.size() >= STEP_KERNELS;
    trace("a capture");
    if (is_step && has_fault("GRAPH", "wrong"))
        nodes.erase(nodes.begin(), nodes.begin() + 2);
    if (!has_fault("GRAPH", "refusal") && !(is_step && has_fault("GRAPH", "late_refusal")))
        return cudaSuccess;
    for (const work &node : nodes) {
        if (node.spoil)
            node.spoil();
    }
    delete std::exchange(*pGraph, nullptr);
    return cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph, unsigned long long flags)
{
    REQUIRE(flags == 0, "graph flags %llu have no double", flags);
    *pGraphExec = new CUgraphExec_st{graph->nodes};
    return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t graphExec, cudaStream_t stream)
{
    REQUIRE(graphExec && !is_capturing(stream), "no graph is uploaded, or one is during stream capture");
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream)
{
    REQUIRE(!is_capturing(stream), "a graph is launched during stream capture");
    trace("a graph launch");
    stream->graph_launches++;
    stream->queue.insert(stream->queue.end(), graphExec->nodes.begin(), graphExec->nodes.end());
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec)
{
    delete graphExec;
    return cudaSuccess;
}
