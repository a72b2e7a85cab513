// CUDA programs before and after a change. predictions.py says what each change is.
//
// In each turn, both forms are timed with no tracer attached, and the first is recorded.
#include <cuda_runtime.h>
#include <cuflow.h>
#include <semaphore.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <thread>

#define MUST(call) \
  if (cudaError_t error = (call)) fprintf(stderr, "%s: %s\n", #call, cudaGetErrorName(error)), exit(1)

using Step = std::function<void()>;
using Clock = std::chrono::steady_clock;

constexpr int STEPS = 40;

float* out;

// A chain of dependent operations in few blocks, so that its time follows `turns` and leaves room for other kernels.
#define KERNEL(name)                                                     \
  __global__ void name(float* out, int turns) {                          \
    float value = threadIdx.x;                                           \
    for (int turn = 0; turn < turns; turn++) value = value * 0.5f + 1.f; \
    out[blockIdx.x * blockDim.x + threadIdx.x] = value;                  \
  }
KERNEL(prepare)
KERNEL(solve)
KERNEL(side)
KERNEL(finish)

// About a microsecond on Hopper.
constexpr int US = 400;

void launch(void (*kernel)(float*, int), double us, cudaStream_t stream = 0, int blocks = 16) {
  kernel<<<blocks, 128, 0, stream>>>(out, int(us * US));
}

double since(Clock::time_point start) { return std::chrono::duration<double, std::nano>(Clock::now() - start).count(); }

void host_work(double us) {
  for (auto start = Clock::now(); since(start) < us * 1000;) {
  }
}

cudaStream_t new_stream(unsigned flags = cudaStreamNonBlocking) {
  cudaStream_t stream;
  MUST(cudaStreamCreateWithFlags(&stream, flags));
  return stream;
}

cudaEvent_t new_event() {
  cudaEvent_t event;
  MUST(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return event;
}

void order(cudaStream_t first, cudaStream_t then, cudaEvent_t event) {
  MUST(cudaEventRecord(event, first));
  MUST(cudaStreamWaitEvent(then, event));
}

Step captured(cudaStream_t stream, const Step& step) {
  cudaGraph_t graph;
  cudaGraphExec_t exec;
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  step();
  MUST(cudaStreamEndCapture(stream, &graph));
  MUST(cudaGraphInstantiate(&exec, graph, 0));
  return [=] { MUST(cudaGraphLaunch(exec, stream)); };
}

Step waited(cudaStream_t stream, const Step& step) {
  return [=] {
    step();
    MUST(cudaStreamSynchronize(stream));
  };
}

Step branches(cudaStream_t main, double solve_us, double side_us) {
  return [=, other = new_stream(), fork = new_event(), join = new_event()] {
    launch(prepare, 200, main);
    order(main, other, fork);
    launch(solve, solve_us, main);
    launch(side, side_us, other);
    order(other, main, join);
    launch(finish, 200, main);
  };
}

Step small_kernels(cudaStream_t stream, double us) {
  return [=] {
    for (int kernel = 0; kernel < 150; kernel++) host_work(8), launch(kernel ? solve : prepare, us, stream);
  };
}

Step uploads(bool is_overlapped) {
  constexpr size_t BYTES = 16 << 20;
  void *host = calloc(BYTES, 1), *device;
  if (is_overlapped) MUST(cudaMallocHost(&host, BYTES));
  memset(host, 1, BYTES);
  MUST(cudaMalloc(&device, BYTES));
  return [=, main = new_stream(), copier = new_stream(), copied = new_event()] {
    // When overlapped, this step's kernel works on what the step before has copied.
    if (is_overlapped) MUST(cudaStreamWaitEvent(main, copied));
    MUST(cudaMemcpyAsync(device, host, BYTES, cudaMemcpyHostToDevice, is_overlapped ? copier : main));
    if (is_overlapped) MUST(cudaEventRecord(copied, copier));
    launch(solve, 1500, main);
    launch(finish, 100, main);
    MUST(cudaStreamSynchronize(main));
  };
}

void download(void* host, void* device, size_t bytes, cudaStream_t stream) {
  MUST(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream));
}

// When overlapped, it copies the result of the step before.
Step downloads(double solve_us, bool is_overlapped, bool is_pinned) {
  constexpr size_t BYTES = 64 << 20;
  void *host = memset(malloc(BYTES), 1, BYTES), *device;
  if (is_pinned) MUST(cudaMallocHost(&host, BYTES));
  MUST(cudaMalloc(&device, BYTES));
  return [=, main = new_stream(), copier = new_stream(), solved = new_event()] {
    if (is_overlapped) order(main, copier, solved), download(host, device, BYTES, copier);
    launch(solve, solve_us, main);
    if (!is_overlapped) download(host, device, BYTES, main);
    MUST(cudaDeviceSynchronize());
  };
}

Step relay(double side_us) {
  return [=, one = new_stream(), two = new_stream(), three = new_stream(), event = new_event()] {
    for (int part = 0; part < 4; part++) {
      launch(prepare, 150, one), order(one, two, event);
      launch(side, side_us, two), order(two, three, event);
      launch(finish, 250, three);
    }
    MUST(cudaStreamSynchronize(three));
  };
}

// Two threads, with a stream each.
Step taking_turns(double solve_us) {
  auto turn = [=](cudaStream_t stream) {
    launch(prepare, 200, stream), launch(solve, solve_us, stream);
    MUST(cudaStreamSynchronize(stream));
  };
  sem_t *go = new sem_t, *done = new sem_t;
  sem_init(go, 0, 0), sem_init(done, 0, 0);
  std::thread([=, stream = new_stream()] {
    while (!sem_wait(go)) turn(stream), sem_post(done);
  }).detach();
  return [=, stream = new_stream()] { turn(stream), sem_post(go), sem_wait(done); };
}

const std::map<std::string, std::function<Step(bool)>> PAIRS = {
    {"gpu-bound",
     [](bool after) {
       return waited(0, [=] { launch(prepare, 300), launch(solve, after ? 750 : 1500, 0, 132), launch(finish, 200); });
     }},
    {"launch-bound-kernel", [](bool after) { return waited(0, small_kernels(0, after ? 1.5 : 3)); }},
    {"launch-bound-graph",
     [](bool after) {
       cudaStream_t stream = new_stream();
       return waited(stream, after ? captured(stream, small_kernels(stream, 4)) : small_kernels(stream, 4));
     }},
    {"short-branch",
     [](bool after) {
       cudaStream_t main = new_stream();
       return waited(main, branches(main, 1500, after ? 450 : 900));
     }},
    {"long-branch",
     [](bool after) {
       cudaStream_t main = new_stream();
       return waited(main, branches(main, after ? 375 : 1500, 900));
     }},
    {"graph-branch",
     [](bool after) {
       cudaStream_t main = new_stream();
       return waited(main, captured(main, branches(main, after ? 300 : 1200, 700)));
     }},
    {"sync",
     [](bool after) -> Step {
       return [=] {
         host_work(700), launch(prepare, 400), launch(solve, 1200);
         if (!after) MUST(cudaStreamSynchronize(0));
       };
     }},
    {"polling",
     [](bool after) -> Step {
       return [=, solved = new_event()] {
         launch(solve, after ? 2500 : 5000);
         MUST(cudaEventRecord(solved, 0));
         while (cudaEventQuery(solved) == cudaErrorNotReady) {
         }
         launch(finish, 300);
       };
     }},
    {"taking-turns", [](bool after) { return taking_turns(after ? 2000 : 4000); }},
    {"pageable-copy", uploads},
    {"download", [](bool after) { return downloads(2500, after, after); }},
    {"copy-bound", [](bool after) { return downloads(after ? 500 : 1000, true, true); }},
    {"relay", [](bool after) { return relay(after ? 150 : 600); }},
    {"host-phase",
     [](bool after) -> Step {
       return [=] {
         cuflow_phase_begin("assemble"), host_work(after ? 600 : 2400), cuflow_phase_end();
         launch(prepare, 300), launch(solve, 1000);
       };
     }},
    {"default-stream",
     [](bool after) {
       return waited(0, [=, one = new_stream(cudaStreamDefault), other = new_stream(cudaStreamDefault)] {
         launch(solve, after ? 250 : 1000, one), launch(side, 600, other), launch(finish, 300);
       });
     }},
    {"default-barrier",
     [](bool after) {
       return waited(0, [=, one = new_stream(cudaStreamDefault), other = new_stream(cudaStreamDefault)] {
         for (int part = 0; part < 3; part++)
           launch(prepare, 100), launch(side, after ? 200 : 800, one), launch(solve, 500, other);
         launch(finish, 100);
       });
     }},
    {"full-queue",
     [](bool after) -> Step {
       return [=] {
         launch(prepare, 20);
         for (int kernel = 0; kernel < 100; kernel++) launch(solve, after ? 10 : 20);
       };
     }},
    {"host-function",
     [](bool after) {
       cudaStream_t stream = new_stream();
       return waited(stream, [=] {
         launch(solve, after ? 500 : 1000, stream);
         MUST(cudaLaunchHostFunc(stream, [](void*) { host_work(500); }, nullptr));
         launch(finish, 300, stream);
       });
     }},
};

double run(const Step& step, int steps) {
  MUST(cudaDeviceSynchronize());
  auto start = Clock::now();
  for (int turn = 0; turn < steps; turn++) cuflow_phase_begin("step"), step(), cuflow_phase_end();
  MUST(cudaDeviceSynchronize());
  return since(start) / steps;
}

int main(int, char** arguments) {
  const auto& make = PAIRS.at(arguments[1]);
  MUST(cudaMalloc(&out, 1 << 20));
  Step forms[] = {make(false), make(true)};
  for (const Step& form : forms) run(form, 3);
  puts("ready"), fflush(stdout);
  while (getchar() != EOF) {
    // CUPTI leaves during the first steps, which are not timed.
    run(forms[0], STEPS);
    for (const Step& form : forms) printf("%.0f ", run(form, STEPS));
    cuflow_start();
    // A graph's edges are recorded as it is made.
    Step recorded = arguments[1] == std::string("graph-branch") ? make(false) : forms[0];
    run(recorded, 3);
    cuflow_phase_begin("block"), run(recorded, STEPS), cuflow_phase_end();
    cuflow_stop();
    puts(""), fflush(stdout);
  }
}
