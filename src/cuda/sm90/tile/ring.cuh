// Pipelines: rings of shared-memory stages that a producer fills and consumers drain, guarded by a
// full and an empty mbarrier each.
// Whole warps call everything here, and a warp arrives once unless it says otherwise.
#pragma once

#include "cuda/sm90/tile/shared_tile.cuh"

namespace attnkit::gpu::sm90 {

/// Racecheck does not see that a warp's leader arrives for the other lanes too. A build for it lets
/// each lane arrive.
#ifdef ATTNKIT_RACECHECK
inline constexpr bool kForRacecheck = true;
#else
inline constexpr bool kForRacecheck = false;
#endif

/// True in one lane of the warp, always the same one.
ATTNKIT_DEVICE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Makes this thread's writes to shared memory visible to the tensor cores and TMA.
ATTNKIT_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Debug builds turn a deadlock into an error.
template <class Done>
ATTNKIT_DEVICE void spin_until(Done done) {
#ifdef ATTNKIT_TRAP_DEADLOCKS
  constexpr long long kPatienceInCycles = 4'000'000'000;
  for (const long long start = clock64(); !done();) {
    // A trap instruction would make ptxas ignore setmaxnreg, and debug a different kernel.
    if (clock64() - start > kPatienceInCycles) asm volatile("st.global.u32 [%0], 0;" ::"l"(0LL));
  }
#else
  while (!done()) {
  }
#endif
}

class Mbarrier {
 public:
  ATTNKIT_DEVICE void init(int warps) {
    const int arrivals = kForRacecheck ? warps * kWarpSize : warps;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  ATTNKIT_DEVICE void arrive() {
    __syncwarp();
    if (kForRacecheck || elect_one()) arrive_alone();
  }

  ATTNKIT_DEVICE void arrive_alone() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// Arrives at this barrier in each block of the cluster.
  ATTNKIT_DEVICE void arrive_in_cluster(int blocks) {
    const auto arrive_in = [&](int block) {
      asm volatile(
          "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
          "  mbarrier.arrive.shared::cluster.b64 _, [there]; }"
          :
          : "r"(address()), "r"(block)
          : "memory");
    };
    __syncwarp();
    if constexpr (kForRacecheck) {
      for (int block = 0; block < blocks; ++block) arrive_in(block);
    } else if (lane_index() < blocks) {
      arrive_in(lane_index());
    }
  }

  /// The leader's arrival, which also holds the phase open until `bytes` have been copied.
  ATTNKIT_DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// The same without an arrival.
  ATTNKIT_DEVICE void expect_tx(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Holds the phase open until the cp.async copies that this thread has started are complete.
  ATTNKIT_DEVICE void hold_until_copied() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  ATTNKIT_DEVICE void wait(std::uint32_t parity) const {
    spin_until([&] { return try_wait(parity); });
  }

  /// Unlike `wait`, this never suspends the warp.
  ATTNKIT_DEVICE bool test_wait(std::uint32_t parity) const {
    int passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.b32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(address()), "r"(parity)
        : "memory");
    return passed != 0;
  }

  ATTNKIT_DEVICE std::uint32_t address() const { return shared_address(&state_); }

 private:
  ATTNKIT_DEVICE bool try_wait(std::uint32_t parity) const {
    int passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.b32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(address()), "r"(parity)
        : "memory");
    return passed != 0;
  }

  std::uint64_t state_;
};

/// Where the copies complete that one warp wants to change before anyone reads them.
class Landing {
 public:
  ATTNKIT_DEVICE void init() {
    barrier.init(1);
    parity_ = 0;
  }

  ATTNKIT_DEVICE void await() {
    barrier.wait(parity_);
    __syncwarp();
    if (lane_index() == 0) parity_ ^= 1;
  }

  Mbarrier barrier;

 private:
  std::uint32_t parity_;  // here, as the warp has no register to spare
};

template <int kStages>
struct Ring {
  Mbarrier full[kStages], empty[kStages];

  ATTNKIT_DEVICE void init(int writers, int readers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(readers);
    }
  }
};

template <int kStages>
class RingCursor {
 public:
  ATTNKIT_DEVICE explicit RingCursor(Ring<kStages>& ring) : ring_(ring) {}

  ATTNKIT_DEVICE int stage() const { return kCountsLaps ? position_ % kStages : position_; }

  /// How many stages have gone by.
  ATTNKIT_DEVICE std::uint32_t count() const {
    static_assert(kCountsLaps);
    return position_;
  }

 protected:
  ATTNKIT_DEVICE std::uint32_t lap() const { return kCountsLaps ? position_ / kStages % 2 : lap_; }

  ATTNKIT_DEVICE void advance() {
    ++position_;
    if (!kCountsLaps && position_ == kStages) position_ = 0, lap_ ^= 1;
  }

  Ring<kStages>& ring_;

 private:
  /// Or else the position is the stage, which spares each look at a barrier a division.
  static constexpr bool kCountsLaps = (kStages & (kStages - 1)) == 0;

  std::uint32_t position_ = 0, lap_ = 0;
};

template <int kStages>
class RingReader : public RingCursor<kStages> {
 public:
  ATTNKIT_DEVICE explicit RingReader(Ring<kStages>& ring) : RingCursor<kStages>(ring) {}

  /// Waits for the next stage to be full and returns its index.
  ATTNKIT_DEVICE int acquire() {
    this->ring_.full[this->stage()].wait(this->lap());
    return this->stage();
  }

  /// Acquires the next stage if it is full already. Other work can hide the time that asking takes.
  ATTNKIT_DEVICE bool try_acquire() {
    return this->ring_.full[this->stage()].test_wait(this->lap());
  }

  ATTNKIT_DEVICE void release() {
    this->ring_.empty[this->stage()].arrive();
    this->advance();
  }

  /// For a reader that another waits for before it releases the stage.
  using RingCursor<kStages>::advance;

  /// For stages that the blocks of a cluster fill for each other.
  ATTNKIT_DEVICE void release_in_cluster(int blocks) {
    this->ring_.empty[this->stage()].arrive_in_cluster(blocks);
    this->advance();
  }
};

template <int kStages>
class RingWriter : public RingCursor<kStages> {
 public:
  ATTNKIT_DEVICE explicit RingWriter(Ring<kStages>& ring) : RingCursor<kStages>(ring) {}

  /// Waits for the next stage to be empty and returns its index.
  ATTNKIT_DEVICE int acquire() {
    this->ring_.empty[this->stage()].wait(this->lap() ^ 1);
    return this->stage();
  }

  /// As a reader's.
  ATTNKIT_DEVICE bool try_acquire() {
    return this->ring_.empty[this->stage()].test_wait(this->lap() ^ 1);
  }

  /// Copies into the acquired stage complete on this.
  ATTNKIT_DEVICE Mbarrier& barrier() const { return this->ring_.full[this->stage()]; }

  ATTNKIT_DEVICE void publish() {
    this->ring_.full[this->stage()].arrive();
    this->advance();
  }

  /// The stage is full once the cp.async copies that the warp has started are complete.
  ATTNKIT_DEVICE void publish_when_copied() {
    barrier().hold_until_copied();
    publish();
  }

  /// Fills the next stage from one lane: `start(stage, barrier)` writes what it likes and starts
  /// copies of `bytes` in all, which complete on `barrier`.
  template <class Start>
  ATTNKIT_DEVICE void fill(int bytes, Start start) {
    fill_for(barrier(), bytes, start);
  }

  /// The same with another barrier, for a stage that others go on to fill.
  template <class Start>
  ATTNKIT_DEVICE void fill_for(Mbarrier& done, int bytes, Start start) {
    start_copies(acquire(), bytes, start, done);
    this->advance();
  }

  /// The same, but if it `amends`, the warp waits for the copies and calls `amend(stage)`.
  template <class Start, class Amend>
  ATTNKIT_DEVICE void fill(int bytes, Start start, bool amends, Landing& landing, Amend amend) {
    const int stage = acquire();
    start_copies(stage, bytes, start, amends ? landing.barrier : barrier());
    if (amends) [[unlikely]] {
      landing.await();
      amend(stage);
      fence_proxy_async();
      barrier().arrive();
    }
    this->advance();
  }

 private:
  template <class Start>
  ATTNKIT_DEVICE static void start_copies(int stage, int bytes, Start start, Mbarrier& done) {
    __syncwarp();  // no lane may still be waiting when the stage comes round again
    if (elect_one()) {
      start(stage, done);
      done.arrive_expect_tx(bytes);
    } else if constexpr (kForRacecheck) {
      done.arrive_alone();
    }
  }
};

}  // namespace attnkit::gpu::sm90
