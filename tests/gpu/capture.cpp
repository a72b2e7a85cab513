// An injection that writes what a real CUPTI says, as JSON lines, for the test double to replay.
// Name pointers and the GPU's UUID are zeroed, and times count from the start.
//
//   g++ -shared -fPIC capture.cpp -I$CUPTI/include -I$CUDA_HOME/include $CUPTI/lib/libcupti.so.13 -o capture.so
//   CAPTURE=out.jsonl CUDA_INJECTION64_PATH=$PWD/capture.so ./known launches-and-graph
//
// With CAPTURE_WHOLE_GRAPHS set, graphs are traced whole.
#include <cupti.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

static FILE* out;

static uint64_t now() {
  static const auto start = std::chrono::steady_clock::now() - std::chrono::seconds(1);
  return std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
}

static void called(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* pointer) {
  auto data = static_cast<const CUpti_CallbackData*>(pointer);
  const char* listed;
  cuptiGetCallbackName(domain, id, &listed);
  if (strstr(listed, "GetProcAddress")) return;
  fprintf(out, R"({"call": "%s", "listed": "%s", "domain": %d, "id": %u, "site": %d, "correlation": %u, "thread": %d})" "\n",
          data->functionName, listed, domain, id, data->callbackSite, data->correlationId, gettid() - getpid());
}

static void write_record(const uint8_t* start, size_t size) {
  std::vector<uint8_t> bytes(start, start + size);
  const char* name = "";
  switch (reinterpret_cast<const CUpti_Activity*>(start)->kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: {
      auto kernel = reinterpret_cast<CUpti_ActivityKernel9*>(bytes.data());
      name = kernel->name;
      kernel->name = nullptr;
      break;
    }
    case CUPTI_ACTIVITY_KIND_DEVICE: {
      auto device = reinterpret_cast<CUpti_ActivityDevice4*>(bytes.data());
      name = device->name;
      device->name = nullptr;
      device->uuid = device->migUuid = {};
      break;
    }
    default:
      break;
  }
  std::string hex;
  for (uint8_t byte : bytes) hex += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  fprintf(out, R"({"record": "%s", "name": "%s"})" "\n", hex.c_str(), name);
}

static void requested(uint8_t** buffer, size_t* size, size_t* most) {
  *size = 1 << 20;
  *buffer = static_cast<uint8_t*>(calloc(1, *size));
  *most = 0;
}

static void completed(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t valid) {
  std::vector<uint8_t*> bounds;
  for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, valid, &record) == CUPTI_SUCCESS;)
    bounds.push_back(reinterpret_cast<uint8_t*>(record));
  bounds.push_back(buffer + valid);
  for (size_t i = 0; i + 1 < bounds.size(); i++) write_record(bounds[i], bounds[i + 1] - bounds[i]);
  free(buffer);
}

extern "C" int InitializeInjection() {
  out = fopen(getenv("CAPTURE"), "w");
  uint32_t version;
  cuptiGetVersion(&version);
  fprintf(out, R"({"version": %u})" "\n", version);
  CUpti_SubscriberHandle subscriber;
  cuptiSubscribe(&subscriber, called, nullptr);
  cuptiActivityRegisterTimestampCallback(now);
  cuptiSetThreadIdType(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM);
  cuptiActivityRegisterCallbacks(requested, completed);
  for (auto kind : {CUPTI_ACTIVITY_KIND_DEVICE, CUPTI_ACTIVITY_KIND_CONTEXT, CUPTI_ACTIVITY_KIND_OVERHEAD,
                    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET})
    cuptiActivityEnable(kind);
  if (getenv("CAPTURE_WHOLE_GRAPHS")) cuptiActivityEnable(CUPTI_ACTIVITY_KIND_GRAPH_TRACE);
  cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_RUNTIME_API);
  cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API);
  atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); });
  return 1;
}
