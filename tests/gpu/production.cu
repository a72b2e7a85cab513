// CUDA programs for switching, hanging and long runs, whose counts are known in advance. The first argument picks one.
#include <cuda_profiler_api.h>
#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#define MUST(call)                                                       \
  if (int status = (call)) {                                             \
    fprintf(stderr, "line %d: %s gave %d\n", __LINE__, #call, status);   \
    exit(70);                                                            \
  }

using Count = unsigned long long;

__global__ void alone(Count* count) { atomicAdd(count, 1); }
__global__ void in_graph(Count* count) { atomicAdd(count, 1); }
__global__ void not_loaded_yet(Count* count) { atomicAdd(count, 1); }
__global__ void spin(unsigned milliseconds) {
  auto now = [] {
    Count time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  };
  for (Count start = now(); now() - start < milliseconds * 1'000'000ull;) {}
}

Count* counted;
std::atomic<Count> launched;

// A stream and a graph that stay alive.
struct Worker {
  cudaStream_t stream;
  cudaGraphExec_t runnable = nullptr;
  int nodes;

  explicit Worker(int nodes = 10) : nodes(nodes) {
    MUST(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    if (nodes) capture(cudaStreamCaptureModeThreadLocal);
  }

  void capture(cudaStreamCaptureMode mode, int pause_microseconds = 0) {
    cudaGraph_t graph;
    if (runnable) MUST(cudaGraphExecDestroy(runnable));
    MUST(cudaStreamBeginCapture(stream, mode));
    for (int i = 0; i < nodes; i++) {
      in_graph<<<1, 1, 0, stream>>>(counted);
      if (pause_microseconds) usleep(pause_microseconds);
    }
    MUST(cudaStreamEndCapture(stream, &graph));
    MUST(cudaGraphInstantiate(&runnable, graph, 0));
    MUST(cudaGraphDestroy(graph));
  }

  void launch(int kernels) {
    if (nodes) MUST(cudaGraphLaunch(runnable, stream));
    for (int i = 0; i < kernels; i++) alone<<<1, 1, 0, stream>>>(counted);
    launched += kernels + nodes;
  }

  void wait() { MUST(cudaStreamSynchronize(stream)); }
};

// 20 windows of 50 kernels, with others between them. Some pauses are long enough for CUPTI to be taken away.
template <class Start, class Stop> void windows(Start start, Stop stop) {
  Worker worker;
  for (int window = 0; window < 20; window++) {
    if (window % 7 == 1) usleep(1'100'000);
    worker.launch(3), worker.launch(3);
    start(window);
    worker.launch(40);
    stop();
  }
  worker.launch(3);
}

// Four threads. Those that doze may wake at any moment of a detachment.
void load(double seconds, const std::string& kind) {
  auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  std::vector<std::thread> threads;
  for (int place = 0; place < (kind == "capturing" ? 1 : 4); place++) {
    threads.emplace_back([=] {
      bool dozes = place > 0 && kind.find("dozing") == 0;
      Worker worker(dozes && kind == "dozing" ? 0 : 10);
      for (int round = 0; std::chrono::steady_clock::now() < end; round++) {
        if (dozes) usleep(rand() % (kind == "dozing-long" ? 400'000 : 8'000));
        if (kind == "capturing") worker.capture(cudaStreamCaptureModeGlobal, 500);
        if (kind == "busy" && place == 0 && round % 50 == 0) worker.capture(cudaStreamCaptureModeThreadLocal);
        worker.launch(20);
        worker.wait();
      }
    });
  }
  for (auto& thread : threads) thread.join();
}

// A thread's last call before CUPTI goes dormant is recorded, and it then launches graphs in the gap.
void sleeper() {
  Worker own(0);
  std::atomic<int> turn{0};
  auto wait_for = [&](int wanted) { while (turn < wanted) usleep(1000); };
  MUST(cudaProfilerStart());
  std::thread other([&] {
    Worker worker;
    worker.launch(0), worker.wait(), turn++;
    wait_for(2);
    for (int i = 0; i < 3; i++) worker.launch(0), worker.wait();
  });
  wait_for(1);
  MUST(cudaProfilerStop());
  usleep(1'100'000);
  own.launch(3), own.wait(), turn++;
  other.join();
}

size_t resident_kibibytes() {
  size_t pages;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize() >> 10;
}

// Prints the memory in use on the host and the GPU, in KiB, after each tenth.
void flood(Count kernels) {
  Worker worker(200);
  for (int tenth = 1; tenth <= 10; tenth++) {
    while (launched < kernels * tenth / 10) {
      for (int i = 0; i < 10; i++) worker.launch(10);
      worker.wait();
    }
    size_t free, total;
    MUST(cudaMemGetInfo(&free, &total));
    printf("%zu %zu\n", resident_kibibytes(), (total - free) >> 10);
  }
}

// Threads launch kernels and graphs. Prints the host's memory in KiB after each tenth, and then the count of kernels.
void soak(Count launches, int count) {
  std::vector<Worker> workers(count);
  for (int tenth = 0; tenth < 10; tenth++) {
    std::vector<std::thread> threads;
    for (Worker& worker : workers) {
      threads.emplace_back([&] {
        for (Count round = 0; round < launches / 10 / count / 100; round++) {
          worker.launch(99);
          if (round % 4 == 0) worker.wait();
        }
      });
    }
    for (auto& thread : threads) thread.join();
    printf("%zu\n", resident_kibibytes());
  }
  printf("%llu\n", launched.load());
}

// Five operations wait behind a kernel of four seconds.
void stall() {
  Worker worker(0), other(0);
  spin<<<1, 1, 0, worker.stream>>>(0);
  worker.launch(10);
  worker.wait();
  nvtxRangePushA("step 7");
  nvtxRangePushA("exchange");
  spin<<<1, 1, 0, worker.stream>>>(4000);
  nvtxRangePop();
  worker.launch(4);
  MUST(cudaMemsetAsync(counted + 1, 0, sizeof(Count), worker.stream));
  other.launch(2);
  puts("waiting"), fflush(stdout);
  worker.wait();
  nvtxRangePop();
}

// A call of this kind, made while a kernel is stuck, takes a lock or a turn that CUPTI's flush could wait for.
void hang(const std::string& kind) {
  Worker worker(0);
  void *on_gpu, *on_host;
  MUST(cudaMalloc(&on_gpu, 64 << 20));
  MUST(cudaMallocHost(&on_host, 1 << 20));
  spin<<<1, 1, 0, worker.stream>>>(200);
  worker.launch(100);
  spin<<<1, 1, 0, worker.stream>>>(4000);
  puts("waiting"), fflush(stdout);
  if (kind == "lazy") not_loaded_yet<<<1, 1, 0, worker.stream>>>(counted), launched++;
  if (kind == "free") MUST(cudaFree(on_gpu));
  if (kind == "free-host") MUST(cudaFreeHost(on_host));
  if (kind == "streams") for (int i = 0; i < 40; i++) Worker(0);
  if (kind == "full-queue") worker.launch(3000);
  worker.wait();
}

// All are alive at once.
void crowd(int count) {
  std::atomic<int> arrived{0};
  std::vector<std::thread> threads;
  Worker worker(0);
  for (int i = 0; i < count; i++) {
    threads.emplace_back([&] {
      worker.launch(1);
      for (arrived++; arrived < count;) usleep(1000);
      worker.launch(1);
    });
  }
  for (auto& thread : threads) thread.join();
}

// A thread's first call is the launch of a graph, at any moment, which no detachment would survive.
void newcomers(double seconds) {
  auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  Worker own(0), other;
  std::thread starter([&] {
    for (; std::chrono::steady_clock::now() < end; usleep(rand() % 4000))
      std::thread([&] { other.launch(0), other.wait(); }).join();
  });
  while (std::chrono::steady_clock::now() < end) own.launch(20), own.wait();
  starter.join();
}

int main(int argc, char** argv) {
  std::string program = argc > 1 ? argv[1] : "";
  MUST(cudaMalloc(&counted, 2 * sizeof(Count)));
  MUST(cudaMemset(counted, 0, sizeof(Count)));
  MUST(cudaDeviceSynchronize());
  if (program == "profiler-windows") {
    windows([](int) { MUST(cudaProfilerStart()); }, [] { MUST(cudaProfilerStop()); });
  } else if (program == "range-windows") {
    windows([](int window) { nvtxRangePushA(("window " + std::to_string(window)).c_str()); }, nvtxRangePop);
  } else if (program == "on-demand") {
    Worker worker;
    for (std::string line; puts("ready"), fflush(stdout), std::getline(std::cin, line);) worker.launch(40), worker.wait();
  } else if (program == "load" && argc == 4) {
    load(atof(argv[2]), argv[3]);
  } else if (program == "flood" && argc == 3) {
    flood(atoll(argv[2]));
  } else if (program == "soak" && argc == 4) {
    soak(atoll(argv[2]), atoi(argv[3]));
  } else if (program == "sleeper") {
    sleeper();
  } else if (program == "stall") {
    stall();
  } else if (program == "hang" && argc == 3) {
    hang(argv[2]);
  } else if (program == "crowd") {
    crowd(500);
  } else if (program == "newcomers") {
    newcomers(6);
  } else if (program == "idle") {
    Worker worker;
    for (int round = 0; round < 300; round++) worker.launch(40), usleep(round == 100 ? 700'000 : 10'000);
  } else {
    fprintf(stderr, "no program called '%s'\n", program.c_str());
    return 2;
  }
  Count result;
  MUST(cudaDeviceSynchronize());
  MUST(cudaMemcpy(&result, counted, sizeof result, cudaMemcpyDeviceToHost));
  return result == launched ? 0 : 71;
}
