// The kernels of one stream run one after another, so they can share counters that each leaves at
// 0. That saves a launch to clear them. A graph may be replayed on any stream, so each stream of
// each capture has its own.
#include <cstdint>
#include <map>
#include <mutex>
#include <tuple>

#include "cuda/runtime/queue.h"

namespace attnkit::gpu {
namespace {

constexpr int kSets = 2048, kCountersPerSet = 288;

__device__ int all_counters[kSets][kCountersPerSet];

/// The device, whether there is a capture, its id, and the stream. No id is used twice in a
/// process.
using Owner = std::tuple<int, bool, unsigned long long, std::uintptr_t>;

Owner owner_of(cudaStream_t stream, int device) {
  cudaStreamCaptureStatus capture{};
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream, &capture, &id), "querying the stream");
  if (capture != cudaStreamCaptureStatusNone) {
    return {device, true, id, reinterpret_cast<std::uintptr_t>(stream)};
  }
  check(cudaStreamGetId(stream, &id), "querying the stream");
  return {device, false, id, 0};
}

/// Null once all are taken.
int* counters_of(const Owner& owner) {
  static std::mutex mutex;
  static std::map<Owner, int*> taken;
  const std::scoped_lock lock(mutex);
  if (const auto found = taken.find(owner); found != taken.end()) return found->second;
  if (taken.size() == kSets) return nullptr;
  void* first = nullptr;
  check(cudaGetSymbolAddress(&first, all_counters), "finding the streams' counters");
  int* counters = static_cast<int*>(first) + taken.size() * kCountersPerSet;
  return taken[owner] = counters;
}

}  // namespace

int* Queue::counters(int count) {
  int* own = count <= kCountersPerSet ? counters_of(owner_of(stream(), device_.index)) : nullptr;
  return own != nullptr ? own : zeroed_scratch<int>(count);
}

}  // namespace attnkit::gpu
