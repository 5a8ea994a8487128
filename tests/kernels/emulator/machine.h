// Enough of a GPU to run the CUDA sources on a CPU. Each thread is a fibre, and warps run in a shuffled order.
// Shared memory starts as NaN, and a cluster in which no thread can move is reported as a deadlock.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__
#define __shared__ static
#ifndef CLUSTER
#define CLUSTER 1
#endif

using std::max;
using std::min;

struct Index {
  unsigned x;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace machine {

using Work = std::vector<std::function<void()>>;

// Asynchronous work takes effect as late as the hardware allows: when a wait demands it.
struct Queue {
  Work open;
  std::deque<Work> committed;

  void commit() { committed.push_back(std::exchange(open, {})); }
  void wait(size_t pending) {
    for (; committed.size() > pending; committed.pop_front()) {
      for (auto& work : committed.front()) work();
    }
  }
};

struct Meeting {
  int arrived = 0, round = 0;
};

struct Warp {
  Meeting meeting;
  unsigned char offers[2][32][32];
};

struct Block {
  alignas(1024) unsigned char shared[232448];
  Meeting barriers[16];
  Warp warps[32];
};

struct Fibre {
  ucontext_t context;
  int rank, thread;
  bool done;
  std::function<bool()> ready;
  Queue copies, stores, products;
};

static Block blocks[CLUSTER];
static Meeting cluster_meeting;
static Fibre* current;
static ucontext_t scheduler;
static std::function<void()> body;
static const char* failure;

inline Block& block() { return blocks[current->rank]; }

inline void wait_until(std::function<bool()> ready) {
  if (ready()) return;
  current->ready = std::move(ready);
  swapcontext(&current->context, &scheduler);
}

inline void require(bool condition, const char* message) {
  if (condition) return;
  failure = message;
  wait_until([] { return false; });
}

inline void meet(Meeting& meeting, int parties, bool wait = true) {
  const int round = meeting.round;
  if (++meeting.arrived == parties) meeting.arrived = 0, ++meeting.round;
  if (wait) wait_until([&meeting, round] { return meeting.round != round; });
}

// Every lane offers a value, and gets a function from a lane to its offer.
template <class Value>
auto exchange(const Value& value) {
  Warp& warp = block().warps[current->thread / 32];
  auto& offers = warp.offers[warp.meeting.round % 2];
  static_assert(sizeof value <= sizeof offers[0]);
  memcpy(offers[current->thread % 32], &value, sizeof value);
  meet(warp.meeting, 32);
  return [&offers](int lane) {
    Value offer;
    memcpy(&offer, offers[lane], sizeof offer);
    return offer;
  };
}

inline void start() {
  body();
  require(current->stores.committed.empty(), "a thread ended while TMA still read its shared memory");
  current->done = true;
}

inline const char* run(int grid, int threads, std::function<void()> kernel) {
  constexpr size_t STACK = 64 << 10;
  const int count = CLUSTER * threads;
  const std::unique_ptr<char[]> stacks(new char[count * STACK]);
  std::mt19937 random(grid);
  std::vector<int> warps(count / 32);
  for (size_t i = 0; i < warps.size(); ++i) warps[i] = i;
  body = kernel, failure = nullptr, gridDim.x = grid, blockDim.x = threads;
  if (grid % CLUSTER) return "the grid is not made of whole clusters";

  for (int first = 0; first < grid; first += CLUSTER) {
    cluster_meeting = {};
    for (Block& block : blocks) {
      memset(block.shared, 0xff, SHARED_BYTES);
      for (Meeting& barrier : block.barriers) barrier = {};
      for (Warp& warp : block.warps) warp.meeting = {};
    }
    std::vector<Fibre> fibres(count);
    for (int i = 0; i < count; ++i) {
      Fibre& fibre = fibres[i];
      fibre.rank = i / threads, fibre.thread = i % threads;
      getcontext(&fibre.context);
      fibre.context.uc_stack = {&stacks[i * STACK], 0, STACK};
      fibre.context.uc_link = &scheduler;
      makecontext(&fibre.context, start, 0);
    }
    for (int left = count; left > 0;) {
      bool moved = false;
      std::shuffle(warps.begin(), warps.end(), random);
      for (int warp : warps) {
        // A warp runs on until it waits for another, so it gets as far ahead as its barriers let it.
        for (int lane = 0, idle = 0; idle < 32; lane = (lane + 1) % 32, ++idle) {
          current = &fibres[32 * warp + lane];
          if (current->done || (current->ready && !current->ready())) continue;
          threadIdx.x = current->thread, blockIdx.x = first + current->rank;
          swapcontext(&scheduler, &current->context);
          if (failure) return failure;
          moved = true, idle = -1, left -= current->done;
        }
      }
      if (!moved) return "deadlock";
    }
  }
  return nullptr;
}

template <class... Args, size_t... I>
void call(void (*kernel)(Args...), void** args, std::index_sequence<I...>) {
  const auto read = [](auto value, void* source) { return memcpy(&value, source, sizeof value), value; };
  kernel(read(Args{}, args[I])...);
}

template <class... Args>
const char* launch(void (*kernel)(Args...), int grid, int threads, int count, void** args) {
  if (count != sizeof...(Args)) return "wrong number of arguments";
  return run(grid, threads, [=] { call(kernel, args, std::index_sequence_for<Args...>()); });
}

}  // namespace machine

inline void __syncthreads() { machine::meet(machine::block().barriers[0], blockDim.x); }
inline void __syncwarp() { machine::exchange(0); }

template <class Value>
Value __shfl_sync(unsigned, Value value, int lane, int width = 32) {
  return machine::exchange(value)(threadIdx.x % 32 / width * width + lane % width);
}
template <class Value>
Value __shfl_xor_sync(unsigned, Value value, int bits) { return __shfl_sync(0, value, threadIdx.x ^ bits); }
template <class Value>
Value __shfl_up_sync(unsigned, Value value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(0, value, lane < distance ? lane : lane - distance);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto of = machine::exchange(vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(of(lane)) << lane;
  return votes;
}

inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const auto of = machine::exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = max(value, of(lane));
  return value;
}

inline bool __any_sync(unsigned, bool vote) { return __ballot_sync(0, vote); }
inline unsigned atomicAdd(unsigned* address, unsigned value) { return std::exchange(*address, *address + value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fdividef(float a, float b) { return a / b; }
#define __log2f log2f
