// How many threads this process should keep busy.
#pragma once

#include <filesystem>
#include <optional>

namespace attnkit::cpu {

/// The tightest CPU quota of this process's cgroups and their ancestors, in cores rounded up.
/// `root` holds `proc` and `sys`.
std::optional<int> quota_in_cores(const std::filesystem::path& root);

/// `OMP_NUM_THREADS` if it is set, or else the cores that the affinity mask and the quota allow.
int default_thread_count(const std::filesystem::path& root = "/");

}  // namespace attnkit::cpu
