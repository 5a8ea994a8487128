// Hopper's own instructions (sm_90a), each behind a name: barriers in shared memory, clusters, TMA and wgmma.
#pragma once
#include "ptx.cuh"

// A CUtensorMap: a tensor's address, shape and strides, and the shape of the box that one copy moves.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// An mbarrier. A phase ends when all its arrivals and all its expected bytes have come.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at this barrier's twin in block `rank` of the cluster.
  DEVICE void arrive_in(int rank) {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)), "r"(rank)
                 : "memory");
  }

  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Returns once the phase of this parity has ended. On a new barrier, parity 1 counts as ended.
  DEVICE void wait(int parity) {
#ifdef WAIT_DEADLINE
    // For work on a kernel: a lost arrival faults after 4 to 9 seconds (two ticks of this clock) and does not hang.
    asm volatile("{ .reg .pred p; .reg .b32 start, now; mov.u32 start, %%globaltimer_hi;"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
                 "  mov.u32 now, %%globaltimer_hi; sub.u32 now, now, start; setp.lt.u32 p, now, 2; @p bra AGAIN;"
                 "  trap; DONE: }" ::"r"(shared_address(this)), "r"(parity)
                 : "memory");
#else
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(
                     shared_address(this)), "r"(parity)
                 : "memory");
#endif
  }
};

// True in one lane of the warp. Unlike a test of the lane's index, it lets what follows use uniform registers.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Stores to the twin of `shared` in block `rank` of the cluster, and counts the bytes on that block's `barrier`.
DEVICE void store_in(int rank, Chunk* shared, Chunk chunk, Barrier& barrier) {
  asm volatile("{ .reg .b32 to, full; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 full, %1, %2;"
               "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [full]; }"
               ::"r"(shared_address(shared)), "r"(shared_address(&barrier)), "r"(rank),
               "r"(chunk.pairs[0]), "r"(chunk.pairs[1]), "r"(chunk.pairs[2]), "r"(chunk.pairs[3])
               : "memory");
}

DEVICE void store_in(int rank, float* shared, float value, Barrier& barrier) {
  asm volatile("{ .reg .b32 to, full; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 full, %1, %2;"
               "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [full]; }"
               ::"r"(shared_address(shared)), "r"(shared_address(&barrier)), "r"(rank), "r"(__float_as_uint(value))
               : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Every thread of the cluster waits here, and then sees the barriers that any of them initialised.
DEVICE void cluster_sync() {
  asm volatile("fence.mbarrier_init.release.cluster;"
               "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Barriers 1 to 15 of the block, for `threads` of its threads. Those that only arrive do not wait.
DEVICE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// The corner of a box, innermost first. Every map here has four dimensions; a matrix leaves the last two at size 1.
struct Corner {
  int column, row, head = 0, outer = 0;
};

// Copies a box to shared memory and counts its bytes on `barrier`. What lies outside the tensor reads as zero.
DEVICE void tma_load(void* shared, const TensorMap& map, Corner at, Barrier& barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(shared)), "l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(shared_address(&barrier))
               : "memory");
}

// The same, for what no other block reads, so it need not stay in L2.
DEVICE void tma_load_once(void* shared, const TensorMap& map, Corner at, Barrier& barrier) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)), "l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(shared_address(&barrier)), "l"(policy)
               : "memory");
}

// The same, to the same place and barrier in each block of the cluster that has a bit in `blocks`.
DEVICE void tma_multicast(void* shared, const TensorMap& map, Corner at, Barrier& barrier, u16 blocks) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)), "l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(shared_address(&barrier)), "h"(blocks)
               : "memory");
}

// Copies a multiple of 16 contiguous bytes to shared memory, and counts them on `barrier`.
DEVICE void bulk_load(void* shared, const void* global, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// The same, for what no other block reads, so it need not stay in L2.
DEVICE void bulk_load_once(void* shared, const void* global, int bytes, Barrier& barrier) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)), "l"(global), "r"(bytes),
               "r"(shared_address(&barrier)), "l"(policy)
               : "memory");
}

// Starts moving a multiple of 16 contiguous bytes into L2.
DEVICE void bulk_prefetch(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Copies a box from shared memory, as one group. What lies outside the tensor is dropped.
DEVICE void tma_store(const TensorMap& map, Corner at, const void* shared) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               "cp.async.bulk.commit_group;" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(shared_address(shared))
               : "memory");
}

// The same, but the box is added to what the tensor holds, in the map's type.
DEVICE void tma_add(const TensorMap& map, Corner at, const void* shared) {
  asm volatile("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               "cp.async.bulk.commit_group;" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(shared_address(shared))
               : "memory");
}

// Waits until at most PENDING of this thread's stores still read shared memory.
template <int PENDING>
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// The reverse of load_matrices.
DEVICE void store_matrices(void* row, const u32 (&fragment)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that wgmma uses registers after it is issued. This keeps their other uses on their side
// of a fence or a wait.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// wgmma names each of its 4 to 128 sums as an operand, and the other operands are numbered after them.
#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_64 NAMES_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_96 NAMES_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_128 NAMES_96 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_40(i) SUMS_32(i), SUMS_4(i + 32), SUMS_4(i + 36)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_96(i) SUMS_64(i), SUMS_32(i + 64)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)

// One wgmma is 32 bytes deep. Only 16-bit operands can be transposed.
#ifdef FP8
#define DEPTH_AND_TYPES "k32.f32.e4m3.e4m3"
#define TRANSPOSES(flags) ""
#else
#define DEPTH_AND_TYPES "k16.f32." HALF "." HALF
#define TRANSPOSES(flags) flags
#endif

#define WGMMA(N, COUNT, KEEP, OPERANDS, FLAGS)                                                         \
  "{ .reg .pred keep; setp.ne.b32 keep, " KEEP ", 0; wgmma.mma_async.sync.aligned.m64n" #N DEPTH_AND_TYPES \
  " {" NAMES_##COUNT "}, " OPERANDS ", keep, 1, 1" TRANSPOSES(FLAGS) "; }"

// d[64 x N] = a b^T + (keep ? d : 0), for a warpgroup. Warp w holds rows 16w to 16w + 15, laid out as in mma_16x8x16.
// `b` is a descriptor of shared memory; `a` is one too, or a fragment in registers.
#define DEFINE_WGMMA(N, COUNT, X0, X1, X2, X3, X4, X5, X6)                                             \
  DEVICE void wgmma(float (&d)[COUNT], u64 a, u64 b, bool keep) {                                      \
    asm volatile(WGMMA(N, COUNT, X0, X1 ", " X2, ", 0, 0")                                             \
                 : SUMS_##COUNT(0) : "r"(int(keep)), "l"(a), "l"(b));                                  \
  }                                                                                                    \
  template <int TRANSPOSE_B = 0>                                                                       \
  DEVICE void wgmma(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool keep) {                          \
    asm volatile(WGMMA(N, COUNT, X0, "{" X1 ", " X2 ", " X3 ", " X4 "}, " X5, ", " X6)                 \
                 : SUMS_##COUNT(0)                                                                     \
                 : "r"(int(keep)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TRANSPOSE_B)); \
  }

DEFINE_WGMMA(8, 4, "%4", "%5", "%6", "%7", "%8", "%9", "%10")
DEFINE_WGMMA(16, 8, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
DEFINE_WGMMA(32, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
DEFINE_WGMMA(64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
DEFINE_WGMMA(80, 40, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
DEFINE_WGMMA(128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
DEFINE_WGMMA(192, 96, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
DEFINE_WGMMA(256, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
