// A stand-in for libcuda and libcheckpoint whose "device" is the heap, and whose kernels are chosen by name.
// It shows what the inspector does and says, and proves nothing about a GPU: tests/gpu does that.
//
// DOUBLE_FAILS=cuptiCheckpointSave=8 makes a function fail. DOUBLE_STATE is a file with another process's state.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace {

using Memory = std::map<char*, std::string>;

const std::vector<std::string_view> TRACED = {
    "cuLaunchKernel", "cuMemAlloc_v2", "cuMemHostAlloc", "cuMemFree_v2", "cuStreamBeginCapture_v2", "cuStreamEndCapture",
    "cuIpcOpenMemHandle_v2"};
void* const CONTEXT = (void*)1;
std::map<char*, size_t> allocations;
int* bystander;

template <class Function> Function* cupti(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcupti.so.13", RTLD_LAZY), name));
}

int failure(std::string function) {
  const char* found = strstr(getenv("DOUBLE_FAILS") ?: "", (function + "=").c_str());
  return found ? atoi(found + function.size() + 1) : 0;
}

// As in CUPTI, a call made from within a callback shares the id of the call around it.
thread_local uint32_t depth, correlation;
std::atomic<uint32_t> last;

template <class Body> int traced(const char* name, const void* parameters, const char* kernel, Body body) {
  if (!depth++) correlation = ++last;
  uint32_t id = 1;
  while (TRACED[id - 1] != name) id++;
  auto call = cupti<void(uint32_t, const char*, uint32_t, uint32_t, int, const void*, const char*)>("double_driver_call");
  call(id, name, 0, correlation, 0, parameters, kernel);
  int result = failure(name);
  if (!result) body();
  call(id, name, 1, correlation, result, parameters, kernel);
  return depth--, result;
}

int allocate(const char* name, char** place, size_t bytes) {
  uintptr_t parameters[] = {(uintptr_t)place, bytes};
  return traced(name, parameters, nullptr, [&] { allocations[*place = (char*)calloc(1, bytes)] = bytes; });
}

void run(std::string_view kernel, uint32_t blocks, void* argument) {
  static int runs;
  int* numbers = (int*)argument;
  if (kernel == "cuflow_evict") return;
  if (kernel == "cuflow_fingerprint") {
    for (auto* entry = (uint64_t*)argument; blocks--; entry += 3)
      entry[2] = std::hash<std::string_view>()({(char*)entry[0], entry[1]});
    return;
  }
  int before = numbers[0];
  usleep(100);
  numbers[0] = before + 1;
  if (kernel == "noisy") numbers[20'000] = ++runs;
  if (kernel == "indirect") ++*bystander;
}

int change_state(const char* function, int from, int to) {
  int state = -1;
  std::ifstream(getenv("DOUBLE_STATE")) >> state;
  if (getenv("DOUBLE_INTERRUPTS")) kill(getpid(), SIGINT);
  if (int result = state == from ? failure(function) : 401) return result;
  return std::ofstream(getenv("DOUBLE_STATE")) << to, 0;
}

}  // namespace

extern "C" {

int cuInit(unsigned) {
  for (uint32_t id = 1; id <= TRACED.size(); id++)
    cupti<void(uint32_t, uint32_t, const char*)>("double_list")(1, id, TRACED[id - 1].data());
  if (const char* path = getenv("CUDA_INJECTION64_PATH"))
    reinterpret_cast<int (*)()>(dlsym(dlopen(path, RTLD_NOW), "InitializeInjection"))();
  return 0;
}

// A function's handle is its name.
int cuLaunchKernel(const char* kernel, uint32_t blocks, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, void*,
                   void*** arguments, void*) {
  struct { const char* kernel; uint32_t shape[7]; void *stream, *arguments, *extra; } parameters = {
      kernel, {blocks}, nullptr, arguments};
  return traced("cuLaunchKernel", &parameters, kernel, [&] {
    uint64_t record[27] = {10};
    cupti<void(uint64_t*)>("cuptiGetTimestamp")(&record[2]);
    run(kernel, blocks, *arguments[0]);
    cupti<void(uint64_t*)>("cuptiGetTimestamp")(&record[3]);
    record[11] = uint64_t(correlation) << 32;
    cupti<void(void*, size_t, const char*, int)>("double_record")(record, sizeof record, kernel, 0);
  });
}

int cuMemAlloc_v2(char** place, size_t bytes) { return allocate("cuMemAlloc_v2", place, bytes); }
int cuMemHostAlloc(char** place, size_t bytes) { return allocate("cuMemHostAlloc", place, bytes), bystander = (int*)*place, 0; }
int cuMemFree_v2(char* memory) { return traced("cuMemFree_v2", &memory, nullptr, [&] { allocations.erase(memory); }); }
int cuStreamBeginCapture_v2() { return traced("cuStreamBeginCapture_v2", nullptr, nullptr, [] {}); }
int cuIpcOpenMemHandle_v2() { return traced("cuIpcOpenMemHandle_v2", nullptr, nullptr, [] {}); }
int cuStreamEndCapture() { return traced("cuStreamEndCapture", nullptr, nullptr, [] {}); }

int cuMemcpyHtoD_v2(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }
int cuMemcpyDtoH_v2(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuGetErrorName(int, const char**) { return 1; }
int cuCtxGetCurrent(void** context) { return *context = failure("cuCtxGetCurrent") ? nullptr : CONTEXT, 0; }
int cuModuleGetFunction(const char** function, void*, const char* name) { return *function = name, 0; }
int cuFuncGetParamInfo(void*, size_t place, size_t*, size_t* size) { return *size = sizeof(void*), place > 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = 700 << 20, 0; }
int cuPointerGetAttribute() { return 1; }
// Kernels may use ordinary host memory.
int cuDeviceGetAttribute(int* value, int attribute) { return *value = attribute == 88, 0; }
// Tests run side by side, so each has a GPU of its own.
int cuDeviceGetUuid_v2(long* uuid) { return uuid[0] = getpid(), uuid[1] = 0, 0; }

#define SUCCEEDS(name) int name() { return failure(#name); }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxSynchronize) SUCCEEDS(cuKernelGetFunction) SUCCEEDS(cuFuncGetAttribute)
SUCCEEDS(cuFuncGetModule) SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleGetGlobal_v2) SUCCEEDS(cuEventCreate)
SUCCEEDS(cuCtxRecordEvent) SUCCEEDS(cuEventQuery) SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuModuleUnload)

struct Checkpoint { size_t size, context, reserves[2], flags; Memory* saved; };

int cuptiCheckpointSave(Checkpoint* checkpoint) {
  if (getenv("DOUBLE_SHOWS_OPTIONS"))
    fprintf(stderr, "options %zd %zd %d\n", checkpoint->reserves[0], checkpoint->reserves[1], uint8_t(checkpoint->flags >> 8));
  checkpoint->saved = new Memory;
  for (auto [address, bytes] : allocations) (*checkpoint->saved)[address].assign(address, bytes);
  return failure("cuptiCheckpointSave");
}

int cuptiCheckpointRestore(Checkpoint* checkpoint) {
  if (int result = failure("cuptiCheckpointRestore")) return result;
  sleep(atoi(getenv("DOUBLE_RESTORE_SECONDS") ?: "0"));
  // As in CUPTI, an optimized one can be restored once.
  if (checkpoint->flags >> 8 & 1 && checkpoint->saved->empty()) return 999;
  if (!getenv("DOUBLE_RESTORES_NOTHING"))
    for (auto& [address, bytes] : *checkpoint->saved) bytes.copy(address, bytes.size());
  if (checkpoint->flags >> 8 & 1) checkpoint->saved->clear();
  return 0;
}

int cuptiCheckpointFree(Checkpoint* checkpoint) { return delete checkpoint->saved, 0; }

int cuCheckpointProcessGetState(int, int* state) { return std::ifstream(getenv("DOUBLE_STATE")) >> *state ? 0 : 3; }
int cuCheckpointProcessLock() { return change_state("Lock", 0, 1); }
int cuCheckpointProcessCheckpoint() { return change_state("Checkpoint", 1, 2); }
int cuCheckpointProcessRestore() { return change_state("Restore", 2, 1); }
int cuCheckpointProcessUnlock() { return change_state("Unlock", 1, 0); }
}
