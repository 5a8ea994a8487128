// The twin of runtime/include/ptx_grouped.cuh.
#pragma once
#include "ptx_hopper.cuh"

inline void copy_word_async(void* shared, const void* global) {
  machine::require((shared_address(shared) | u64(global)) % 4 == 0, "a misaligned cp.async");
  machine::current->copies.open.push_back([=] { memcpy(shared, global, 4); });
}

inline void arrive_after_copies(Barrier& barrier) {
  copy_commit();
  copy_wait<0>();
  barrier.arrive();
}

inline void store_transposed(void* row, const u32 (&fragment)[4]) {
  const auto of = machine::exchange(Fragment{fragment[0], fragment[1], fragment[2], fragment[3]});
  const int matrix = lane_index() / 8, column = lane_index() % 8;
  for (int i = 0; i < 8; ++i) static_cast<u16*>(row)[i] = of(4 * i + column / 2).words[matrix] >> column % 2 * 16;
}

template <int WIDTH, int SUMS, class Left>
void wgmma_first(float (&d)[SUMS], const Left& a, u64 b, bool keep) {
  wgmma(reinterpret_cast<float(&)[WIDTH / 2]>(d), a, b, keep);
}
