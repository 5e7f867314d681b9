#include "cpu/cores.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

namespace attnkit::cpu {
namespace {

using std::filesystem::path;

int cores_in_affinity_mask() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

/// A group without a quota says "max" in version 2 of cgroups, and -1 in version 1.
std::optional<int> quota_of_group(const path& group) {
  double quota = 0, period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min(std::ceil(quota / period), 1e9));
}

}  // namespace

std::optional<int> quota_in_cores(const path& root) {
  std::optional<int> tightest;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, name; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, name);) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // A container may have its own group mounted in place of the whole tree, so the top counts too.
    path group = root / "sys/fs/cgroup" / (is_version_2 ? "" : "cpu");
    for (const path& part : path(name)) {
      const std::optional<int> cores = quota_of_group(group /= part.relative_path());
      if (cores) tightest = std::min(*cores, tightest.value_or(*cores));
    }
  }
  return tightest;
}

int default_thread_count(const path& root) {
  // As in OpenMP, a list's first entry is for the outermost level, and a bad value is passed over.
  if (const char* setting = std::getenv("OMP_NUM_THREADS")) {
    if (int count = 0; std::istringstream(setting) >> count && count > 0) return count;
  }
  const int cores = cores_in_affinity_mask();
  return std::min(cores, quota_in_cores(root).value_or(cores));
}

}  // namespace attnkit::cpu
