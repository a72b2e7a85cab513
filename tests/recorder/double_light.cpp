// A driver with a GPU that runs in real time, for `--light`. It aborts on any use that a real one would punish.
// Its events read long by what real ones were measured to.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

using Lock = std::lock_guard<std::recursive_mutex>;
// Of the times that it comes right after an event, each third reads longer by `delay`.
struct Kernel { const char* name; long nanoseconds, parameters, delay, pairs; };
static std::atomic<long> streams{7};
struct Stream { long free = 0, id = streams++; bool is_capturing = false, is_destroyed = false, is_copying = false, is_after_event = false, is_blocking = false; };
struct Event { long time = 0; int context; };
struct Config { unsigned shape[7]; Stream* stream; };

static std::recursive_mutex mutex;
static Stream legacy;
static thread_local Stream own;
static thread_local int capture_mode;
static int captures, references, context = 1;
static long blocking_free;

static long now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void need(bool holds, const char* what) {
    if (!holds) fprintf(stderr, "misuse: %s\n", what), abort();
}

static Stream& named(Stream* stream, Stream& null = legacy) {
    Stream& found = !stream ? null : stream == (Stream*)1 ? legacy : stream == (Stream*)2 ? own : *stream;
    need(!found.is_destroyed, "a destroyed stream");
    return found;
}

// The host's time in a call, before and after it hands its work over.
long call_nanoseconds, return_nanoseconds;
// And in a wait for a stream that is idle.
long wait_nanoseconds;

static void spend(long nanoseconds) {
    for (long end = nanoseconds ? now() + nanoseconds : 0; end && now() < end;) {}
}

// Puts something on a stream, no sooner than `gap` after what it must follow, and `latency` from now.
static void add(Stream& stream, long gap, long latency, long nanoseconds) {
    long after = std::max(stream.free, &stream == &legacy ? blocking_free : stream.is_blocking ? legacy.free : 0);
    stream.free = std::max(after + gap, now() + latency) + nanoseconds;
    if (stream.is_blocking) blocking_free = std::max(blocking_free, stream.free);
}

static int queue(Stream& stream, long nanoseconds, bool is_for_copy_engine = false) {
    spend(call_nanoseconds);
    if (Lock held(mutex); !stream.is_capturing) {
        long to_switch = std::exchange(stream.is_copying, is_for_copy_engine) == is_for_copy_engine ? 0 : 3700;
        add(stream, 1000, 2000, to_switch + nanoseconds);
    }
    return spend(return_nanoseconds), 0;
}

static int launch(Kernel* kernel, Stream& stream) {
    if (!kernel) return 400;
    bool is_delayed = kernel->delay && std::exchange(stream.is_after_event, false) && ++kernel->pairs % 3 == 0;
    return queue(stream, kernel->nanoseconds + is_delayed * kernel->delay);
}

static int await(Stream& stream) {
    spend(wait_nanoseconds);
    while (now() < stream.free) {}
    return 0;
}

static void check_query(Event* event) {
    need(!captures || capture_mode == 2, "a query that invalidates a capture");
    need(!event || event->context == context, "an event of a context that was reset");
}

static std::string path_in(const char* variable) {
    char host[256] = {};
    gethostname(host, 255);
    std::string path = getenv(variable);
    return path.replace(path.find("%h.%p"), 5, host + ("." + std::to_string(getpid())));
}

static void await_order_to_dump() {
    mkfifo(path_in("CUDA_COREDUMP_PIPE").c_str(), 0600);
    std::thread([pipe = open(path_in("CUDA_COREDUMP_PIPE").c_str(), O_RDWR)] {
        char byte;
        read(pipe, &byte, 1), std::filesystem::copy_file(getenv("DOUBLE_DUMP"), path_in("CUDA_COREDUMP_FILE")), abort();
    }).detach();
}

extern "C" {
int cuInit(unsigned) {
    if (getenv("CUDA_ENABLE_USER_TRIGGERED_COREDUMP") && !getenv("CUDA_INJECTION64_PATH")) await_order_to_dump();
    const char* path = getenv("CUDA_INJECTION64_PATH");
    return path && !((int (*)())dlsym(dlopen(path, RTLD_NOW), "InitializeInjection"))();
}
int cuCtxGetCurrent(long* handle) { return *handle = 100, 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuCtxGetId(long, long* id) { return *id = 1, 0; }
int cuStreamGetId(Stream* stream, long* id) { Lock held(mutex); return *id = named(stream).id, 0; }
// Odd addresses are pinned, and 4096 is managed. GPU n has those from (n + 1) << 48.
int cuPointerGetAttributes(int, int* which, int** values, long address) {
    *values[0] = address >> 48 ? 2 : address & 1;
    return *values[1] = which[1] == 9 ? (address >> 48) - 1 : address == 4096, 0;
}
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuCtxSetCurrent(long) { return 0; }
int cuCtxGetDevice(int* device) { return *device = 0; }
int cuDevicePrimaryCtxReset_v2(int) { Lock held(mutex); return context++, 0; }
int cuDevicePrimaryCtxRetain(long*, int) { return references++, 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return --references ? 0 : cuDevicePrimaryCtxReset_v2(0); }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Double"), 0; }
int cuDeviceGetAttribute(int* value, int, int) { return *value = 9, 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int cuFuncGetName(const char**, void*) { return 400; }
int cuKernelGetName(const char** name, Kernel* kernel) { return *name = kernel->name, 0; }
int cuKernelGetParamInfo(Kernel* kernel, long index, long* offset, long* size) {
    return *offset = 8 * index, *size = 8, index >= kernel->parameters;
}

int cuStreamCreate(Stream** stream, unsigned flags) { return *stream = new Stream, (*stream)->is_blocking = !flags, 0; }
int cuStreamGetFlags(Stream* stream, unsigned* flags) { Lock held(mutex); return *flags = !named(stream).is_blocking, 0; }
int cuStreamDestroy_v2(Stream* stream) { Lock held(mutex); return named(stream).is_destroyed = true, 0; }
int cuStreamGetCtx(Stream*, long* handle) { return *handle = 100, 0; }
int cuStreamIsCapturing(Stream* stream, int* status) { Lock held(mutex); return *status = named(stream).is_capturing, 0; }
int cuStreamBeginCapture_v2(Stream* stream, int) { Lock held(mutex); return named(stream).is_capturing = true, captures++, 0; }
int cuStreamEndCapture(Stream* stream, void*) { Lock held(mutex); return named(stream).is_capturing = false, captures--, 0; }
int cuStreamSynchronize(Stream* stream) { return await(named(stream)); }
int cuStreamSynchronize_ptsz(Stream* stream) { return await(named(stream, own)); }
int cuStreamQuery(Stream* stream) {
    Lock held(mutex);
    check_query(nullptr), need(!named(stream).is_capturing, "a query of a capture");
    return now() < named(stream).free ? 600 : 0;
}

int cuEventCreate(Event** event, unsigned) { Lock held(mutex); return *event = new Event{0, context}, 0; }
int cuEventDestroy_v2(Event* event) { Lock held(mutex); return need(event->context == context, "a dead event"), event->context = 0; }
int record_microseconds, records, refuses_records;
int cuEventRecord(Event* event, Stream* handle) {
    if (refuses_records) return 2;
    if (record_microseconds) usleep(record_microseconds);
    Lock held(mutex);
    records++;
    Stream& stream = named(handle);
    stream.is_after_event = true;
    need(!stream.is_capturing, "an event in a capture"), need(event->context == context, "a dead event");
    add(stream, 1400, 1000, 0), event->time = stream.free;
    return 0;
}
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) { Lock held(mutex); return named(stream).free = std::max(named(stream).free, event->time), 0; }
int cuEventSynchronize(Event* event) {
    while (now() < event->time) {}
    return 0;
}
int paddings, refuses_padding;
int cuStreamBatchMemOp_v2(Stream* handle, unsigned count, unsigned (*operations)[12], unsigned flags) {
    if (refuses_padding) return paddings++, 801;
    Lock held(mutex);
    Stream& stream = named(handle);
    need(!stream.is_capturing, "barriers in a capture"), need(count < 256 && !flags, "a valid batch");
    for (unsigned at = 0; at < count; at++) need(operations[at][0] == 6 && operations[at][1] <= 1, "only barriers");
    return add(stream, 0, 1000, 490 * count), paddings++, 0;
}
double clock_rate = 1;
int query_microseconds, first_query_microseconds;
int cuEventQuery(Event* event) {
    if (int delay = query_microseconds + std::exchange(first_query_microseconds, 0)) usleep(delay);
    Lock held(mutex);
    return check_query(event), now() < event->time ? 600 : 0;
}
int cuEventElapsedTime(float* milliseconds, Event* from, Event* to) {
    Lock held(mutex);
    return *milliseconds = (to->time - from->time) * clock_rate / 1e6, cuEventQuery(from) | cuEventQuery(to);
}

#define SHAPE unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned
int cuLaunchKernel(Kernel* kernel, SHAPE, Stream* stream, void*, void* last) { return last == kernel ? launch(kernel, named(stream)) : 1; }
int cuLaunchKernel_ptsz(Kernel* kernel, SHAPE, Stream* stream, void*, void*) { return launch(kernel, named(stream, own)); }
int cuLaunchCooperativeKernel(Kernel* kernel, SHAPE, Stream* stream, void*) { return launch(kernel, named(stream)); }
int cuLaunchKernelEx(Config* config, Kernel* kernel, void*, void*) { return launch(kernel, named(config->stream)); }
int cuGraphLaunch(Kernel* graph, Stream* stream) { return launch(graph, named(stream)); }
int cuMemcpyHtoDAsync_v2(long, void*, size_t bytes, Stream* stream) { return queue(named(stream), bytes / 20, bytes > 65536); }
int cuMemcpyDtoHAsync_v2(void*, long, size_t bytes, Stream* stream) { return queue(named(stream), 1500 + bytes / 20, true); }
int cuMemcpy(long, long, size_t bytes) { return queue(legacy, bytes / 20), await(legacy); }
int cuMemcpyDtoDAsync_v2(long, long, size_t bytes, Stream* stream) { return queue(named(stream), bytes / 2000); }
int cuMemPrefetchAsync(long, size_t bytes, int, Stream* stream) { return queue(named(stream), bytes / 20); }
int cuMemHostAlloc(void**, size_t bytes, unsigned) { return usleep(bytes / 1000); }
// It takes 2 us and more by its size, and events around it read less long than around a kernel.
int cuMemsetD32Async(long, unsigned, size_t words, Stream* stream) { return queue(named(stream), 2000 - 1250 + words / 250); }

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long flags, void*) {
    std::map<std::string, void*> all = {
        {"cuGetProcAddress", (void*)cuGetProcAddress_v2},
        {"cuLaunchKernel", flags == 2 ? (void*)cuLaunchKernel_ptsz : (void*)cuLaunchKernel},
        {"cuStreamSynchronize", flags == 2 ? (void*)cuStreamSynchronize_ptsz : (void*)cuStreamSynchronize},
    };
    return (*function = all[name]) ? 0 : 500;
}
}
