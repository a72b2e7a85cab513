// A stand-in for the NVML of an older GPU: it has no performance monitor, no NVLink and no thermometer.
#include <cstdint>
#include <cstring>

extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, void**) { return strncmp(uuid, "GPU-", 4) ? 6 : 0; }
int nvmlDeviceGetUtilizationRates(void*, uint32_t* rates) { return rates[0] = 97, rates[1] = 40, 0; }
int nvmlDeviceGetPowerUsage(void*, uint32_t* milliwatts) { return *milliwatts = 250'000, 0; }
int nvmlDeviceGetClockInfo(void*, uint32_t clock, uint32_t* megahertz) { return *megahertz = 1000 * clock, 0; }
int nvmlDeviceGetPcieThroughput(void*, uint32_t way, uint32_t* rate) { return *rate = 1024 << way, 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(void*, uint64_t* reasons) { return *reasons = 4, 0; }
int nvmlDeviceGetTemperature(void*, uint32_t, uint32_t*) { return 3; }
}
