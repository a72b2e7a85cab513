// The profilers of a CUPTI double, for a chip with three metrics that need two passes, and kernels of one instruction.
// It shows what the instruments do and say, and proves nothing about a GPU: tests/gpu does that.
//
// DOUBLE_FAILS=cuptiRangeProfilerStart=26 makes a function fail.
#include <cupti_pcsampling.h>
#include <cupti_profiler_host.h>
#include <cupti_range_profiler.h>
#include <cupti_sass_metrics.h>
#include <cupti_target.h>

#include <cstdlib>
#include <cstring>

namespace {

const char* BASES[] = {"dram__bytes_read", "gpu__time_duration", "smsp__inst_executed"};
const char* SUFFIXES[] = {".sum", ".avg"};
uint64_t sass[8];
size_t passes, sass_count;
bool is_enabled;

CUptiResult failure(std::string function) {
  const char* found = strstr(getenv("DOUBLE_FAILS") ?: "", (function + "=").c_str());
  return CUptiResult(found ? atoi(found + function.size() + 1) : 0);
}

}  // namespace

extern "C" bool double_is_on(uint32_t kind);
extern "C" bool double_is_profiling() { return is_enabled; }

#define CALL(name, Parameters, ...)                  \
  CUptiResult name(Parameters* it) {                 \
    if (auto result = failure(#name)) return result; \
    __VA_ARGS__;                                     \
    return CUPTI_SUCCESS;                            \
  }
#define HOST(name, ...) CALL(cuptiProfilerHost##name, CUpti_Profiler_Host_##name##_Params, __VA_ARGS__)
#define SASS(name, ...) CALL(cuptiSassMetrics##name, CUpti_SassMetrics##name##_Params, __VA_ARGS__)
#define RANGE(name, ...) CALL(cuptiRangeProfiler##name, CUpti_RangeProfiler_##name##_Params, __VA_ARGS__)

CALL(cuptiPCSamplingEnable, CUpti_PCSamplingEnableParams)
CALL(cuptiProfilerInitialize, CUpti_Profiler_Initialize_Params)
CALL(cuptiDeviceGetChipName, CUpti_Device_GetChipName_Params, it->pChipName = "double")
CALL(cuptiProfilerGetCounterAvailability, CUpti_Profiler_GetCounterAvailability_Params)
CALL(cuptiRangeProfilerCounterDataImageInitialize, CUpti_RangeProfiler_CounterDataImage_Initialize_Params)
HOST(Initialize)
HOST(GetBaseMetrics, it->ppMetricNames = BASES, it->numMetrics = it->metricType == CUPTI_METRIC_TYPE_COUNTER ? 3 : 0)
HOST(GetSubMetrics, it->ppSubMetrics = SUFFIXES, it->numOfSubmetrics = 2)
HOST(GetMetricProperties, it->pDimUnit = "byte")
HOST(ConfigAddMetrics)
HOST(GetConfigImageSize)
HOST(GetConfigImage)
HOST(GetNumOfPasses, it->numOfPasses = 2)
HOST(EvaluateToGpuValues, for (size_t i = 0; i < it->numMetrics; i++) it->pMetricValues[i] = strlen(it->ppMetricNames[i]))
RANGE(Enable, passes = 0, is_enabled = true)
RANGE(Disable, is_enabled = false)
RANGE(GetCounterDataSize)
RANGE(SetConfig)
// Traced kernels would give wrong counts.
RANGE(Start, if (double_is_on(10)) abort())
RANGE(Stop, it->isAllPassSubmitted = ++passes == 2)
RANGE(DecodeData)
RANGE(GetCounterDataInfo, it->numTotalRanges = passes == 2)

// A metric's id is the length of its name. A record holds one metric, whose value here is its id.
CALL(cuptiSassMetricsGetProperties, CUpti_SassMetrics_GetProperties_Params, it->metric.metricId = strlen(it->pMetricName))
SASS(SetConfig, if (sass_count) abort(); while (sass_count < it->numOfMetricConfig) sass[sass_count] = it->pConfigs[sass_count].metricId, sass_count++)
SASS(Enable, if (double_is_on(10)) abort(); is_enabled = true)
SASS(Disable, is_enabled = false)
SASS(GetDataProperties, it->numOfPatchedInstructionRecords = sass_count, it->numOfInstances = 1)

CUptiResult cuptiSassMetricsFlushData(CUpti_SassMetricsFlushData_Params* it) {
  if (it->structSize != CUpti_SassMetricsFlushData_Params_STRUCT_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
  for (size_t i = 0; i < sass_count; i++) {
    auto& record = it->pMetricsData[i];
    record.functionName = "add", record.pcOffset = 16, record.pInstanceValues[0] = {sass[i], sass[i]};
  }
  return CUPTI_SUCCESS;
}
