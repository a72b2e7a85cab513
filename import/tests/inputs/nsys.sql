-- Two processes, 100 and 200, in schema 3. A global id is 1 << 48 | pid << 24 | tid.
CREATE TABLE StringIds(id INTEGER PRIMARY KEY, value TEXT);
INSERT INTO StringIds VALUES (1, 'cudaLaunchKernel_v7000'), (2, 'void scale<float>(T1 *)'), (3, 'cuGetProcAddress_v2'),
    (4, 'registered'), (5, 'worker'), (6, 'main'), (7, 'app'), (8, 'MPI_Allreduce'), (9, 'Chunk Allocation');
CREATE TABLE META_DATA_EXPORT(name, value);
INSERT INTO META_DATA_EXPORT VALUES ('EXPORT_PRODUCT_VERSION', '2025.3.2.0'), ('EXPORT_SCHEMA_VERSION', '3.20.2');
CREATE TABLE TARGET_INFO_SYSTEM_ENV(name, value);
INSERT INTO TARGET_INFO_SYSTEM_ENV VALUES ('Hostname', 'node-7'), ('DeviceEnvironment', 'TOKEN=secret;RANK=9');
CREATE TABLE TARGET_INFO_SESSION_START_TIME(utcEpochNs);
INSERT INTO TARGET_INFO_SESSION_START_TIME VALUES (1790000000000000001);
CREATE TABLE PROCESSES(globalPid, pid, name);
INSERT INTO PROCESSES VALUES (0x1000064000000, 100, 'app'), (0x10000C8000000, 200, 'app'), (0x1000001000000, 1, 'init');
CREATE TABLE MPI_RANKS(globalTid, rank);
INSERT INTO MPI_RANKS VALUES (0x1000064000064, 0), (0x10000C80000C8, 1);
CREATE TABLE ThreadNames(nameId, priority, globalTid);
INSERT INTO ThreadNames VALUES (5, 20, 0x1000064000065), (5, 20, 0x1000064000064), (5, 20, 0x1000001000001);
CREATE TABLE TARGET_INFO_GPU(id, name, cuDevice, smCount, maxBlocksPerSm, busLocation);
INSERT INTO TARGET_INFO_GPU VALUES (0, 'First GPU', 0, 132, 32, '0000:01:00.0'), (1, 'Second GPU', 1, 108, 32, NULL);
CREATE TABLE TARGET_INFO_CUDA_DEVICE(gpuId, cudaId, pid);
INSERT INTO TARGET_INFO_CUDA_DEVICE VALUES (0, 0, 100), (1, 0, 200);
CREATE TABLE TARGET_INFO_CUDA_CONTEXT_INFO(nullStreamId, hwId, vmId, processId, deviceId, contextId);
INSERT INTO TARGET_INFO_CUDA_CONTEXT_INFO VALUES (7, 0, 1, 100, 0, 1);
CREATE TABLE TARGET_INFO_NVTX_CUDA_STREAM(name, hwId, vmId, processId, deviceId, contextId, streamId);
INSERT INTO TARGET_INFO_NVTX_CUDA_STREAM VALUES ('copies', 0, 1, 100, 0, 1, 13);

CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME(start, end, eventClass, globalTid, correlationId, nameId, returnValue);
INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (100, 110, 0, 0x1000064000064, 5, 1, 0),
    (101, 111, 0, 0x10000C80000C8, 5, 1, 0), (120, 121, 1, 0x1000064000065, 6, 3, 500);
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL(start, end, deviceId, contextId, streamId, correlationId, globalPid,
    demangledName, launchType, registersPerThread, gridX, gridY, gridZ, blockX, blockY, blockZ, staticSharedMemory,
    dynamicSharedMemory, localMemoryPerThread, graphNodeId, clusterX, clusterY, clusterZ);
INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES
    (200, 250, 0, 1, 7, 5, 0x1000064000000, 2, 1, 16, 4, 2, 1, 256, 1, 1, 64, 128, 8, 0x200000001, 2, 1, 1),
    (201, 251, 0, 1, 7, 5, 0x10000C8000000, 2, 2, 16, 1, 1, 1, 32, 1, 1, 0, 0, 0, NULL, 0, 0, 0),
    (0, 0, 0, 1, 7, 9, 0x10000C8000000, 99, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, NULL, 0, 0, 0);
CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY(start, end, deviceId, contextId, streamId, correlationId, globalPid, bytes,
    copyKind, srcKind, dstKind, srcDeviceId, dstDeviceId, migrationCause, virtualAddress, copyCount);
INSERT INTO CUPTI_ACTIVITY_KIND_MEMCPY VALUES
    (300, 310, 0, 1, 13, 7, 0x1000064000000, 5368709120, 1, 0, 2, NULL, NULL, NULL, NULL, 1),
    (320, 330, 0, 1, 13, 8, 0x1000064000000, 64, 10, 2, 2, 0, 1, NULL, NULL, 4),
    (340, 350, 0, 0, 0, 0, 0x1000064000000, 4096, 12, 7, 7, NULL, NULL, 3, 0x7F0000001000, NULL);
CREATE TABLE CUPTI_ACTIVITY_KIND_MEMSET(start, end, deviceId, contextId, streamId, correlationId, globalPid, value, bytes, memKind);
INSERT INTO CUPTI_ACTIVITY_KIND_MEMSET VALUES (360, 361, 0, 1, 7, 10, 0x1000064000000, 255, 16, 4);
CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE(start, end, deviceId, contextId, streamId, correlationId, globalPid, graphId, graphExecId);
INSERT INTO CUPTI_ACTIVITY_KIND_GRAPH_TRACE VALUES (400, 450, 0, 1, 7, 11, 0x1000064000000, 1, 2);
CREATE TABLE CUDA_GRAPH_NODE_EVENTS(start, end, globalTid, nameId, graphNodeId, originalGraphNodeId);
INSERT INTO CUDA_GRAPH_NODE_EVENTS VALUES (390, 390, 0x1000064000064, 1, 5, NULL), (395, 395, 0x1000064000064, 1, 6, 5);
CREATE TABLE CUPTI_ACTIVITY_KIND_SYNCHRONIZATION(start, end, deviceId, contextId, streamId, correlationId, globalPid, syncType, eventId);
INSERT INTO CUPTI_ACTIVITY_KIND_SYNCHRONIZATION VALUES (460, 461, 0, 1, 7, 12, 0x1000064000000, 2, 4294967295),
    (462, 463, 0, 1, 7, 13, 0x1000064000000, 2, 3), (464, 465, 0, 1, 4294967295, 14, 0x1000064000000, 1, 3),
    (466, 467, 0, 1, 4294967295, 15, 0x1000064000000, 4, 4294967295);
CREATE TABLE CUPTI_ACTIVITY_KIND_CUDA_EVENT(timestamp, deviceId, streamId, correlationId, globalPid, eventId);
INSERT INTO CUPTI_ACTIVITY_KIND_CUDA_EVENT VALUES (455, 0, 13, 16, 0x1000064000000, 3), (0, 0, 13, 17, 0x1000064000000, 3);

CREATE TABLE CUDA_GPU_MEMORY_USAGE_EVENTS(start, globalPid, deviceId, address, bytes, memKind, memoryOperationType, name, correlationId);
INSERT INTO CUDA_GPU_MEMORY_USAGE_EVENTS VALUES (520, 0x1000064000000, 0, 4096, 1000, 2, 1, NULL, 20),
    (500, 0x1000064000000, 0, 4096, 1000, 2, 0, 'weights', 18), (510, 0x1000064000000, 0, 8192, 50, 2, 1, NULL, 19);
CREATE TABLE CUDA_UM_GPU_PAGE_FAULT_EVENTS(start, end, globalPid, deviceId, address, numberOfPageFaults, faultAccessType);
INSERT INTO CUDA_UM_GPU_PAGE_FAULT_EVENTS VALUES (530, 540, 0x1000064000000, 0, 0x7F0000001000, 2, 2);
CREATE TABLE CUDA_UM_CPU_PAGE_FAULT_EVENTS(start, globalPid, address, CpuInstruction, module);
INSERT INTO CUDA_UM_CPU_PAGE_FAULT_EVENTS VALUES (339, 0x1000064000000, 0x7F0000001000, 6, 7);

CREATE TABLE NVTX_EVENTS(start, end, eventType, category, color, text, globalTid, endGlobalTid, textId, domainId,
    uint64Value, doubleValue, jsonText, binaryData);
INSERT INTO NVTX_EVENTS VALUES
    (1, NULL, 75, NULL, NULL, 'NCCL', 0x1000064000064, NULL, NULL, 1, NULL, NULL, NULL, NULL),
    (2, NULL, 33, 4, NULL, 'io', 0x1000064000064, NULL, NULL, 1, NULL, NULL, NULL, NULL),
    (3, NULL, 39, NULL, NULL, 'trainer', 0x1000064000064, NULL, NULL, 0, NULL, NULL, NULL, NULL),
    (90, 190, 59, 4, 4278255360, NULL, 0x1000064000064, NULL, 4, 1, -1, NULL, '{"Root":0}', NULL),
    (95, 195, 60, NULL, NULL, 'across', 0x1000064000064, 0x1000064000065, NULL, 0, NULL, 0.5, NULL, x'00'),
    (96, NULL, 34, NULL, NULL, 'mark', 0x1000064000064, NULL, NULL, 0, NULL, NULL, NULL, NULL),
    (97, NULL, 59, NULL, NULL, 'never closed', 0x10000C80000C8, NULL, NULL, 0, NULL, NULL, NULL, NULL),
    (700, NULL, 76, NULL, NULL, NULL, 0x1000064000064, NULL, NULL, 1, NULL, NULL, NULL, NULL);
CREATE TABLE MPI_COLLECTIVES_EVENTS(start, end, globalTid, textId, size, rootRank);
INSERT INTO MPI_COLLECTIVES_EVENTS VALUES (600, 650, 0x10000C80000C8, 8, 4096, NULL);
CREATE TABLE PROFILER_OVERHEAD(start, end, globalTid, nameId, returnValue);
INSERT INTO PROFILER_OVERHEAD VALUES (10, 20, 0x1000064000064, 9, 0);
CREATE TABLE TARGET_INFO_GPU_METRICS(typeId, metricId, metricName);
INSERT INTO TARGET_INFO_GPU_METRICS VALUES (0x1000100000001, 3, 'SMs Active [Throughput %]');
CREATE TABLE GPU_METRICS(timestamp, typeId, metricId, value);
INSERT INTO GPU_METRICS VALUES (210, 0x1000100000001, 3, 87);
CREATE TABLE SCHED_EVENTS(start, cpu, isSchedIn, globalTid);
INSERT INTO SCHED_EVENTS VALUES (1, 0, 1, 0x1000064000064), (2, 0, 0, 0x1000064000064);
CREATE TABLE DIAGNOSTIC_EVENT(timestamp, severity, text);
INSERT INTO DIAGNOSTIC_EVENT VALUES (1, 1, 'Profiling has started.'), (2, 2, 'Buffers ran out.'), (3, 2, 'Buffers ran out.')
