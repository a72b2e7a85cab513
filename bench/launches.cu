// Prints when it began and had run its first kernel; the nanoseconds of an empty launch from one thread and from eight,
// and of an NVTX push and pop; and when it ended. The argument is the number of launches of each kind. Run by launches.py.
#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

__global__ void empty() {}

static double now() {
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The time that passes for each launch, of whichever thread.
static double launches(int threads, int count) {
  std::vector<std::thread> all;
  double start = now();
  for (int i = 0; i < threads; i++)
    all.emplace_back([=] {
      for (int done = 0; done < count / threads; done++) empty<<<1, 1, 0, cudaStreamPerThread>>>();
      if (cudaStreamSynchronize(cudaStreamPerThread)) exit(70);
    });
  for (auto& thread : all) thread.join();
  return (now() - start) / count;
}

// In bursts, as a program that does something between its ranges would make them.
static double ranges(int count) {
  std::vector<double> bursts;
  for (int burst = 0; burst < 20; burst++, usleep(2000)) {
    double start = now();
    for (int i = 0; i < count / 20; i++) nvtxRangePushA("forward pass"), nvtxRangePop();
    bursts.push_back((now() - start) / (count / 20));
  }
  std::sort(bursts.begin(), bursts.end());
  return bursts[10];
}

int main(int, char** arguments) {
  double began = now();
  empty<<<1, 1>>>();
  if (cudaDeviceSynchronize()) return 70;
  double ready = now();
  int count = atoi(arguments[1]);
  double one = launches(1, count), eight = launches(8, count), range = ranges(count);
  printf("measured %.0f %.0f %f %f %f %.0f\n", began, ready, one, eight, range, now());
}
