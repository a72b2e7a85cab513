// Tells NVTX of its calls as NCCL does, with structured payloads, and does nothing else.
#include <nvtx3/nvToolsExtPayload.h>

#include <cstddef>
#include <cstdint>

struct Call {
  uint64_t communicator;
  size_t bytes;
  int other;
};

static nvtxDomainHandle_t domain() {
  static nvtxDomainHandle_t handle = nvtxDomainCreateA("NCCL");
  return handle;
}

static uint64_t schema(int number, const char* other) {
  nvtxPayloadSchemaEntry_t entries[] = {
      {0, NVTX_PAYLOAD_ENTRY_TYPE_UINT64, "NCCL communicator ID", nullptr, 0, offsetof(Call, communicator)},
      {0, NVTX_PAYLOAD_ENTRY_TYPE_SIZE, "Message size [bytes]", nullptr, 0, offsetof(Call, bytes)},
      {0, NVTX_PAYLOAD_ENTRY_TYPE_INT, other, nullptr, 0, offsetof(Call, other)},
  };
  nvtxPayloadSchemaAttr_t attributes = {};
  attributes.fieldMask = NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_ENTRIES | NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_NUM_ENTRIES |
                         NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_SCHEMA_ID;
  attributes.entries = entries, attributes.numEntries = 3;
  attributes.schemaId = NVTX_PAYLOAD_SCHEMA_ID_STATIC_START + number;
  return nvtxPayloadSchemaRegister(domain(), &attributes);
}

// With no bytes it has no payload, and with a peer below zero it is a collective.
extern "C" void begin(const char* function, uint64_t communicator, size_t bytes, int peer) {
  static uint64_t collective = schema(5, "Root"), pair = schema(9, "Peer rank");
  nvtxEventAttributes_t event = {NVTX_VERSION, NVTX_EVENT_ATTRIB_STRUCT_SIZE};
  event.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  event.message.registered = nvtxDomainRegisterStringA(domain(), function);
  Call call = {communicator, bytes, peer};
  nvtxPayloadData_t payloads[] = {{peer < 0 ? collective : pair, sizeof call, &call}};
  if (bytes) {
    NVTX_PAYLOAD_EVTATTR_SET_MULTIPLE(event, payloads)
  }
  nvtxDomainRangePushEx(domain(), &event);
}

extern "C" void end() { nvtxDomainRangePop(domain()); }

// How the range of ncclCommInitRank ends.
extern "C" void end_with_payload() {
  Call call = {};
  nvtxPayloadData_t payload = {schema(0, "Rank"), sizeof call, &call};
  nvtxRangePopPayload(domain(), &payload, 1);
}
