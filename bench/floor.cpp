// The least that tracing through CUPTI can cost: it asks for the work and calls that cuflow does, and only counts them.
#include <cupti.h>
#include <x86intrin.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <mutex>
#include <vector>

namespace {

constexpr size_t BUFFER_BYTES = 4 << 20;

auto& mutex = *new std::mutex;
auto& free_buffers = *new std::vector<uint8_t*>;
uint64_t kernels, graph_runs, calls;
thread_local volatile uint64_t stamp;

void must(CUptiResult result) {
  if (result != CUPTI_SUCCESS) fprintf(stderr, "floor: CUPTI error %d\n", result), exit(70);
}

void requested(uint8_t** buffer, size_t* size, size_t* most) {
  std::lock_guard lock(mutex);
  if (free_buffers.empty()) free_buffers.push_back(static_cast<uint8_t*>(calloc(1, BUFFER_BYTES)));
  *buffer = free_buffers.back(), *size = BUFFER_BYTES, *most = 0;
  free_buffers.pop_back();
}

void completed(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t valid) {
  uint64_t found[2] = {};
  for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, valid, &record) == CUPTI_SUCCESS;) {
    found[0] += record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    found[1] += record->kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE;
  }
  memset(buffer, 0, valid);
  std::lock_guard lock(mutex);
  kernels += found[0], graph_runs += found[1];
  free_buffers.push_back(buffer);
}

void called(void*, CUpti_CallbackDomain domain, CUpti_CallbackId, const void*) {
  if (domain == CUPTI_CB_DOMAIN_RESOURCE) return;
  // Threads would contend for a count of their calls, so each adds one for its first.
  if (!stamp) __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED);
  stamp = __rdtsc();
}

// Those of recorder/src/cupti/calls/roles.rs that the benchmarks call.
bool is_recorded(const char* name) {
  for (auto part : {"Get", "Node"})
    if (strstr(name, part)) return false;
  for (auto part : {"Launch", "Memcpy", "Memset", "Synchronize", "Wait", "Alloc", "Malloc", "Free", "Load"})
    if (strstr(name, part)) return true;
  return false;
}

}  // namespace

extern "C" {

// With FLOOR_GRAPHS=whole, a replay makes one record.
int InitializeInjection() {
  while (free_buffers.size() < 4) free_buffers.push_back(static_cast<uint8_t*>(memset(malloc(BUFFER_BYTES), 0, BUFFER_BYTES)));
  CUpti_SubscriberHandle subscriber;
  size_t size = 1;
  uint8_t is_zeroed = 1;
  must(cuptiSubscribe(&subscriber, called, nullptr));
  must(cuptiActivitySetAttribute(CUPTI_ACTIVITY_ATTR_ZEROED_OUT_ACTIVITY_BUFFER, &size, &is_zeroed));
  must(cuptiActivityRegisterCallbacks(requested, completed));
  for (auto domain : {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_CB_DOMAIN_RUNTIME_API})
    for (uint32_t id = 1; id < 2048; id++) {
      const char* name = nullptr;
      cuptiGetCallbackName(domain, id, &name);
      if (name && is_recorded(name)) cuptiEnableCallback(1, subscriber, domain, id);
    }
  for (auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET})
    must(cuptiActivityEnable(kind));
  if (const char* graphs = getenv("FLOOR_GRAPHS"); graphs && !strcmp(graphs, "whole"))
    must(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_GRAPH_TRACE));
  // Attaching to a running program, cuflow learns of its modules in this way.
  if (!getenv("CUDA_INJECTION64_PATH"))
    must(cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_MODULE_PROFILED));
  else
    atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), fprintf(stderr, "%lu\n", calls ? kernels + graph_runs : 0); });
  return 1;
}

// The GPU must be idle. Gives the totals so far: kernels, graph replays, and threads whose calls were seen.
void detach(uint64_t* totals) {
  must(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
  must(cuptiFinalize());
  totals[0] = kernels, totals[1] = graph_runs, totals[2] = calls;
}
}
