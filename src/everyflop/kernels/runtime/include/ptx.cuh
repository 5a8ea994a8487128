// The instructions that every chip from sm_80 has, each behind a name. With ptx_hopper.cuh this is all the assembly
// there is: the tests swap these two files for C++ twins and run the kernels on a CPU.
#pragma once
#include "types.cuh"

// The 16-bit type of results and of tensor-core operands: BF16 unless FLOAT16 is defined.
#ifdef FLOAT16
#define HALF "f16"
#else
#define HALF "bf16"
#endif

template <class Layout>
DEVICE Layout& dynamic_shared() {
  static_assert(sizeof(Layout) <= SHARED_BYTES, "the launcher reserves less shared memory than the kernel uses");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  return *reinterpret_cast<Layout*>(shared_bytes);
}

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

DEVICE u32 pack_halves(float low, float high) {
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// Two values as E4M3, each at most its largest. From sm_89 on.
DEVICE u16 narrow_fp8(float low, float high) {
  u16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bytes) : "f"(low), "f"(high));
  return bytes;
}

DEVICE float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE float from_half(u16 bits) {
#ifdef FLOAT16
  return from_float16(bits);
#else
  return to_float({bits});
#endif
}

// Whatever HALF is.
DEVICE u16 to_bf16(float value) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Two E4M3 values as float16. From sm_89 on.
DEVICE u32 widen_fp8(u16 bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}

// The same for the upper two of four. Named as a half, they need no shift.
DEVICE u32 widen_upper_fp8(u32 bytes) {
  asm("{ .reg .b16 lower, upper; mov.b32 {lower, upper}, %0; cvt.rn.f16x2.e4m3x2 %0, upper; }" : "+r"(bytes));
  return bytes;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Volatile, so that the load stays where it is written and is not sunk to its first use.
DEVICE float load_early(const float* address) {
  float value;
  asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(value) : "l"(address));
  return value;
}

// For what no kernel of the step writes and no other thread reads, so it need not pass through L1 or stay in L2.
DEVICE Chunk load_once(const Chunk* address) {
  Chunk chunk;
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(chunk.pairs[0]), "=r"(chunk.pairs[1]), "=r"(chunk.pairs[2]), "=r"(chunk.pairs[3])
               : "l"(address), "l"(policy));
  return chunk;
}

DEVICE void load_words(u32 (&words)[1], const u32* address) {
  asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(words[0]) : "l"(address));
}

DEVICE void load_words(u32 (&words)[2], const u32* address) {
  asm volatile("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(address));
}

// For what the previous kernel wrote: it cannot move above `await_inputs`.
DEVICE Chunk load_fresh(const Chunk* address) {
  Chunk chunk;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.pairs[0]), "=r"(chunk.pairs[1]), "=r"(chunk.pairs[2]), "=r"(chunk.pairs[3])
               : "l"(address));
  return chunk;
}

// For what another block of this kernel wrote.
DEVICE float load_from_l2(const float* address) {
  float value;
  asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(value) : "l"(address));
  return value;
}

DEVICE Chunk load_from_l2(const Chunk* address) {
  Chunk chunk;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.pairs[0]), "=r"(chunk.pairs[1]), "=r"(chunk.pairs[2]), "=r"(chunk.pairs[3])
               : "l"(address));
  return chunk;
}

// Returns how many came before. The last of `parties` sees what they all wrote, and leaves the counter at zero.
DEVICE u32 count_arrival(u32* counter, u32 parties) {
  u32 earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(parties - 1) : "memory");
  return earlier;
}

// As in launch.py: lets the next kernel start, and waits for the previous one to end.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// Its two halves, from sm_90 on.
DEVICE void release_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
DEVICE void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The same, with one half of `b` and of `c` standing for both. The instruction picks them at no cost.
template <int WHICH>
DEVICE u32 multiply_add_by_half(u32 a, u32 b, u32 c) {
  asm("{ .reg .b16 b0, b1, c0, c1; .reg .b32 b, c; mov.b32 {b0, b1}, %1; mov.b32 {c0, c1}, %2;"
      "  mov.b32 b, {b%3, b%3}; mov.b32 c, {c%3, c%3}; fma.rn." HALF "x2 %0, %0, b, c; }"
      : "+r"(a)
      : "r"(b), "r"(c), "n"(WHICH));
  return a;
}

// All ones in each byte whose top bit is set.
DEVICE u32 spread_signs(u32 bytes) {
  asm("prmt.b32 %0, %0, 0, 0xba98;" : "+r"(bytes));
  return bytes;
}

// The bits of `a` where `mask` is set, and of `b` elsewhere.
DEVICE u32 select_bits(u32 mask, u32 a, u32 b) {
  asm("lop3.b32 %0, %1, %0, %2, 0xca;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// (a & b) | c. Given two constants, the compiler would use two instructions.
DEVICE u32 and_or(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Copies 16 bytes from global to shared memory without a register in between. Unless `valid`, it writes zeros.
DEVICE void copy_async(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
}

// The same, for what need not stay in L2.
DEVICE void copy_async_once(void* shared, const void* global, bool valid) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(shared_address(shared)),
               "l"(global), "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void copy_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8 x 8 matrices. Lanes 8i to 8i + 7 name the rows of matrix i, and each lane gets two values of each.
DEVICE void load_matrices(u32 (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, with each matrix transposed: a lane gets column lane / 4 of rows 2 (lane % 4) and the next.
DEVICE void load_transposed(u32 (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row))
               : "memory");
}

// Transposes an 8 x 8 matrix of which each lane holds two values.
DEVICE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// sums[16 x 8] += a[16 x 16] b[8 x 16]^T. A lane holds columns 2 (lane % 4) and the next, of rows lane / 4 and 8 below.
DEVICE void mma_16x8x16(float (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// WMMA works on 16 x 16 fragments whose spread over the lanes is not documented. Strides count elements.
DEVICE void wmma_load_a(u32 (&a)[4], const bf16* tile, int stride) {
  asm volatile("wmma.load.a.sync.aligned.row.m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(shared_address(tile)), "r"(stride)
               : "memory");
}

DEVICE void wmma_load_b(u32 (&b)[4], const bf16* tile, int stride) {
  asm volatile("wmma.load.b.sync.aligned.col.m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
               : "r"(shared_address(tile)), "r"(stride)
               : "memory");
}

DEVICE void wmma_multiply(float (&d)[8], const u32 (&a)[4], const u32 (&b)[4]) {
  asm volatile("wmma.mma.sync.aligned.row.col.m16n16k16.f32.bf16.bf16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
               "{%8, %9, %10, %11}, {%12, %13, %14, %15}, {%0, %1, %2, %3, %4, %5, %6, %7};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]));
}

DEVICE void wmma_store(float* tile, const float (&d)[8], int stride) {
  asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8}, %9;" ::"r"(
                   shared_address(tile)),
               "f"(d[0]), "f"(d[1]), "f"(d[2]), "f"(d[3]), "f"(d[4]), "f"(d[5]), "f"(d[6]), "f"(d[7]), "r"(stride)
               : "memory");
}
