// What CUDA's compiler knows without being told. Each PTX instruction is a function here.
#pragma once
#include <cstdint>

#define __global__
#define __device__
#define __forceinline__ static inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes)
#define __shared__ __attribute__((weak))
#define __int_as_float(bits) __builtin_bit_cast(float, bits)

struct Dim3 {
  unsigned x, y, z;
};
extern Dim3 threadIdx, blockIdx;

extern "C" float fmaf(float, float, float), fabsf(float), fmaxf(float, float), fminf(float, float),
    sqrtf(float), expf(float), fmodf(float, float), expm1f(float), logf(float), log1pf(float), erff(float),
    erfcf(float), sinf(float), cosf(float), atanf(float), floorf(float), rintf(float);
extern "C" double pow(double, double), log2(double), log10(double), cbrt(double), hypot(double, double);
inline int min(int a, int b) { return a < b ? a : b; }

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int distance, int width);
unsigned __cvta_generic_to_shared(void*);

namespace ptx {
void read_global(const void* address, void* to, unsigned bytes);
void write_global(const void* address, const void* from, unsigned bytes);
void read_shared(uint32_t address, void* to, unsigned bytes);
void write_shared(uint32_t address, const void* from, unsigned bytes);
void ldmatrix(uint32_t address, uint32_t* words);
enum Kind { tf32, bf16, f16 };
void mma(Kind kind, float* sums, const uint32_t* a, const uint32_t* b);

void cp_async_cg_shared_global(uint32_t to, const void* from, unsigned bytes, unsigned source_bytes);
void cp_async_commit_group();
void cp_async_wait_group(unsigned newest);
void atom_acq_rel_gpu_global_add_u32(uint32_t& old, const void* address, uint32_t value);
inline void mad_wide_s32(int64_t& to, int32_t a, int32_t b, int64_t c) { to = int64_t(a) * b + c; }
inline void min_s32(int32_t& to, int32_t a, int32_t b) { to = min(a, b); }
void cvt_f32_f16(float& to, uint16_t from);
void cvt_rn_f16x2_f32(uint32_t& to, float high, float low);
void cvt_rn_bf16x2_f32(uint32_t& to, float high, float low);
void max_NaN_f32(float& to, float a, float b);
void min_NaN_f32(float& to, float a, float b);
void div_full_f32(float& to, float a, float b);
void ex2_approx_ftz_f32(float& to, float x);
}  // namespace ptx

// Hands a launch's arguments to a kernel, each with the size that the kernel declares.
template <class... Parameters>
void enter(void (*kernel)(Parameters...), void** arguments) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  } call{kernel, *static_cast<Parameters*>(*arguments++)...};
}
