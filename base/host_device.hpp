#pragma once

// Marks plain C++ that CUDA kernels call too.
#ifdef __CUDACC__
#define LOCKSTEP_HOST_DEVICE __host__ __device__ inline
#else
#define LOCKSTEP_HOST_DEVICE inline
#endif
