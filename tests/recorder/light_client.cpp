// Uses double_light.cpp, which it is linked with, in each of the ways that programs use the driver.
#include <cuflow.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cassert>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

struct Kernel { const char* name; long nanoseconds, parameters, delay, pairs; };
struct Config { unsigned shape[7]; void* stream; };
#define SHAPE unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned
extern "C" {
int cuInit(unsigned), cuDevicePrimaryCtxReset_v2(int), cuGetProcAddress_v2(const char*, void*, int, unsigned long, void*);
int cuStreamCreate(void**, unsigned), cuStreamDestroy_v2(void*), cuStreamSynchronize(void*);
int cuStreamBeginCapture_v2(void*, int), cuStreamEndCapture(void*, void*), cuGraphLaunch(Kernel*, void*);
int cuLaunchKernel(Kernel*, SHAPE, void*, void*, void*), cuLaunchCooperativeKernel(Kernel*, SHAPE, void*, void*);
int cuLaunchKernelEx(Config*, Kernel*, void*, void*), cuLaunchKernel_ptsz(Kernel*, SHAPE, void*, void*, void*), cuStreamSynchronize_ptsz(void*);
int cuEventCreate(void**, unsigned), cuEventRecord(void*, void*), cuEventSynchronize(void*), cuStreamWaitEvent(void*, void*, unsigned);
int cuMemPrefetchAsync(long, size_t, int, void*), cuMemHostAlloc(void**, size_t, unsigned);
int cuDevicePrimaryCtxRetain(long*, int), cuDevicePrimaryCtxRelease_v2(int);
int cuMemcpyHtoDAsync_v2(long, void*, size_t, void*), cuMemcpyDtoDAsync_v2(long, long, size_t, void*);
int cuMemcpyDtoHAsync_v2(void*, long, size_t, void*), cuMemcpy(long, long, size_t), cuMemsetD32Async(long, unsigned, size_t, void*);
}

constexpr unsigned BLOCKING = 0, NON_BLOCKING = 1;
static Kernel tick{"tick", 3000}, scale{"scale", 30000}, gemm{"gemm", 200000}, graph{"", 900000};
static Kernel spin{"spin", 1000000000000}, reduce{"ncclDevKernel_AllReduce", 1000000000000};

static void launch(Kernel& kernel, void* stream = nullptr, int count = 1, decltype(&cuLaunchKernel) function = cuLaunchKernel) {
    while (count--) assert(function(&kernel, 8, 2, 1, 128, 1, 1, 64, stream, nullptr, &kernel) == 0);
}

template <class T> static T& of_double(const char* variable) { return *(T*)dlsym(dlopen("libcuda.so.1", RTLD_NOW), variable); }

static void each_way() {
    static Kernel linked{"linked", 3000}, by_dlsym{"by_dlsym", 3000}, by_address{"by_address", 3000}, own{"per_thread", 3000},
        extended{"extended", 3000}, cooperative{"cooperative", 3000};
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    auto find = (decltype(&cuGetProcAddress_v2))dlsym(driver, "cuGetProcAddress_v2");
    decltype(&cuLaunchKernel) found;
    decltype(&cuStreamSynchronize) wait;
    launch(linked, nullptr, 300);
    // The double refuses these, which look like the launches before them.
    for (int i = 0; i < 100; i++) assert(cuLaunchKernel(&linked, 8, 2, 1, 128, 1, 1, 64, nullptr, nullptr, nullptr) == 1);
    launch(by_dlsym, nullptr, 300, (decltype(found))dlsym(driver, "cuLaunchKernel"));
    find("cuGetProcAddress", &find, 13000, 0, nullptr), find("cuLaunchKernel", &found, 13000, 0, nullptr);
    launch(by_address, nullptr, 300, found);
    find("cuLaunchKernel", &found, 13000, 2, nullptr), find("cuStreamSynchronize", &wait, 13000, 2, nullptr);
    std::vector<std::thread> threads;
    for (int i = 0; i < 3; i++) threads.emplace_back([&] { launch(own, nullptr, 100, found), wait(nullptr); });
    for (auto& thread : threads) thread.join();
    Config config{{8, 2, 1, 128, 1, 1, 64}, nullptr};
    for (int i = 0; i < 300; i++) {
        cuLaunchKernelEx(&config, &extended, nullptr, nullptr);
        cuLaunchCooperativeKernel(&cooperative, 8, 2, 1, 128, 1, 1, 64, nullptr, nullptr);
    }
    cuMemcpyHtoDAsync_v2(0, nullptr, 4 << 20, nullptr), cuMemsetD32Async(0, 0, 25, nullptr), cuGraphLaunch(&graph, nullptr);
    assert(cuLaunchKernel(nullptr, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr) == 400);
    assert(find("cuNothing", &found, 13000, 0, nullptr) == 500 && !dlsym(driver, "cuLaunchNothing") && dlerror());
    cuStreamSynchronize(nullptr);
}

static void slow_pairs() {
    static Kernel empty{"empty", 100};
    of_double<int>("record_microseconds") = 300;
    std::vector<std::thread> threads;
    for (int i = 0; i < 4; i++) {
        threads.emplace_back([] {
            void* stream;
            cuStreamCreate(&stream, NON_BLOCKING), launch(empty, stream, 25000), cuStreamSynchronize(stream);
        });
    }
    for (auto& thread : threads) thread.join();
    printf("%d\n", of_double<int>("records") / 2);
}

// The GPU is idle at each launch.
static void slow_host() {
    of_double<long>("call_nanoseconds") = 20000;
    for (int size = 1; size <= 100; size++) {
        for (int i = 0; i < 3; i++) {
            assert(!cuLaunchKernel(&tick, size, 1, 1, 1, 1, 1, 0, nullptr, nullptr, &tick));
            cuStreamSynchronize(nullptr), cuMemcpyDtoDAsync_v2(0, 0, 8000000 + size, nullptr), cuStreamSynchronize(nullptr);
        }
    }
}

// The GPU keeps up. A launch goes on for `to_return` after it has handed its kernel over.
static void launch_bound(long to_return) {
    static Kernel after_copy{"after_copy", 3000};
    of_double<long>("call_nanoseconds") = 5000, of_double<long>("return_nanoseconds") = to_return;
    for (int step = 0; step < 400; step++) {
        launch(tick, nullptr, 100), cuMemsetD32Async(0, 0, 25, nullptr), launch(tick, nullptr, 50);
        cuMemcpyDtoHAsync_v2((void*)1, 0, 4, nullptr), launch(after_copy), launch(tick, nullptr, 50), cuStreamSynchronize(nullptr);
    }
}

static void uneven() {
    static Kernel small{"small", 3000, 4, 2400}, large{"large", 3000, 500, 2400};
    of_double<long>("call_nanoseconds") = 5000;
    for (Kernel* kernel : {&small, &large}) {
        for (int step = 0; step < 200; step++) launch(*kernel, nullptr, 200), cuStreamSynchronize(nullptr);
    }
}

// The host is ahead. Prints how often the stream was padded once the recorder had seen that.
static void gpu_bound() {
    static Kernel brief{"brief", 20000};
    launch(brief, nullptr, 40000), cuStreamSynchronize(nullptr), usleep(600000);
    int before = of_double<int>("paddings");
    launch(gemm, nullptr, 10), launch(brief, nullptr, 20000), cuStreamSynchronize(nullptr);
    printf("%d\n", of_double<int>("paddings") - before);
}

// As a server does between requests. The GPU's clock gains 21 us in each pause.
static void bursts() {
    of_double<long>("call_nanoseconds") = 10000, of_double<double>("clock_rate") = 1.00003;
    for (int burst = 1; burst <= 4; burst++) {
        launch(tick, nullptr, 300);
        for (int i = 0; i < 30; i++) assert(!cuLaunchKernel(&tick, burst, 1, 1, 1 + i % 5, 1, 1, 0, nullptr, nullptr, &tick));
        launch(tick, nullptr, 20), cuStreamSynchronize(nullptr), usleep(700000);
    }
}

// It never waits for its stream. The GPU's clock gains about 30 us between pairs.
static void sparse() {
    of_double<long>("call_nanoseconds") = 10000, of_double<double>("clock_rate") = 1.00007;
    for (int i = 0; i < 4000; i++) launch(tick), usleep(1000);
}

static void lifetimes() {
    void *captured, *other;
    cuStreamCreate(&captured, NON_BLOCKING), cuStreamCreate(&other, NON_BLOCKING);
    launch(tick, captured, 200), launch(gemm, other, 2000);
    cuStreamBeginCapture_v2(captured, 0), launch(scale, captured, 500), usleep(600000), cuStreamEndCapture(captured, nullptr);
    launch(tick, captured, 200), cuStreamDestroy_v2(captured), usleep(600000);
    if (fork() == 0) exit(0);
    wait(nullptr);
    launch(tick, nullptr, 200), cuDevicePrimaryCtxReset_v2(0), launch(tick, nullptr, 200), usleep(1200000);
}

// The key is newer than the recorder's, so its destructor runs once the thread's state has gone.
static void late_launches() {
    static pthread_key_t key;
    pthread_key_create(&key, [](void*) { launch(tick, nullptr, 100); });
    std::thread([] { pthread_setspecific(key, &key), launch(tick, nullptr, 100); }).join();
    cuStreamSynchronize(nullptr);
}

// Each launch's grid is its number among `shapes`, so that its place in the order shows.
static void numbered(const char* name, void* stream, int first, int count, int shapes = 7, int thread = 0) {
    static Kernel kernels[] = {{"turns", 100}, {"race", 100}, {"shapes", 100}, {"capture", 100}, {"child", 100}};
    Kernel* kernel = std::find_if(kernels, kernels + 5, [&](Kernel& it) { return it.name == std::string(name); });
    for (int i = first; i < first + count; i++) assert(!cuLaunchKernel(kernel, 1 + i % shapes, 1 + thread, 1, 1, 1, 1, 0, stream, nullptr, kernel));
}

static void without_locks() {
    void* streams[4];
    for (auto& stream : streams) cuStreamCreate(&stream, NON_BLOCKING);
    auto on_threads = [](auto body) {
        std::vector<std::thread> threads;
        for (int i = 0; i < 4; i++) threads.emplace_back(body, i);
        for (auto& thread : threads) thread.join();
    };
    std::atomic<int> turn{0};
    on_threads([&](int own) {
        for (int next = own; next < 200; next += 4) {
            while (turn != next) std::this_thread::yield();
            numbered("turns", streams[0], 50 * next, 50), turn++;
        }
    });
    // With nothing measured, the times show the order that the recorder took the launches in.
    int& refuses_records = of_double<int>("refuses_records");
    refuses_records = 1, on_threads([&](int own) { numbered("race", streams[1], 0, 14000, 7, own); }), refuses_records = 0;
    numbered("shapes", streams[2], 0, 15000, 2500);
    numbered("capture", streams[3], 0, 700), cuStreamBeginCapture_v2(streams[3], 0), numbered("capture", streams[3], 0, 700);
    cuStreamEndCapture(streams[3], nullptr), numbered("capture", streams[3], 0, 700);
    if (fork() == 0) numbered("child", streams[3], 0, 700), cuStreamSynchronize(streams[3]), exit(0);
    wait(nullptr);
    for (auto stream : streams) cuStreamSynchronize(stream);
}

// The first event is held up, so the GPU's clock is taken to be early, and there seems to be no time for the work.
static void squeezed() {
    of_double<int>("record_microseconds") = 20000, numbered("turns", nullptr, 0, 1), of_double<int>("record_microseconds") = 0;
    for (int burst = 0; burst < 200; burst++) numbered("turns", nullptr, 1 + 50 * burst, 50), usleep(burst % 2 * 200);
    cuStreamSynchronize(nullptr);
}

static void die_soon() {
    std::thread([] { sleep(3), raise(SIGKILL); }).detach();
}

// So that none of them is likely to be timed again.
static void make_familiar(Kernel& kernel, void* stream, decltype(&cuLaunchKernel) function = cuLaunchKernel) {
    launch(kernel, stream, 20000, function);
    function == cuLaunchKernel ? cuStreamSynchronize(stream) : cuStreamSynchronize_ptsz(stream);
    usleep(600000), launch(kernel, stream, 3, function);
}

// One stream has finished its kernels, and waits for the other.
static void hang_behind_an_event(bool is_collective_stuck) {
    void *compute, *network, *event;
    cuStreamCreate(&compute, NON_BLOCKING), cuStreamCreate(&network, NON_BLOCKING), cuEventCreate(&event, 0);
    make_familiar(tick, compute);
    if (is_collective_stuck) {
        launch(tick, compute, 5), launch(reduce, network), cuEventRecord(event, network);
        cuStreamWaitEvent(compute, event, 0), launch(scale, compute);
    } else {
        tick.nanoseconds = spin.nanoseconds, launch(tick, compute), cuEventRecord(event, compute);
        cuStreamWaitEvent(network, event, 0), launch(reduce, network);
    }
    die_soon(), cuStreamSynchronize(compute);
}

// Prints the time of each step's kernels.
static void uneven_steps(bool has_new_grids) {
    void* event;
    cuEventCreate(&event, 0);
    for (int step = 1; step <= 300; step++) {
        long total = 0;
        for (int i = 0; i < 30; i++) {
            total += gemm.nanoseconds = step % 2 ? 20000 + 40000 * drand48() : 300000 * drand48();
            assert(!cuLaunchKernel(&gemm, has_new_grids ? 30 * step + i : 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, &gemm));
        }
        cuEventRecord(event, nullptr), cuEventSynchronize(event), printf("%ld\n", total);
    }
}

// Each kernel waits for the one before it, on the next of the streams.
static void hand_overs(int waits_every) {
    void *streams[3], *event;
    for (auto& stream : streams) cuStreamCreate(&stream, NON_BLOCKING);
    cuEventCreate(&event, 0), scale.nanoseconds = 100000;
    for (int step = 1; step <= 400; step++) {
        for (int i = 0; i < 12; i++) {
            cuStreamWaitEvent(streams[i % 3], event, 0), launch(i % 2 ? gemm : scale, streams[i % 3]);
            cuEventRecord(event, streams[i % 3]);
        }
        if (step % waits_every == 0) cuEventSynchronize(event);
    }
}

// Two streams run side by side, and take turns with the default one if they are blocking.
static void default_turns(unsigned flags, int waits_every) {
    void* streams[2];
    for (auto& stream : streams) cuStreamCreate(&stream, flags);
    scale.nanoseconds = 100000;
    for (int step = 1; step <= 300; step++) {
        for (int i = 0; i < 6; i++) launch(scale, streams[0], 2), launch(scale, streams[1]), launch(gemm);
        if (step % waits_every == 0) cuStreamSynchronize(nullptr), cuStreamSynchronize(streams[0]);
    }
}

// Threads share the default stream, a blocking one and an event, in no order.
static void tangle() {
    void *streams[2] = {}, *event;
    cuStreamCreate(&streams[1], BLOCKING), cuEventCreate(&event, 0);
    std::vector<std::thread> threads;
    for (unsigned seed = 0; seed < 4; seed++) threads.emplace_back([&, seed]() mutable {
        for (int i = 0; i < 20000; i++) {
            void* stream = streams[rand_r(&seed) % 2];
            launch(tick, stream);
            if (i % 3 == 0) rand_r(&seed) % 2 ? cuEventRecord(event, stream) : cuStreamWaitEvent(stream, event, 0);
        }
    });
    for (auto& thread : threads) thread.join();
    cuStreamSynchronize(streams[0]), cuStreamSynchronize(streams[1]), sleep(2), raise(SIGKILL);
}

static void order(void* first, void* then) {
    static void* event = (cuEventCreate(&event, 0), event);
    cuEventRecord(event, first), cuStreamWaitEvent(then, event, 0);
}

// Prints the time of each step's kernels. Each layer waits for a collective, or for a stream that has long been idle.
static void layers(bool has_collectives) {
    void *compute, *network;
    cuStreamCreate(&compute, NON_BLOCKING), cuStreamCreate(&network, NON_BLOCKING), reduce.nanoseconds = 100000, launch(reduce, network);
    for (int step = 0; step < 120; step++) {
        gemm.nanoseconds = 30000 + 240000 * drand48();
        for (int layer = 0; layer < 12; layer++) {
            if (has_collectives) order(compute, network), launch(reduce, network);
            order(network, compute), launch(gemm, compute, 4);
        }
        cuStreamSynchronize(compute), printf("%ld\n", 48 * gemm.nanoseconds);
    }
}

// The thread waits for an event, after which the stream waits for a collective.
static void wait_for_earlier_event() {
    void *compute, *network, *event;
    cuStreamCreate(&compute, NON_BLOCKING), cuStreamCreate(&network, NON_BLOCKING), cuEventCreate(&event, 0), reduce.nanoseconds = 3000000;
    for (int step = 0; step < 200; step++) {
        launch(gemm, compute, 10), order(compute, network), cuEventRecord(event, compute);
        launch(reduce, network), order(network, compute), cuEventSynchronize(event);
        launch(gemm, compute, 10), cuStreamSynchronize(compute);
    }
}

// The thread waits for an event, before which the stream waits for a collective.
static void wait_for_later_event() {
    void *compute, *network, *event;
    cuStreamCreate(&compute, NON_BLOCKING), cuStreamCreate(&network, NON_BLOCKING), cuEventCreate(&event, 0), reduce.nanoseconds = 2400000;
    for (int step = 0; step < 400; step++) {
        launch(reduce, network), launch(gemm, compute, 10), order(network, compute);
        cuEventRecord(event, compute), cuEventSynchronize(event);
    }
}

// The default stream has had work, and from then on only records events or only waits for them.
static void bystander(bool waits) {
    void *stream, *events[2];
    cuStreamCreate(&stream, NON_BLOCKING), cuEventCreate(&events[0], 0), cuEventCreate(&events[1], 0);
    launch(scale, nullptr, 500), tick.nanoseconds = 20000;
    for (int step = 0; step < 250; step++) {
        for (int i = 0; i < 400; i++) {
            launch(tick, stream);
            for (int j = 0; j < 6; j++) waits ? order(stream, nullptr) : order(nullptr, stream);
        }
        cuEventRecord(events[step % 2], stream), cuEventSynchronize(events[1 - step % 2]);
    }
    raise(SIGKILL);
}

// Prints the copies' and the memsets' time. The new grids use up the turns of new shapes.
static void new_sizes() {
    long copies = 0, memsets = 0;
    for (int step = 1; step <= 1500; step++) {
        long size = 200000 + 800000 * drand48();
        for (int i = 0; i < 50; i++) assert(!cuLaunchKernel(&tick, 50 * step + i, 1, 1, 1, 1, 1, 0, nullptr, nullptr, &tick));
        cuMemcpyHtoDAsync_v2(0, (void*)1, size, nullptr), cuMemsetD32Async(0, 0, 50 * size, nullptr);
        copies += size / 20, memsets += 2000 + size / 5;
        usleep(600), cuStreamSynchronize(nullptr);
    }
    printf("%ld %ld\n", copies, memsets);
}

// Something takes long between some familiar kernels and the wait for them.
static void distraction(std::string what) {
    auto function = what == "allocation" ? cuLaunchKernel_ptsz : cuLaunchKernel;
    make_familiar(tick, nullptr, function), of_double<long>("wait_nanoseconds") = 25000;
    if (what == "allocation") cuMemHostAlloc(nullptr, 1500000000, 0);
    if (what == "prefetch") cuMemPrefetchAsync(0, 18000000000, 0, nullptr);
    for (int i = 0; what == "host code" && i < 30; i++) cuStreamSynchronize(nullptr), launch(tick, nullptr, 3), usleep(20000);
    what == "allocation" ? cuStreamSynchronize_ptsz(nullptr) : cuStreamSynchronize(nullptr);
}

int main(int, char** arguments) {
    std::string scenario = arguments[1];
    cuInit(0);
    if (scenario == "each way") each_way();
    if (scenario == "hand-overs") hand_overs(atoi(arguments[2]));
    if (scenario == "default turns") default_turns(atoi(arguments[2]), atoi(arguments[3]));
    for (int i = 0; scenario == "large copies" && i < 400; i++) {
        launch(gemm), cuMemcpyHtoDAsync_v2(1L << 48, (void*)1, 1 << 20, nullptr);
        for (size_t mebibytes : {1, 64}) cuMemcpyDtoDAsync_v2(1L << 48, 1L << 48, mebibytes << 20, nullptr);
        if (i == 399) cuStreamSynchronize(nullptr);
    }
    if (void* stream; scenario == "beside an upload") {
        cuStreamCreate(&stream, NON_BLOCKING);
        for (int step = 0; step < 100; step++) {
            cuMemcpyHtoDAsync_v2(1L << 48, (void*)1, 64 << 20, stream), launch(scale, nullptr, 30), cuStreamSynchronize(stream);
            launch(gemm, nullptr, 10), cuStreamSynchronize(nullptr);
        }
    }
    if (scenario == "many streams") {
        std::vector<void*> streams(500);
        for (auto& stream : streams) cuStreamCreate(&stream, BLOCKING);
        for (int i = 0; i < 100000; i++) launch(tick, streams[i % 500]), launch(tick);
        cuStreamSynchronize(nullptr);
    }
    if (void* stream; scenario == "unmarked backlog" || scenario == "spin and launch") {
        cuStreamCreate(&stream, BLOCKING), gemm.nanoseconds = scale.nanoseconds = 1500000;
        if (scenario == "spin and launch") launch(gemm), launch(spin, stream);
        for (int i = 0; i < 800; i++) launch(scale), launch(gemm, stream), usleep(scenario == "spin and launch" ? 40000 : 0);
        cuStreamSynchronize(nullptr), cuStreamSynchronize(stream);
    }
    if (scenario == "slow queries" || scenario == "one slow query") {
        graph.nanoseconds = 10000;
        of_double<int>(scenario == "slow queries" ? "query_microseconds" : "first_query_microseconds") = atoi(arguments[2]);
        for (int i = 0; i < 300; i++) cuGraphLaunch(&graph, nullptr);
        cuStreamSynchronize(nullptr);
    }
    if (scenario == "tangle") tangle();
    if (void* stream; scenario == "backlog") {
        cuStreamCreate(&stream, NON_BLOCKING), launch(tick, stream), launch(gemm, nullptr, 15000), order(nullptr, stream);
        launch(tick, stream), cuStreamSynchronize(stream);
    }
    if (scenario == "sharded" || scenario == "prefetched") layers(scenario == "sharded");
    if (scenario == "earlier event") wait_for_earlier_event();
    if (scenario == "later event") wait_for_later_event();
    if (scenario == "only waits" || scenario == "only records") bystander(scenario == "only waits");
    if (scenario == "new sizes") new_sizes();
    if (scenario == "distraction") distraction(arguments[2]);
    for (int step = 0; scenario == "partly" && step < 40; step++) {
        cuflow_phase_begin("forward"), launch(scale, nullptr, 300), cuflow_phase_end();
        launch(gemm, nullptr, 100);
        if (step % 2) cuStreamSynchronize(nullptr);
    }
    if (void *streams[2], *event; scenario == "shared event") {
        cuStreamCreate(&streams[0], NON_BLOCKING), cuStreamCreate(&streams[1], NON_BLOCKING), cuEventCreate(&event, 0);
        for (int step = 0; step < 100; step++) {
            launch(gemm, streams[0], 40), cuEventRecord(event, streams[0]);
            std::thread(cuEventRecord, event, streams[1]).join(), cuEventSynchronize(event), usleep(10000);
        }
    }
    if (void* stream; scenario == "side by side") {
        cuStreamCreate(&stream, NON_BLOCKING);
        for (int step = 0; step < 100; step++) launch(gemm, nullptr, 10), launch(scale, stream, 30), cuStreamSynchronize(nullptr);
    }
    for (long gpu = 1; scenario == "peers" && gpu <= 2; gpu++) cuMemcpyDtoDAsync_v2(1L << 48, gpu << 48, 4 << 20, nullptr);
    for (int i = 0; scenario == "graph after a reset" && i < 2; i++) {
        cuGraphLaunch(&graph, nullptr), cuStreamSynchronize(nullptr), cuDevicePrimaryCtxReset_v2(0);
    }
    if (scenario == "slow pairs") slow_pairs();
    if (scenario == "slow host") slow_host();
    if (scenario == "no padding") of_double<int>("refuses_padding") = 1, launch_bound(0), printf("%d\n", of_double<int>("paddings"));
    if (scenario == "launch-bound") launch_bound(1500);
    if (scenario == "no waits") {
        of_double<long>("call_nanoseconds") = 10000, launch(tick, nullptr, 40000);
        printf("%d %d\n", of_double<int>("records") / 2, of_double<int>("paddings"));
    }
    if (scenario == "stuck launch") {
        std::thread([] { sleep(1), raise(SIGKILL); }).detach();
        launch(tick, nullptr, 200), of_double<long>("call_nanoseconds") = spin.nanoseconds, launch(tick);
    }
    if (scenario == "GPU-bound") gpu_bound();
    if (scenario == "sparse") sparse();
    if (scenario == "uneven") uneven();
    if (scenario == "late launches") late_launches();
    if (scenario == "flood") tick.nanoseconds = 0, launch(tick, nullptr, 200000), cuStreamSynchronize(nullptr);
    if (scenario == "bursts") bursts();
    if (scenario == "told to start") {
        launch(tick, nullptr, 100);
        if (fork()) return wait(nullptr), 0;
        launch(tick, nullptr, 100), assert(!system(arguments[2]));
        launch(scale, nullptr, 100), cuStreamSynchronize(nullptr);
    }
    for (int i = 0; scenario == "managed" && i < 5; i++) cuMemcpy(4096, 4096, 20000000);
    if (scenario == "without locks") without_locks();
    if (scenario == "squeezed") squeezed();
    if (scenario == "launch during a copy") {
        make_familiar(tick, nullptr);
        std::thread copier(cuMemcpy, 4096, 4096, 8000000000);
        usleep(300000), launch(tick, nullptr, 3), copier.join(), cuStreamSynchronize(nullptr);
    }
    if (scenario == "stuck collective" || scenario == "waiting collective") hang_behind_an_event(scenario[0] == 's');
    if (scenario == "event waits" || scenario == "new grids") uneven_steps(scenario[0] == 'n');
    if (scenario == "per-thread spin") {
        make_familiar(tick, nullptr, cuLaunchKernel_ptsz), tick.nanoseconds = spin.nanoseconds;
        launch(tick, nullptr, 1, cuLaunchKernel_ptsz), die_soon(), cuStreamSynchronize_ptsz(nullptr);
    }
    // It never waits, since a thread that wakes late would add to the error.
    if (scenario == "brief") {
        of_double<long>("call_nanoseconds") = 8000, tick.nanoseconds = atol(arguments[2]);
        launch(tick, nullptr, 20000);
    }
    if (scenario == "slow kernel") {
        make_familiar(tick, nullptr), tick.nanoseconds = 1200000000;
        launch(tick), cuStreamSynchronize(nullptr);
    }
    if (long context; scenario == "release" || scenario == "last release") {
        for (int i = 0; i < (scenario == "release" ? 2 : 1); i++) cuDevicePrimaryCtxRetain(&context, 0);
        launch(reduce), cuDevicePrimaryCtxRelease_v2(0), die_soon(), sleep(9);
    }
    for (int i = 0; scenario == "short-lived threads" && i < 5000; i++) {
        std::thread([] { launch(tick, nullptr, 10, cuLaunchKernel_ptsz), cuStreamSynchronize_ptsz(nullptr); }).join();
    }
    if (scenario == "lifetimes") lifetimes();
    for (int step = 0; scenario == "two sizes" && step < 400; step++) {
        for (long nanoseconds : {20000, 100000}) {
            cuflow_phase_begin(nanoseconds < 50000 ? "small" : "large");
            gemm.nanoseconds = nanoseconds, launch(nanoseconds < 50000 ? tick : scale), launch(gemm);
            cuflow_phase_end();
        }
        if (step % 10 == 9) cuStreamSynchronize(nullptr);
    }
    for (int step = 0; scenario == "steps" && step < 60; step++) {
        cuflow_phase_begin(("step " + std::to_string(step)).c_str());
        for (int layer = 0; layer < 40; layer++) launch(gemm), launch(scale, nullptr, 2), launch(tick, nullptr, 3);
        cuStreamSynchronize(nullptr), usleep(2000);
        cuflow_phase_end();
    }
    if (scenario == "idle" || scenario == "long kernel") {
        if (scenario == "long kernel") gemm.nanoseconds = 2500000000;
        launch(tick, nullptr, 200), launch(gemm), launch(tick, nullptr, 5), sleep(3);
    }
    if (scenario == "spin" || scenario == "collective" || scenario == "untimed spin") {
        // It has always been short, so this time too it is most likely not timed.
        if (scenario == "untimed spin") spin.nanoseconds = 3000, launch(spin, nullptr, 9), spin.nanoseconds = reduce.nanoseconds;
        launch(tick, nullptr, 200), launch(scenario == "collective" ? reduce : spin), launch(scale, nullptr, 5);
        die_soon(), cuStreamSynchronize(nullptr);
    }
}
