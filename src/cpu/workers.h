// The threads of one parallel loop.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "attnkit/context.h"

namespace attnkit::cpu {

class Workers {
 public:
  /// Takes no more threads than `multiply_adds` of work can repay the waking of.
  Workers(const Context& context, double multiply_adds);

  /// For work that only reads and writes so many elements.
  static Workers for_elements(const Context& context, std::int64_t elements);

  [[nodiscard]] int count() const { return count_; }

  /// One `State` for each worker of a loop of `tasks`, built here so that a failure can throw.
  template <class State, class... Arguments>
  [[nodiscard]] std::vector<State> make_team(std::int64_t tasks,
                                             const Arguments&... arguments) const {
    std::vector<State> team;
    team.reserve(count_for(tasks));
    while (std::ssize(team) < count_for(tasks)) team.emplace_back(arguments...);
    return team;
  }

  /// Hands out [0, tasks) in order to whichever worker is free. `run(worker, task)` must not throw.
  template <class Run>
  void for_each(std::int64_t tasks, const Run& run) const {
    // A std::function that holds a reference never allocates.
    hand_out(tasks, std::cref(run));
  }

 private:
  void hand_out(std::int64_t tasks, const std::function<void(int, std::int64_t)>& run) const;
  [[nodiscard]] int count_for(std::int64_t tasks) const;

  ThreadPool* pool_;
  int count_;
};

/// While one lives, this thread's subnormal results become zero. A state that decays makes many
/// of them, and each can cost an x86 core over a hundred cycles.
class FlushSubnormals {
 public:
  explicit FlushSubnormals(bool wanted = true);
  ~FlushSubnormals();
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  [[maybe_unused]] unsigned saved_mode_ = 0;
};

}  // namespace attnkit::cpu
