// The instructions that only the grouped GEMM needs: gathered copies that end on a barrier, and wgmma of many widths.
#pragma once
#include "ptx_hopper.cuh"

DEVICE void copy_word_async(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

// One of the barrier's arrivals, made once all of this thread's cp.async so far have landed.
DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// As store_matrices, with each 8 x 8 matrix transposed.
DEVICE void store_transposed(void* row, const u32 (&fragment)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

// The first sums, as an instruction names them and as its operands.
#define FIRST_8 NAMES_8
#define BOUND_8 SUMS_8(0)
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define BOUND_16 BOUND_8, SUMS_8(8)
#define FIRST_24 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define BOUND_24 BOUND_16, SUMS_8(16)
#define FIRST_32 FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define BOUND_32 BOUND_24, SUMS_8(24)
#define FIRST_40 FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define BOUND_40 BOUND_32, SUMS_8(32)
#define FIRST_48 FIRST_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define BOUND_48 BOUND_40, SUMS_8(40)
#define FIRST_56 FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define BOUND_56 BOUND_48, SUMS_8(48)
#define FIRST_64 FIRST_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define BOUND_64 BOUND_56, SUMS_8(56)
#define FIRST_72 FIRST_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define BOUND_72 BOUND_64, SUMS_8(64)
#define FIRST_80 FIRST_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define BOUND_80 BOUND_72, SUMS_8(72)
#define FIRST_88 FIRST_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define BOUND_88 BOUND_80, SUMS_8(80)

// A width, and the numbers of the operands after its sums. The first of those is also the count of sums.
#define EVERY_WIDTH(WITH) \
  WITH(16, 8, 9, 10, 11, 12, 13) WITH(32, 16, 17, 18, 19, 20, 21) \
  WITH(48, 24, 25, 26, 27, 28, 29) WITH(64, 32, 33, 34, 35, 36, 37) \
  WITH(80, 40, 41, 42, 43, 44, 45) WITH(96, 48, 49, 50, 51, 52, 53) \
  WITH(112, 56, 57, 58, 59, 60, 61) WITH(128, 64, 65, 66, 67, 68, 69) \
  WITH(144, 72, 73, 74, 75, 76, 77) WITH(160, 80, 81, 82, 83, 84, 85) \
  WITH(176, 88, 89, 90, 91, 92, 93)

#define WGMMA_FIRST(N, COUNT, OPERANDS, FLAGS)                                                                     \
  "{ .reg .pred keep; setp.ne.b32 keep, %" #COUNT ", 0; wgmma.mma_async.sync.aligned.m64n" #N DEPTH_AND_TYPES " {" \
  FIRST_##COUNT "}, " OPERANDS ", keep, 1, 1" TRANSPOSES(FLAGS) "; }"

#define FROM_SHARED(N, COUNT, A, B, ...)                        \
  if constexpr (WIDTH == N)                                     \
    asm volatile(WGMMA_FIRST(N, COUNT, "%" #A ", %" #B, ", 0, 0") : BOUND_##COUNT : "r"(int(keep)), "l"(a), "l"(b));

#define FROM_REGISTERS(N, COUNT, A0, A1, A2, A3, B)                                              \
  if constexpr (WIDTH == N)                                                                      \
    asm volatile(WGMMA_FIRST(N, COUNT, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B, ", 0")  \
                 : BOUND_##COUNT : "r"(int(keep)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));

// wgmma on the first WIDTH columns of `d`, for any multiple of 16 up to 176.
template <int WIDTH, int SUMS>
DEVICE void wgmma_first(float (&d)[SUMS], u64 a, u64 b, bool keep) {
  EVERY_WIDTH(FROM_SHARED)
}

template <int WIDTH, int SUMS>
DEVICE void wgmma_first(float (&d)[SUMS], const u32 (&a)[4], u64 b, bool keep) {
  EVERY_WIDTH(FROM_REGISTERS)
}
