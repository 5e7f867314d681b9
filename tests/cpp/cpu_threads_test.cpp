#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <future>

#include "cpu/schedule.h"
#include "cpu_trial.h"

namespace attnkit::testing {
namespace {

Trial one_head(int q_len, int k_len) {
  Trial trial({.q_len = q_len, .k_len = k_len, .heads = 1, .kv_heads = 1, .dim = 72, .v_dim = 40});
  trial.options.causal = q_len <= k_len;
  return trial;
}

TEST(CpuThreads, OneHeadIsRightHoweverItIsCut) {
  for (const int count : {1, 2, 7, 16}) {
    const ThreadCount threads(count);
    for (const auto& [q_len, k_len] : {std::pair{450, 450}, {3, 4000}, {2000, 40}}) {
      SCOPED_TRACE(std::to_string(count) + " threads, " + std::to_string(q_len) + " queries");
      Trial trial = one_head(q_len, k_len);
      trial.add_sinks();
      trial.check();
    }
  }
}

TEST(CpuThreads, OneHeadMakesATaskForEveryWorker) {
  for (const auto& [q_len, k_len] : {std::pair{2048, 2048}, {1, 8192}, {8192, 8}}) {
    const std::vector<cpu::Unit> units{
        {.sequence = {0, 0, q_len, 0, k_len}, .keys_in_band = k_len, .multiply_adds = 1}};
    const cpu::ForwardSchedule forward =
        cpu::schedule_forward(units, 1, 8, 16, cpu::Splitting::kByTotalWork);
    EXPECT_GE(std::ssize(forward.tasks), 16);
    EXPECT_GE(std::ssize(cpu::schedule_backward(units, /*may_cut_rows=*/true, 16)), 16);
  }
}

TEST(CpuThreads, UnevenPackedSequences) {
  const ThreadCount threads(8);
  Trial trial({.q_len = 600, .k_len = 600, .heads = 2, .kv_heads = 1, .dim = 64, .packed = true});
  trial.pack({0, 10, 500, 501, 590}, {0, 10, 500, 501, 590});
  trial.check();
  Trial few_queries(
      {.q_len = 5, .k_len = 3000, .heads = 4, .kv_heads = 1, .dim = 128, .packed = true});
  few_queries.pack({0, 1, 4}, {0, 2900, 2990});
  few_queries.check();
}

TEST(CpuThreads, EveryRunHasTheSameBits) {
  const ThreadCount threads(6);
  Trial trial = one_head(400, 400);
  trial.add_bias({1, 1, 1, 400});
  const Outcome first = trial.run();
  for (int run = 0; run < 10; ++run) EXPECT_TRUE(trial.run() == first);
}

TEST(CpuThreads, CallersShareThePool) {
  const ThreadCount threads(3);
  const Trial trial = one_head(300, 300);
  const Outcome expected = trial.run();
  std::vector<std::future<Outcome>> calls(8);
  for (auto& call : calls) call = std::async(std::launch::async, [&] { return trial.run(); });
  for (auto& call : calls) EXPECT_TRUE(call.get() == expected);
}

TEST(CpuThreads, AForkedChildGetsItsOwnPool) {
  const ThreadCount threads(3);
  const Trial trial = one_head(300, 300);
  const Outcome expected = trial.run();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(trial.run() == expected ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(CpuThreads, ALentPoolMayRunTasksInTurn) {
  struct SerialPool final : ThreadPool {
    int most_tasks = 0;

    [[nodiscard]] int size() const override { return 5; }
    void run(int count, const std::function<void(int)>& task) override {
      most_tasks = std::max(most_tasks, count);
      while (count > 0) task(--count);
    }
  } pool;
  Context context;
  context.threads = &pool;
  const Trial trial = one_head(400, 400);
  const Outcome outcome = trial.run(context);
  EXPECT_EQ(pool.most_tasks, 5);
  const ThreadCount threads(5);
  EXPECT_TRUE(outcome == trial.run());
}

}  // namespace
}  // namespace attnkit::testing
