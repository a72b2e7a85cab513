// Adds vectors in three phases, which it marks with CUPTI's external ids. It knows nothing of cuflow.
#include <cupti.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#define MUST(call)                                                       \
  if (int status = (call)) {                                             \
    fprintf(stderr, "line %d: %s gave %d\n", __LINE__, #call, status);   \
    exit(70);                                                            \
  }

enum Id : uint64_t { SET_UP, COMPUTE, CLEAN_UP, ROUND };

struct Phase {
  Id id;
  explicit Phase(Id id) : id(id) { MUST(cuptiActivityPushExternalCorrelationId(CUPTI_EXTERNAL_CORRELATION_KIND_UNKNOWN, id)); }
  ~Phase() {
    uint64_t popped;
    MUST(cuptiActivityPopExternalCorrelationId(CUPTI_EXTERNAL_CORRELATION_KIND_UNKNOWN, &popped));
    MUST(popped != id);
  }
};

constexpr int COUNT = 1 << 20;
constexpr size_t BYTES = COUNT * sizeof(int);

__global__ void add(const int* from, int* to) {
  int place = blockIdx.x * blockDim.x + threadIdx.x;
  to[place] += from[place];
}

int main() {
  std::vector<int> host(COUNT, 1);
  int *from, *to;
  {
    Phase phase(SET_UP);
    MUST(cudaMalloc(&from, BYTES));
    MUST(cudaMalloc(&to, BYTES));
    MUST(cudaMemcpy(from, host.data(), BYTES, cudaMemcpyHostToDevice));
    MUST(cudaMemcpy(to, host.data(), BYTES, cudaMemcpyHostToDevice));
  }
  {
    Phase phase(COMPUTE);
    add<<<COUNT / 256, 256>>>(from, to);
    for (int round = 0; round < 3; round++) {
      Phase phase(ROUND);
      for (int i = 0; i < 2; i++) add<<<COUNT / 256, 256>>>(from, to);
    }
  }
  {
    Phase phase(CLEAN_UP);
    MUST(cudaMemcpy(host.data(), to, BYTES, cudaMemcpyDeviceToHost));
    MUST(cudaFree(from));
    MUST(cudaFree(to));
  }
  printf("%d\n", host.back());
}
