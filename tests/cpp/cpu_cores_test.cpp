#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string>

#include "cpu/cores.h"

namespace attnkit::cpu {
namespace {

/// Runs each test in a made-up file system, without OMP_NUM_THREADS.
class CpuCores : public ::testing::Test {
 protected:
  void SetUp() override { unsetenv("OMP_NUM_THREADS"); }
  void TearDown() override {
    unsetenv("OMP_NUM_THREADS");
    std::filesystem::remove_all(root_);
  }

  void write(const std::string& name, const std::string& content) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << content << '\n';
  }

  [[nodiscard]] std::optional<int> quota() const { return quota_in_cores(root_); }
  [[nodiscard]] int threads() const { return default_thread_count(root_); }

 private:
  std::filesystem::path root_ = ::testing::TempDir() + "attnkit_cores_" + std::to_string(getpid());
};

TEST_F(CpuCores, AQuotaRoundsUpToWholeCores) {
  EXPECT_EQ(quota(), std::nullopt);
  write("proc/self/cgroup", "0::/");
  for (const auto& [limit, cores] :
       {std::pair{"1000 100000", 1}, {"200000 100000", 2}, {"125000 50000", 3}}) {
    write("sys/fs/cgroup/cpu.max", limit);
    EXPECT_EQ(quota(), cores) << limit;
  }
  for (const char* none : {"max 100000", "", "100000 0"}) {
    write("sys/fs/cgroup/cpu.max", none);
    EXPECT_EQ(quota(), std::nullopt) << none;
  }
}

TEST_F(CpuCores, TheTightestAncestorCounts) {
  write("proc/self/cgroup", "0::/pods/pod:7/main");
  write("sys/fs/cgroup/pods/cpu.max", "900000 100000");
  write("sys/fs/cgroup/pods/other/cpu.max", "100000 100000");
  write("sys/fs/cgroup/pods/pod:7/cpu.max", "300000 100000");
  write("sys/fs/cgroup/pods/pod:7/main/cpu.max", "500000 100000");
  EXPECT_EQ(quota(), 3);
  write("sys/fs/cgroup/pods/pod:7/main/cpu.max", "200000 100000");
  EXPECT_EQ(quota(), 2);
}

TEST_F(CpuCores, Version1HasATreeForEachController) {
  write("proc/self/cgroup", "5:cpuset:/pinned\n4:cpu,cpuacct:/docker/abc\n0::/");
  const auto limit = [&](const std::string& group, const char* microseconds) {
    write("sys/fs/cgroup/cpu/" + group + "cpu.cfs_quota_us", microseconds);
    write("sys/fs/cgroup/cpu/" + group + "cpu.cfs_period_us", "100000");
  };
  limit("", "-1");
  limit("pinned/", "100000");
  EXPECT_EQ(quota(), std::nullopt);
  limit("", "600000");  // as a container sees its own group
  EXPECT_EQ(quota(), 6);
  limit("docker/abc/", "400000");
  EXPECT_EQ(quota(), 4);
}

TEST_F(CpuCores, AQuotaOnlyLowersTheCount) {
  const int cores = threads();
  write("proc/self/cgroup", "0::/");
  write("sys/fs/cgroup/cpu.max", "17592186044415 1000");
  EXPECT_EQ(threads(), cores);
  write("sys/fs/cgroup/cpu.max", "50000 100000");
  EXPECT_EQ(threads(), 1);
}

TEST_F(CpuCores, OmpNumThreadsDecidesIfItIsValid) {
  write("proc/self/cgroup", "0::/");
  write("sys/fs/cgroup/cpu.max", "100000 100000");
  for (const auto& [setting, count] : {std::pair{"7", 7},
                                       {" 3,2", 3},
                                       {"", 1},
                                       {"0", 1},
                                       {"-4", 1},
                                       {"many", 1},
                                       {"99999999999", 1}}) {
    setenv("OMP_NUM_THREADS", setting, 1);
    EXPECT_EQ(threads(), count) << setting;
  }
}

}  // namespace
}  // namespace attnkit::cpu
