// What the recorder costs the application's thread. Run by recorder.py.
#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <vector>

extern "C" {
int cuInit(unsigned);
void double_call(uint32_t domain, uint32_t id, const char* name, uint32_t site, uint32_t correlation, int result);
}

constexpr int BURSTS = 200, PER_BURST = 10'000, COLD_CALLS = 5'000;

// Of `body`, with `between` run untimed before each sample.
template <class Between, class Body> static double median_of(int samples, Between between, Body body) {
  std::vector<double> times;
  for (int sample = 0; sample < samples; sample++) {
    between();
    auto start = std::chrono::steady_clock::now();
    body();
    times.push_back(std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[samples / 2];
}

// The pause stands for the work that a program does between events, so that nothing is dropped.
template <class Body> static double median_nanoseconds(Body body) {
  auto burst = [&] {
    for (int i = 0; i < PER_BURST; i++) body();
  };
  return median_of(BURSTS, [] { usleep(2000); }, burst) / PER_BURST;
}

// Between a framework's launches, so much else runs that our code and data have left the core's own caches.
template <class Body> static double median_cold_nanoseconds(Body body) {
  static std::vector<char> other_work(4 << 20);
  auto evict = [] {
    for (size_t at = 0; at < other_work.size(); at += 64) other_work[at]++;
    std::chrono::steady_clock::now();  // The stopwatch itself should not be cold.
  };
  return median_of(COLD_CALLS, evict, body);
}

// The four callbacks of a real launch: the driver's call lies within the runtime's.
static void launch() {
  static uint32_t id;
  id++;
  double_call(2, 211, "cudaLaunchKernel", 0, id, 0);
  double_call(1, 307, "cuLaunchKernel", 0, id, 0);
  double_call(1, 307, "cuLaunchKernel", 1, id, 0);
  double_call(2, 211, "cudaLaunchKernel", 1, id, 0);
}

int main() {
  double clock = median_nanoseconds([] { std::chrono::steady_clock::now(), std::chrono::steady_clock::now(); });
  double unrecorded = median_nanoseconds(launch), unrecorded_cold = median_cold_nanoseconds(launch);
  cuInit(0);
  double recorded = median_nanoseconds(launch), recorded_cold = median_cold_nanoseconds(launch);
  double pair = median_nanoseconds([] { nvtxRangePushA("forward pass"), nvtxRangePop(); });
  printf("%f %f %f %f ", clock, recorded - unrecorded, recorded_cold - unrecorded_cold, pair);
  printf("%d %d\n", BURSTS * PER_BURST + COLD_CALLS, BURSTS * PER_BURST);
}
