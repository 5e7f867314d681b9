// The kernels of one stream run one after another, so they can share a counter that each leaves at
// 0. That saves a launch to clear it.
#include <map>
#include <mutex>
#include <utility>

#include "cuda/runtime/queue.h"

namespace attnkit::gpu {
namespace {

constexpr int kMostStreams = 1024;

__device__ int counters[kMostStreams];

/// Null once all are taken. A stream's id is never used again in the process.
int* counter_of(unsigned long long stream_id, int device) {
  static std::mutex mutex;
  static std::map<std::pair<int, unsigned long long>, int*> taken;
  const std::scoped_lock lock(mutex);
  if (const auto found = taken.find({device, stream_id}); found != taken.end()) {
    return found->second;
  }
  if (taken.size() == kMostStreams) return nullptr;
  void* first = nullptr;
  check(cudaGetSymbolAddress(&first, counters), "finding the streams' counters");
  int* counter = static_cast<int*>(first) + taken.size();
  return taken[{device, stream_id}] = counter;
}

}  // namespace

int* Queue::counter() {
  // A graph may be replayed on any stream.
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(stream(), &capture), "querying the stream");
  if (capture == cudaStreamCaptureStatusNone) {
    unsigned long long id = 0;
    check(cudaStreamGetId(stream(), &id), "querying the stream");
    if (int* own = counter_of(id, device_.index)) return own;
  }
  return zeroed_scratch<int>(1);
}

}  // namespace attnkit::gpu
