// CUDA programs whose allocations and migrations are known in advance. The first argument picks one.
// They keep to a few MiB of managed memory: more than a card has free can hang it.
#include <cuda.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "../../recorder/include/cuflow.h"

#define MUST(call)                                                       \
  if (int status = (call)) {                                             \
    fprintf(stderr, "line %d: %s gave %d\n", __LINE__, #call, status);   \
    exit(70);                                                            \
  }

constexpr size_t MIB = 1 << 20;

__device__ int table[256];

__global__ void add_one(int* values) { values[blockIdx.x * blockDim.x + threadIdx.x] += 1; }
__global__ void fill_table() { table[threadIdx.x] = threadIdx.x; }
__global__ void fail() { __trap(); }
__global__ void contend(int* value, int times) {
  for (int i = 0; i < times; i++) atomicAdd_system(value, 1), __nanosleep(20'000);
}

struct Array {
  int* values;
  size_t count;

  __attribute__((noinline)) Array(size_t bytes, const char* name) : count(bytes / sizeof(int)) {
    MUST(cudaMallocManaged(&values, bytes));  // the call site
    if (name) cuflow_name(values, 0, name);
    for (size_t i = 0; i < count; i++) values[i] = 0;
  }

  void add_on_gpu() {
    add_one<<<count / 256, 256>>>(values);
    MUST(cudaDeviceSynchronize());
  }

  __attribute__((noinline)) long add_on_host() {
    long sum = 0;
    for (size_t i = 0; i < count; i++) sum += ++values[i];  // the host's touch
    return sum;
  }
};

// `bounced` goes each way five times, and `resident` to the GPU once. It ends straight after its last migration.
void bounce(const std::string& ending) {
  Array bounced(2 * MIB, "bounced"), resident(4 * MIB, "resident");
  long sum = 0;
  for (int step = 0; step < 5; step++) {
    usleep(30'000);  // Any faster, and the driver would pin the pages to stop the thrashing.
    cuflow::Phase phase("step");
    bounced.add_on_gpu();
    resident.add_on_gpu();
    usleep(5'000);
    sum = bounced.add_on_host();
  }
  printf("%ld\n", sum / long(bounced.count)), fflush(stdout);
  if (ending == "free") MUST(cudaFree(bounced.values) || cudaFree(resident.values));
  if (ending == "reset") MUST(cudaDeviceReset());
  if (ending == "kill") sleep(1), raise(SIGKILL);
}

// The third has no name.
void reuse() {
  for (const char* name : {"first", "second", (const char*)nullptr}) {
    cuflow::Phase phase("set up");
    Array array(2 * MIB, name);
    printf("%p\n", array.values);
    array.add_on_gpu();
    array.add_on_host();
    MUST(cudaFree(array.values));
  }
}

void prefetch() {
  Array array(2 * MIB, "fetched");
#if CUDART_VERSION >= 13000
  MUST(cudaMemPrefetchAsync(array.values, 2 * MIB, cudaMemLocation{cudaMemLocationTypeDevice, 0}, 0));
#else
  MUST(cudaMemPrefetchAsync(array.values, 2 * MIB, 0));
#endif
  array.add_on_gpu();
}

// Each array is freed the moment that its pages are back.
void hurry() {
  for (int i = 0; i < 500; i++) {
    Array array(2 * MIB, "hurried");
    array.add_on_gpu();
    for (size_t at = 0; at < array.count; at += 1024) array.values[at]++;
    MUST(cudaFree(array.values));
  }
}

void share_a_page() {
  Array left(1024, "left"), right(1024, "right");
  printf("%p %p\n", left.values, right.values);
  left.add_on_gpu();
  left.add_on_host();
}

void thrash() {
  Array array(64 << 10, "contended");
  contend<<<1, 1>>>(array.values, 2000);
  for (int i = 0; i < 2000; i++) __atomic_add_fetch(array.values + 1, 1, __ATOMIC_RELAXED), usleep(10);
  MUST(cudaDeviceSynchronize());
}

// Each has a size of its own. The 3 MiB are never freed.
void every_kind() {
  void *device, *leaked, *pitched, *pinned, *managed, *pooled, *registered = aligned_alloc(4096, 6 * MIB);
  size_t pitch;
  cudaArray_t array;
  cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
  MUST(cudaMalloc(&device, 64 * MIB));
  cuflow_name(device, 0, "weights");
  MUST(cudaMalloc(&leaked, 3 * MIB));  // the leak
  MUST(cudaMallocPitch(&pitched, &pitch, 1024, 7 * 1024));
  MUST(cudaMallocArray(&array, &format, 1024, 9 * 256));
  MUST(cudaMallocHost(&pinned, 5 * MIB));
  MUST(cudaHostRegister(registered, 6 * MIB, 0));
  MUST(cudaMallocManaged(&managed, MIB));
  MUST(cudaMallocAsync(&pooled, 11 * MIB, 0));
  fill_table<<<1, 256>>>();

  CUmemAllocationProp place = {};
  place.type = CU_MEM_ALLOCATION_TYPE_PINNED, place.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  CUmemGenericAllocationHandle physical;
  CUdeviceptr mapped;
  MUST(cuMemCreate(&physical, 12 * MIB, &place, 0));
  MUST(cuMemAddressReserve(&mapped, 12 * MIB, 0, 0, 0));
  MUST(cuMemMap(mapped, 12 * MIB, 0, physical, 0));
  CUmemAccessDesc access = {place.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  MUST(cuMemSetAccess(mapped, 12 * MIB, &access, 1));
  // The mapping keeps it.
  MUST(cuMemRelease(physical));
  usleep(10'000);
  MUST(cuMemUnmap(mapped, 12 * MIB));

  MUST(cudaFreeAsync(pooled, 0));
  MUST(cudaDeviceSynchronize());
  MUST(cudaFree(managed) || cudaHostUnregister(registered) || cudaFreeHost(pinned));
  MUST(cudaFreeArray(array) || cudaFree(pitched) || cudaFree(device));
}

// Captures that allocate, each replayed twice. It prints what the driver keeps for them, at the most and at the end.
void graph() {
  auto print_reserved = [] {
    unsigned long long bytes;
    MUST(cudaDeviceGetGraphMemAttribute(0, cudaGraphMemAttrReservedMemCurrent, &bytes));
    printf("%llu\n", bytes);
  };
  for (size_t bytes : {13 * MIB, 70 * MIB}) {
    cudaStream_t stream;
    cudaGraph_t captured;
    cudaGraphExec_t runnable;
    int* values;
    MUST(cudaStreamCreate(&stream));
    MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    MUST(cudaMallocAsync(&values, bytes, stream));
    add_one<<<1, 256, 0, stream>>>(values);
    MUST(cudaFreeAsync(values, stream));
    MUST(cudaStreamEndCapture(stream, &captured));
    MUST(cudaGraphInstantiate(&runnable, captured, 0));
    for (int i = 0; i < 2; i++) MUST(cudaGraphLaunch(runnable, stream));
    MUST(cudaStreamSynchronize(stream));
  }
  print_reserved();
  MUST(cudaDeviceGraphMemTrim(0));
  print_reserved();
}

// Prints the microseconds of a launch, of an allocation and its free, and of a managed array's trip there and back.
void cost() {
  auto timed = [](int times, auto body) {
    body();
    auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < times; i++) body();
    printf("%.2f ", std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / times);
  };
  Array array(2 * MIB, "trip");
  int *values, *pooled;
  MUST(cudaMalloc(&values, 1024));
  timed(2000, [&] { add_one<<<1, 256>>>(values); });
  timed(2000, [&] { MUST(cudaMallocAsync(&pooled, 1024, 0) || cudaFreeAsync(pooled, 0)); });
  timed(100, [&] { array.add_on_gpu(), array.add_on_host(); });
}

// Dies with no time for a periodic flush.
void launch_and_die() {
  int* values;
  MUST(cudaMalloc(&values, 1024));
  for (int i = 0; i < 7; i++) add_one<<<1, 256>>>(values);
  raise(SIGKILL);
}

// The program must see its own error.
void launch_a_failure() {
  fill_table<<<1, 256>>>();
  fail<<<1, 1>>>();
  puts(cudaGetErrorName(cudaDeviceSynchronize()));
}

// Keeps the GPU and its link to the host busy for a second or two.
void work() {
  int *values, *host;
  MUST(cudaMalloc(&values, 1024 * MIB) || cudaMallocHost(&host, 64 * MIB));
  for (int round = 0; round < 200; round++) {
    for (int i = 0; i < 8; i++) add_one<<<1024 * MIB / sizeof(int) / 256, 256>>>(values);
    MUST(cudaMemcpy(values, host, 64 * MIB, cudaMemcpyHostToDevice));
  }
}

int main(int count, char** arguments) {
  std::string name = arguments[1];
  if (name == "bounce") bounce(count > 2 ? arguments[2] : "free");
  else if (name == "reuse") reuse();
  else if (name == "hurry") hurry();
  else if (name == "prefetch") prefetch();
  else if (name == "share-a-page") share_a_page();
  else if (name == "thrash") thrash();
  else if (name == "every-kind") every_kind();
  else if (name == "graph") graph();
  else if (name == "launch-and-die") launch_and_die();
  else if (name == "cost") cost();
  else if (name == "fail") launch_a_failure();
  else if (name == "work") work();
  else return 64;
}
