// Macros that let one source compile for the host, for each SIMD level and for the GPU.
#pragma once

// Each compilation of the shared templates lives in its own namespace. Otherwise the linker could
// hand an AVX-512 instantiation to a caller on a processor without it.
#ifndef LF_TARGET
#define LF_TARGET host
#endif

#ifdef __CUDACC__
#define LF_FN __host__ __device__ __forceinline__
#define LF_LAMBDA __host__ __device__
#define LF_UNROLL _Pragma("unroll")
#define LF_PRAGMA(text) _Pragma(#text)
#define LF_UNROLL_BY(count) LF_PRAGMA(unroll count)
#define LF_KEEP_LOOP LF_UNROLL_BY(1)
#else
#define LF_FN inline
#define LF_LAMBDA
#define LF_UNROLL _Pragma("GCC unroll 16")
#define LF_UNROLL_BY(count)
#define LF_KEEP_LOOP
#endif
