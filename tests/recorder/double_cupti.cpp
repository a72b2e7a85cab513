// A stand-in for libcupti. It keeps buffers and callbacks as the real one does; a test feeds it calls
// and records through the double_* functions. It proves nothing about a GPU: tests/gpu does that.
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace {

enum : uint32_t { OK = 0, INVALID_PARAMETER = 1, NO_MORE = 12, NOT_INITIALIZED = 15, EMPTY = 18, INVALID_KIND = 21, TAKEN = 39 };
constexpr uint32_t KERNEL = 10, DEVICE = 8, FORCED = 1, IDS = 2048, UNFINISHED = 1u << 31;

struct CallbackData {
  uint32_t site;
  const char* name;
  const void* parameters;
  void* result;
  uint64_t context[4];
  uint32_t correlation;
};

struct Buffer {
  uint8_t* bytes;
  size_t size, used;
  // The kinds of unfinished records, which are marked, and hold back their whole buffer.
  std::vector<uint32_t*> unfinished;
};

void (*callback)(void*, uint32_t, uint32_t, const void*);
void (*requested)(uint8_t**, size_t*, size_t*);
void (*completed)(void*, uint32_t, uint8_t*, size_t, size_t);
uint64_t (*timestamp)();
bool is_enabled[7][IDS];
size_t record_sizes[64], dropped, detachments, unified_counters;
uint8_t attributes[16];
std::atomic<bool> is_flush_stuck, is_attach_stuck, is_finalizing;
thread_local const void* parameters;
thread_local std::vector<uint64_t> external_ids[6];

// Never destroyed: the recorder flushes during exit.
auto& mutex = *new std::mutex;
auto& kinds = *new std::set<uint32_t>;
auto& strings = *new std::set<std::string>;
auto& listed = *new std::map<std::pair<uint32_t, uint32_t>, std::string>;
auto& buffers = *new std::vector<Buffer>;
auto& awaiting_flush = *new std::vector<std::vector<uint8_t>>;

}  // namespace

extern "C" {

uint32_t cuptiActivityEnable(uint32_t kind);

void double_list(uint32_t domain, uint32_t id, const char* name) { listed[{domain, id}] = name; }

void double_call(uint32_t domain, uint32_t id, const char* name, uint32_t site, uint32_t correlation, int result) {
  if (is_finalizing && site == 0) abort();  // The call would use what is being freed.
  CallbackData data = {site, name, parameters, &result, {}, correlation};
  if (callback && is_enabled[domain][id]) callback(nullptr, domain, id, &data);
}

// For this thread's calls from now on.
void double_pass(const void* given) { parameters = given; }

void double_context(uint32_t id, uintptr_t context) {
  uintptr_t resource[] = {context, 0, 0};
  if (callback && is_enabled[3][id]) callback(nullptr, 3, id, resource);
}

// For double_device.cpp, whose one context is 1.
void double_driver_call(uint32_t id, const char* name, uint32_t site, uint32_t correlation, int result,
                        const void* parameters, const char* kernel) {
  CallbackData data = {site, name, parameters, &result, {reinterpret_cast<uintptr_t>(kernel), 1}, correlation};
  if (callback && is_enabled[1][id]) callback(nullptr, 1, id, &data);
}

void double_record(const uint8_t* record, size_t size, const char* name, int is_unfinished) {
  std::lock_guard lock(mutex);
  uint32_t kind = *reinterpret_cast<const uint32_t*>(record);
  if (!kinds.count(kind)) return;
  if (buffers.empty() || buffers.back().used + size > buffers.back().size) {
    Buffer fresh = {};
    size_t most;
    requested(&fresh.bytes, &fresh.size, &most);
    if (!fresh.bytes) {
      if (VERSION < 27) abort();
      dropped++;
      return;
    }
    buffers.push_back(fresh);
  }
  Buffer& buffer = buffers.back();
  uint8_t* place = buffer.bytes + buffer.used;
  for (size_t i = 0; i < size; i++)
    if (place[i]) abort();  // The recorder promised zeroed buffers.
  memcpy(place, record, size);
  const char* kept = strings.insert(name).first->c_str();
  if (kind == KERNEL || kind == DEVICE) memcpy(place + (kind == KERNEL ? 104 : 136), &kept, sizeof kept);
  record_sizes[kind] = size;
  buffer.used += size;
  if (is_unfinished) *buffer.unfinished.emplace_back(reinterpret_cast<uint32_t*>(place)) |= UNFINISHED;
}

// As the driver treats a prefetch: only a flush makes it look, and then the kind must still be on.
void double_record_at_flush(const uint8_t* record, size_t size) {
  std::lock_guard lock(mutex);
  awaiting_flush.emplace_back(record, record + size);
}

// As the GPU does when the oldest unfinished record has run.
void double_finish(uint64_t start, uint64_t end) {
  std::lock_guard lock(mutex);
  for (Buffer& buffer : buffers) {
    if (buffer.unfinished.empty()) continue;
    uint64_t times[] = {start, end};
    memcpy(buffer.unfinished[0] + 4, times, sizeof times);
    *buffer.unfinished[0] &= ~UNFINISHED;
    buffer.unfinished.erase(buffer.unfinished.begin());
    return;
  }
}

// A handle is its own id.
void double_node(uintptr_t node, uintptr_t original) {
  uintptr_t graph[] = {0, 0, node, original, 0, 0};
  const void* resource[] = {nullptr, nullptr, graph};
  for (uint32_t id : {13, 20})
    if (callback && is_enabled[3][id] && (id == 13 || original)) callback(nullptr, 3, id, resource);
}

void double_edge(uintptr_t node, uintptr_t after) {
  uintptr_t graph[] = {0, 0, node, 0, 0, after};
  const void* resource[] = {nullptr, nullptr, graph};
  if (callback && is_enabled[3][15]) callback(nullptr, 3, 15, resource);
}

void double_module(uint32_t id, uint32_t module, const char* cubin, size_t size) {
  struct { uint32_t id; size_t size; const char* cubin; } data = {module, size, cubin};
  const void* resource[] = {nullptr, nullptr, &data};
  if (callback && is_enabled[3][id]) callback(nullptr, 3, id, resource);
}

// As when CUPTI waits for the driver, which waits for a kernel.
void double_hold_flushes(bool is_held) { is_flush_stuck = is_held; }

void double_hold_attaching(bool is_held) { is_attach_stuck = is_held; }

void double_fail(const char* message) {
  struct { uint32_t result; const char* message; } state = {999, message};
  if (callback && is_enabled[6][1]) callback(nullptr, 6, 1, &state);
}

// As torch.profiler does when it has its own copy of these functions, which the recorder cannot see called.
void double_replace_clock() { timestamp = nullptr; }

size_t double_buffers_out() { return buffers.size(); }
size_t double_unified_counters() { return unified_counters; }
size_t double_detachments() { return detachments; }
bool double_is_on(uint32_t kind) { return kinds.count(kind); }
int double_attribute(uint32_t attribute) { return attributes[attribute] - 1; }
size_t double_kinds_on() { return kinds.size(); }

uint32_t cuptiGetVersion(uint32_t* version) {
  const char* chosen = getenv("DOUBLE_CUPTI_VERSION");
  return *version = chosen ? atoi(chosen) : VERSION, OK;
}

uint32_t cuptiComputeCapabilitySupported(int major, int minor, int* is_supported) {
  return *is_supported = 10 * major + minor >= (VERSION < 130000 ? 50 : 75), OK;
}

uint32_t cuptiGetResultString(uint32_t result, const char** name) {
  return *name = result == NOT_INITIALIZED ? "CUPTI_ERROR_NOT_INITIALIZED" : "CUPTI_ERROR_UNKNOWN", OK;
}

uint32_t cuptiGetTimestamp(uint64_t* time) {
  timespec wall;
  clock_gettime(CLOCK_REALTIME, &wall);
  return *time = timestamp ? timestamp() : wall.tv_sec * 1'000'000'000ull + wall.tv_nsec, OK;
}

uint32_t cuptiGetCallbackName(uint32_t domain, uint32_t id, const char** name) {
  if (listed.empty()) listed = {{{1, 307}, "cuLaunchKernel"}, {{2, 211}, "cudaLaunchKernel_v7000"}};
  auto found = listed.find({domain, id});
  return found == listed.end() ? INVALID_PARAMETER : (*name = found->second.c_str(), OK);
}

// A handle is its own id.
uint32_t cuptiGetContextId(uintptr_t context, uint32_t* id) { return *id = context, OK; }
uint32_t cuptiGetStreamIdEx(void*, uintptr_t stream, uint8_t is_per_thread, uint32_t* id) {
  return *id = stream ?: 7 + is_per_thread, OK;
}
uint32_t cuptiGetGraphExecId(uintptr_t graph, uint32_t* id) { return *id = graph, OK; }
uint32_t cuptiGetGraphNodeId(uintptr_t node, uint64_t* id) { return *id = node, OK; }
uint32_t cuptiActivityConfigureUnifiedMemoryCounter(const uint32_t (*configs)[4], uint32_t count) {
  for (uint32_t i = 0; i < count; i++) unified_counters |= 1 << configs[i][1];
  return getenv("DOUBLE_HAS_NO_UNIFIED_MEMORY") ? INVALID_PARAMETER : OK;
}
uint32_t cuptiSetThreadIdType(uint32_t) { return OK; }
uint32_t cuptiActivitySetAttribute(uint32_t attribute, size_t*, uint8_t* value) { return attributes[attribute] = *value + 1, OK; }
uint32_t cuptiActivityEnableDeviceGraph(uint8_t) { return cuptiActivityEnable(53); }

uint32_t cuptiSubscribe(void** handle, decltype(callback) function, void*) {
#ifdef TOO_NEW
  return NOT_INITIALIZED;
#endif
  while (is_attach_stuck) usleep(1000);
  if (callback) return TAKEN;
  return callback = function, *handle = &callback, OK;
}

uint32_t cuptiUnsubscribe(void*) { return callback = nullptr, memset(is_enabled, 0, sizeof is_enabled), OK; }
uint32_t cuptiEnableCallback(uint32_t on, void*, uint32_t domain, uint32_t id) { return is_enabled[domain][id] = on, OK; }
uint32_t cuptiEnableDomain(uint32_t on, void*, uint32_t domain) { return memset(is_enabled[domain], on, IDS), OK; }
uint32_t cuptiActivityRegisterTimestampCallback(decltype(timestamp) function) { return timestamp = function, OK; }

uint32_t cuptiActivityRegisterCallbacks(decltype(requested) request, decltype(completed) complete) {
  return requested = request, completed = complete, OK;
}

uint32_t cuptiActivityEnable(uint32_t kind) {
  std::lock_guard lock(mutex);
  return kinds.insert(kind), OK;
}

uint32_t cuptiActivityEnableAndDump(uint32_t kind) { return cuptiActivityEnable(kind); }

uint32_t cuptiFinalize() {
  is_finalizing = true;
  usleep(1000 * atoi(getenv("DOUBLE_FINALIZE_MS") ?: "0"));
  is_finalizing = false;
  std::lock_guard lock(mutex);
  if (!buffers.empty()) abort();  // The GPU would write to memory that has been freed.
  kinds.clear();
  for (auto& stack : external_ids) stack.clear();
  timestamp = nullptr;
  detachments++;
  return cuptiUnsubscribe(nullptr);
}

uint32_t cuptiActivityPushExternalCorrelationId(uint32_t kind, uint64_t id) { return external_ids[kind].push_back(id), OK; }

uint32_t cuptiActivityPopExternalCorrelationId(uint32_t kind, uint64_t* id) {
  if (external_ids[kind].empty()) return EMPTY;
  return *id = external_ids[kind].back(), external_ids[kind].pop_back(), OK;
}

uint32_t cuptiActivityDisable(uint32_t kind) {
  std::lock_guard lock(mutex);
  return kinds.erase(kind), OK;
}

uint32_t cuptiActivityFlushAll(uint32_t flags) {
  while (is_flush_stuck) usleep(1000);
  std::vector<std::vector<uint8_t>> late;
  {
    std::lock_guard lock(mutex);
    late.swap(awaiting_flush);
  }
  for (auto& record : late) double_record(record.data(), record.size(), "", false);
  std::vector<Buffer> ready, held;
  {
    std::lock_guard lock(mutex);
    for (Buffer& buffer : buffers) (!buffer.unfinished.empty() && flags != FORCED ? held : ready).push_back(buffer);
    buffers = held;
  }
  for (Buffer& buffer : ready) {
    for (uint32_t* kind : buffer.unfinished) *kind &= ~UNFINISHED;
    completed(nullptr, 0, buffer.bytes, buffer.size, buffer.used);
  }
  return OK;
}

uint32_t cuptiActivityGetNextRecord(uint8_t* buffer, size_t valid, uint8_t** record) {
  *record = *record ? *record + record_sizes[*reinterpret_cast<uint32_t*>(*record)] : buffer;
  if (*record >= buffer + valid) return NO_MORE;
  uint32_t kind = *reinterpret_cast<uint32_t*>(*record);
  return kind == 0 || kind & UNFINISHED ? INVALID_KIND : OK;
}

uint32_t cuptiActivityGetNumDroppedRecords(void*, uint32_t, size_t* count) {
  std::lock_guard lock(mutex);
  return *count = dropped, dropped = 0, OK;
}
}
