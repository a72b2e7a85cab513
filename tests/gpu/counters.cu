// Kernels whose limits are known. Build with -lineinfo. Each checks its own result, so a profiler that disturbs it fails.
// Usage: counters [copy] [product] [arithmetic] [tensor] [chase] [planted] [graph] [reset]

#include <mma.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#define CHECK(condition) \
    if (!(condition)) std::exit((std::fprintf(stderr, "line %d failed: %s\n", __LINE__, #condition), 1))
#define CUDA(call) CHECK((call) == cudaSuccess)

constexpr int TILE = 16;

extern "C" __global__ void copy(float4* to, const float4* from) {
    size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    to[i] = from[i];
}

// It adds to its output, so running it twice without a restore shows.
extern "C" __global__ void product(float* c, const float* a, const float* b, int n) {
    __shared__ float rows[TILE][TILE], columns[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y, column = blockIdx.x * TILE + x, row = blockIdx.y * TILE + y;
    float sum = 0;
    for (int k = 0; k < n; k += TILE) {
        rows[y][x] = a[row * n + k + x];
        columns[y][x] = b[(k + y) * n + column];
        __syncthreads();
        for (int j = 0; j < TILE; j++) sum += rows[y][j] * columns[j][x];
        __syncthreads();
    }
    c[row * n + column] += sum;
}

extern "C" __global__ void arithmetic(float* values, float one) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float value = values[i];
#pragma unroll 64
    for (int k = 0; k < 4096; k++) value = fmaf(value, one, one);
    values[i] = value;
}

// Each warp adds `rounds` products of two tiles of ones to a tile of its own.
extern "C" __global__ void tensor(float* tiles, int rounds) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, TILE, TILE, TILE, half, row_major> a;
    fragment<matrix_b, TILE, TILE, TILE, half, col_major> b;
    fragment<accumulator, TILE, TILE, TILE, float> c;
    float* tile = tiles + (blockIdx.x * blockDim.x + threadIdx.x) / 32 * TILE * TILE;
    fill_fragment(a, 1);
    fill_fragment(b, 1);
    load_matrix_sync(c, tile, TILE, mem_row_major);
    for (int k = 0; k < rounds; k++) mma_sync(c, a, b, c);
    store_matrix_sync(tile, c, TILE, mem_row_major);
}

// One thread, each of whose loads needs the one before.
extern "C" __global__ void chase(int* end, const int* next, int steps) {
    int at = 0;
    for (int k = 0; k < steps; k++) at = next[at];
    *end += at;
}

extern "C" __global__ void planted(unsigned* counts, const unsigned* table, unsigned mask, int rounds) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x, at = i;
#pragma unroll 1
    for (int k = 0; k < rounds; k++) {
        at = (table[at & mask] + at) * 2654435761u + k;  // the slow line
    }
    if (threadIdx.x % 4 == 0) {  // the divergent line
#pragma unroll 1
        for (int k = 0; k < rounds; k++) at = at * at + 1;
    }
    counts[i] += at == 12345 && mask == 0 ? 2 : 1;
}

template <typename T>
struct Array {
    T* data;
    size_t count;
    explicit Array(const std::vector<T>& values) : count(values.size()) {
        CUDA(cudaMalloc(&data, count * sizeof(T)));
        CUDA(cudaMemcpy(data, values.data(), count * sizeof(T), cudaMemcpyHostToDevice));
    }
    Array(size_t count, T value) : Array(std::vector<T>(count, value)) {}
    ~Array() { cudaFree(data); }
    bool is_all(T expected) const {
        std::vector<T> values(count);
        CUDA(cudaGetLastError());
        CUDA(cudaMemcpy(values.data(), data, count * sizeof(T), cudaMemcpyDeviceToHost));
        return values == std::vector<T>(count, expected);
    }
};

void run(const std::string& what) {
    if (what == "copy") {
        Array<float> to(1 << 26, 0), from(1 << 26, 3);
        copy<<<(1 << 24) / 256, 256>>>((float4*)to.data, (float4*)from.data);
        CHECK(to.is_all(3));
    } else if (what == "product") {
        int n = 4096;
        Array<float> c(n * n, 1), a(n * n, 1), b(n * n, 2);
        product<<<dim3(n / TILE, n / TILE), dim3(TILE, TILE)>>>(c.data, a.data, b.data, n);
        CHECK(c.is_all(1 + 2 * n));
    } else if (what == "arithmetic") {
        Array<float> values(1 << 22, 0);
        arithmetic<<<(1 << 22) / 256, 256>>>(values.data, 1);
        CHECK(values.is_all(4096));
    } else if (what == "tensor") {
        Array<float> tiles((1 << 15) * TILE * TILE, 0);
        tensor<<<(1 << 15) / 8, 256>>>(tiles.data, 512);
        CHECK(tiles.is_all(512 * TILE));
    } else if (what == "chase") {
        std::vector<int> links(1 << 20);
        for (size_t i = 0; i < links.size(); i++) links[i] = (i + 256) % links.size();
        Array<int> end(1, 0), next(links);
        chase<<<1, 1>>>(end.data, next.data, 1000);
        CHECK(end.is_all(256000));
    } else if (what == "planted") {
        Array<unsigned> counts(1 << 18, 0), table(1 << 25, 1);
        for (int k = 0; k < 2; k++) planted<<<(1 << 18) / 256, 256>>>(counts.data, table.data, (1 << 25) - 1, 100);
        CHECK(counts.is_all(2));
    } else if (what == "graph") {
        Array<float> values(256, 0);
        cudaStream_t stream;
        cudaGraph_t graph;
        cudaGraphExec_t runnable;
        CUDA(cudaStreamCreate(&stream));
        CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        arithmetic<<<1, 256, 0, stream>>>(values.data, 1);
        CUDA(cudaStreamEndCapture(stream, &graph));
        CUDA(cudaGraphInstantiate(&runnable, graph, 0));
        CUDA(cudaGraphLaunch(runnable, stream));
        CHECK(values.is_all(4096));
    } else {
        CHECK(what == "reset");
        CUDA(cudaDeviceReset());
    }
}

int main(int count, char** arguments) {
    for (int i = 1; i < count; i++) run(arguments[i]);
    std::puts("right");
}
