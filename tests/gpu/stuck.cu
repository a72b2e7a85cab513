// Kernels that are stuck for four seconds, and two that fault. The first argument picks one.
#include <cstdio>
#include <string>

__device__ volatile int flag;

__device__ __forceinline__ unsigned long long now() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));  // spins
  return time;
}

__device__ __noinline__ void await_flag() {
  for (auto start = now(); !flag && now() - start < 4'000'000'000ull;) {}  // spins
}

__global__ void spin() {
  if (blockIdx.x == 3 && threadIdx.x < 7) await_flag();
  __syncthreads();  // waits
  if (flag) flag = 2;
}

__global__ void skip_barrier() {
  if (threadIdx.x < 64) {
    __syncthreads();  // is skipped
    if (flag) flag = 2;
  } else {
    await_flag();
  }
}

__global__ void fault(int* nowhere) {
  if (blockIdx.x == 1) nowhere[threadIdx.x] = 1;
}

__global__ void fault_in_load(int* nowhere) {
  if (blockIdx.x == 1) flag = nowhere[threadIdx.x];  // faults
}

int main(int, char** arguments) {
  std::string kind = arguments[1];
  if (kind == "spin") spin<<<8, 256>>>();
  if (kind == "barrier") skip_barrier<<<2, 128>>>();
  if (kind == "fault") fault<<<2, 32>>>(nullptr);
  if (kind == "load") fault_in_load<<<2, 32>>>(nullptr);
  if (cudaError_t error = cudaGetLastError()) return puts(cudaGetErrorName(error)), 1;
  puts("waiting"), fflush(stdout);
  printf("%d\n", cudaDeviceSynchronize());
}
