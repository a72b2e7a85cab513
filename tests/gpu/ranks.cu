// MPI ranks that share a GPU. The last one's host code is slow, and the others wait for it.
#include <mpi.h>

#include <chrono>

__global__ void relax(float* values) { values[threadIdx.x] += 1; }

__attribute__((noinline)) void assemble(int milliseconds) {
  auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(milliseconds);
  for (volatile int spin = 0; std::chrono::steady_clock::now() < end;) for (spin = 0; spin < 10000;) spin = spin + 1;
}

int main(int count, char** arguments) {
  int rank, size;
  float *values, sum;
  MPI_Init(&count, &arguments);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
  cudaMalloc(&values, 1024), cudaMemset(values, 0, 1024);
  for (int step = 0; step < 50; step++) {
    assemble(rank == size - 1 ? 30 : 2);
    relax<<<1, 256>>>(values);
    cudaMemcpy(&sum, values, sizeof sum, cudaMemcpyDeviceToHost);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  MPI_Finalize();
  return sum != 50 * size;
}
