// Kernels whose results are known, for test_replays.py. The first argument chooses what runs.
#include <cuda.h>
#include <cuflow.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#define CHECK(call) \
  if (int error = (call)) fprintf(stderr, "%s failed with %d\n", #call, error), exit(1)

constexpr int COUNT = 1 << 20, THREADS = 1024;

__device__ float total;
__device__ int launches;

// It overwrites its input, so a second run would give another sum.
__global__ void reduce_in_place(float* values, bool prints) {
  float sum = 0;
  for (int i = threadIdx.x; i < COUNT; i += THREADS) sum += values[i];
  values[threadIdx.x] = sum;
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) values[threadIdx.x] += values[threadIdx.x + half];
  }
  if (prints && threadIdx.x == 0) printf("run %.0f\n", values[0]);
}

__global__ void atomic_sum(const float* values, float* sum) { atomicAdd(sum, values[blockIdx.x * THREADS + threadIdx.x]); }
__global__ void sum_to_variable(const float* values) { atomicAdd(&total, values[blockIdx.x * THREADS + threadIdx.x]); }
__global__ void add_one(int* number) { ++*number, ++launches; }
__global__ void count(int* number) { ++*number; }
__global__ void ncclDevKernel_AllReduce(int* number) { ++*number; }

template <class T> T* upload(const std::vector<T>& values) {
  T* memory;
  CHECK(cudaMalloc(&memory, values.size() * sizeof(T)));
  CHECK(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
  return memory;
}

template <class T> T read(const T* memory) {
  T value;
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaMemcpy(&value, memory, sizeof value, cudaMemcpyDefault));
  return value;
}

int* zero() { return upload(std::vector<int>(1)); }

float* varied() {
  std::vector<float> values(COUNT);
  for (int i = 0; i < COUNT; i++) values[i] = std::sin(i) * std::pow(10, i % 7);
  return upload(values);
}

void verdicts(bool prints) {
  float *ones = upload(std::vector<float>(COUNT, 1)), *values = varied(), *sums = upload(std::vector<float>(16));
  cuflow_name(sums, 0, "sums");
  reduce_in_place<<<1, THREADS>>>(ones, prints);
  for (int i = 0; i < 3; i++) atomic_sum<<<COUNT / THREADS, THREADS>>>(values, sums + 10);
  printf("sum %.0f\n", read(ones));
}

int* mapped() {
  CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, {}, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handles[2];
  CUdeviceptr address;
  size_t bytes = 2 << 20;
  CHECK(cuMemAddressReserve(&address, 2 * bytes, 0, 0, 0));
  for (int half : {0, 1}) {
    CHECK(cuMemCreate(&handles[half], bytes, &properties, 0));
    CHECK(cuMemMap(address + half * bytes, bytes, 0, handles[half], 0));
  }
  // To read the other half would be a fault.
  CHECK(cuMemSetAccess(address, bytes, &access, 1));
  return (int*)address;
}

// Each kind of launch once, and then each kind of memory.
void kinds() {
  int *number = zero(), *pinned, *pooled, *managed;
  void* arguments[] = {&number};
  cudaLaunchConfig_t configuration = {1, 1};
  CUfunction function;
  size_t bytes = sizeof number;
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &number, CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
  decltype(&cuLaunchKernel) per_thread;
  CHECK(cuGetProcAddress("cuLaunchKernel", (void**)&per_thread, 12000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, nullptr));

  add_one<<<1, 1>>>(number);
  add_one<<<1, 1, 0, cudaStreamPerThread>>>(number);
  CHECK(cudaLaunchKernelEx(&configuration, add_one, number));
  CHECK(cudaLaunchCooperativeKernel((void*)add_one, 1, 1, arguments));
  CHECK(cudaGetFuncBySymbol(&function, (void*)add_one));
  CHECK(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, extra));
  CHECK(per_thread(function, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
  printf("%d", read(number));

  CHECK(cudaMallocHost(&pinned, sizeof(int)));
  CHECK(cudaMallocAsync(&pooled, sizeof(int), 0));
  CHECK(cudaMallocManaged(&managed, sizeof(int)));
  for (int* memory : {pinned, pooled, mapped(), managed}) {
    CHECK(cudaMemset(memory, 0, sizeof(int)));
    add_one<<<1, 1>>>(memory);
    printf(" %d", read(memory));
  }
  CHECK(cudaGetSymbolAddress((void**)&number, launches));
  printf(" %d\n", read(number));
}

// The order of a float sum shows in a variable, a pool and a mapping.
void differences() {
  float *values = varied(), *pooled;
  CHECK(cudaMallocAsync(&pooled, 1 << 20, 0));
  sum_to_variable<<<COUNT / THREADS, THREADS>>>(values);
  for (float* sum : {pooled + 100'000, (float*)mapped() + 2}) {
    CHECK(cudaMemset(sum, 0, sizeof(float)));
    atomic_sum<<<COUNT / THREADS, THREADS>>>(values, sum);
  }
  CHECK(cudaDeviceSynchronize());
}

void large() {
  float *values = varied(), *sums;
  size_t count = size_t(2) << 30;
  CHECK(cudaMalloc(&sums, count * sizeof(float)));
  CHECK(cudaMemset(sums, 0, count * sizeof(float)));
  atomic_sum<<<COUNT / THREADS, THREADS>>>(values, sums + count - 1);
  CHECK(cudaDeviceSynchronize());
}

void unsafe() {
  int* number = zero();
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t instance;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  add_one<<<1, 1, 0, stream>>>(number);
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&instance, graph, 0));
  CHECK(cudaGraphLaunch(instance, stream));
  ncclDevKernel_AllReduce<<<1, 1>>>(number);
  add_one<<<1, 1>>>(number);
  printf("%d\n", read(number));
}

// Another thread launches all the while, and then one writes to pinned memory all the while.
void threads() {
  int *ours = zero(), *theirs = zero(), made = 0;
  std::atomic<bool> is_done = false;
  std::thread launcher([&] {
    for (; !is_done; made++) count<<<1, 1, 0, cudaStreamPerThread>>>(theirs);
  });
  for (int i = 0; i < 5; i++) add_one<<<1, 1>>>(ours), std::this_thread::sleep_for(std::chrono::milliseconds(2));
  is_done = true, launcher.join();
  printf("lost %d", made - read(theirs));

  volatile long *pinned, written = 0;
  CHECK(cudaMallocHost(&pinned, sizeof(long)));
  *pinned = is_done = false;
  std::thread writer([&] {
    for (; !is_done; written = written + 1) *pinned = *pinned + 1;
  });
  add_one<<<1, 1>>>(ours);
  is_done = true, writer.join();
  printf(" and %ld of %d\n", written - *pinned, read(ours));
}

void by_hand() {
  int *number = zero(), *other = zero();
  add_one<<<1, 1>>>(number);
  cuflow_checkpoint saved = cuflow_checkpoint_save();
  CHECK(!saved);
  for (int i = 0; i < 2; i++) {
    add_one<<<1, 1>>>(number);
    CHECK(cudaFree(upload(std::vector<int>(4 * COUNT))));
    CHECK(cuflow_checkpoint_restore(saved));
    printf("%d ", read(number));
  }
  CHECK(cudaFree(other));
  printf("%d\n", cuflow_checkpoint_restore(saved));
  CHECK(cuflow_checkpoint_free(saved));
}

// It counts on the GPU, once more for each byte of its input.
void counting() {
  int* number = zero();
  do {
    count<<<1, 1>>>(number);
    printf("%d\n", read(number)), fflush(stdout);
  } while (getchar() != EOF);
}

int main(int, char** arguments) {
  std::string mode = arguments[1];
  if (mode == "verdicts" || mode == "printing") verdicts(mode == "printing");
  if (mode == "kinds") kinds();
  if (mode == "differences") differences();
  if (mode == "large") large();
  if (mode == "unsafe") unsafe();
  if (mode == "threads") threads();
  if (mode == "by_hand") by_hand();
  if (mode == "counting") counting();
}
