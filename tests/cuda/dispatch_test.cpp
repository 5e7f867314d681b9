// The table of kernels and the choices made from it, on GPUs that need not be there.
#include "cuda/dispatch.h"

#include <gtest/gtest.h>

#include <array>
#include <fstream>
#include <sstream>
#include <string>

#include "attnkit/error.h"
#include "core/describe.h"

namespace attnkit::gpu {
namespace {

constexpr DeviceInfo kTuring{7, 5}, kAmpere{8, 0}, kHopper{9, 0}, kBlackwell{10, 0};

/// Its memory is never read.
TensorView tokens(int length, int dim, DType dtype = DType::kBFloat16, int heads = 4) {
  alignas(16) static char memory[16];
  return TensorView::contiguous(memory, dtype, {2, length, heads, dim});
}

AttentionProblem problem_of(int q_len, int dim, const AttentionOptions& options = {},
                            DType dtype = DType::kBFloat16) {
  const TensorView k = tokens(300, dim, dtype);
  return describe({tokens(q_len, dim, dtype), k, k}, options);
}

std::string names(const AttentionProblem& problem, const DeviceInfo& device) {
  return text(Dispatch::of<Forward>({problem}, device).choose().name, " / ",
              Dispatch::of<Backward>({problem}, device).choose().name);
}

std::string explanation(const AttentionProblem& problem, const DeviceInfo& device) {
  return Dispatch::of<Forward>({problem}, device).explain();
}

TEST(Dispatch, TakesTheFirstKernelThatSupportsACall) {
  EXPECT_EQ(names(problem_of(200, 128), kHopper), "sm90 / sm90");
  EXPECT_EQ(names(problem_of(200, 128, {.softcap = 5}), kHopper), "sm90 / sm90");
  EXPECT_EQ(names(problem_of(3, 128), kHopper), "sm90 decode / sm90");
  EXPECT_EQ(names(problem_of(3, 128, {.dropout_p = 0.1}), kHopper), "sm90 / sm90");
  EXPECT_EQ(names(problem_of(200, 100), kHopper), "general / general");
  for (const DeviceInfo& device : {kAmpere, kBlackwell}) {
    EXPECT_EQ(names(problem_of(200, 128), device), "sm80 / sm80");
    EXPECT_EQ(names(problem_of(3, 128), device), "sm80 decode / sm80");
    EXPECT_EQ(names(problem_of(200, 128, {.deterministic = true}), device), "sm80 / sm80");
    EXPECT_EQ(names(problem_of(200, 128, {.scale = -1}), device), "sm80 / sm80");
  }
}

TEST(Dispatch, KeepsBothPassesOfFp32InOneFamily) {
  constexpr DType kFloat = DType::kFloat32;
  EXPECT_EQ(names(problem_of(200, 100, {}, kFloat), kHopper), "sm80 / sm80");
  EXPECT_EQ(names(problem_of(3, 100, {}, kFloat), kHopper), "general decode / general");
  EXPECT_EQ(names(problem_of(200, 100, {.deterministic = true}, kFloat), kHopper),
            "general / general");
}

TEST(Dispatch, GivesTheReasonOfTheKernelThatCameClosest) {
  const TensorView k = tokens(300, 576, DType::kBFloat16, 1);
  TensorView v = k;
  v.shape[3] = 512;
  const AttentionInputs latents{tokens(2, 576), k, v};
  EXPECT_EQ(names(describe(latents, {}), kHopper), "sm90 latent decode / sm90 wide");
  EXPECT_EQ(explanation(describe(latents, {.softcap = 5}), kHopper),
            "sm80 decode: forward with split-KV over all blocks; not sm90, because it lacks "
            "softcap; the backward is general; not sm80, because it takes head dims up to 256 that "
            "are multiples of 16 bytes, but q has 576 and v has 512");
}

TEST(Dispatch, ExplainsEachFamilyThatItPassesOver) {
  const std::string answer =
      explanation(problem_of(200, 80, {.softcap = 5}, DType::kFloat32), kAmpere);
  EXPECT_EQ(
      answer,
      "general: forward in tiles of 64 x 64, backward with a pass for each gradient; not "
      "sm90, because it needs compute capability 9.0 (H100, H200), and this GPU has 8.0; not "
      "sm80, because it takes fp32 only with no modifier, and not if deterministic or decoded");
}

TEST(Dispatch, GathersASelectionOnlyWhereTilesWouldBeSlower) {
  alignas(16) static int indices[1];
  const auto selecting = [](int keys, int heads, DType dtype = DType::kBFloat16) {
    const TensorView k = tokens(keys, 256, dtype, 1);
    const Mask mask =
        Mask::selected(TensorView::contiguous(indices, DType::kInt32, {1, 1, 200, 100}));
    return describe(AttentionInputs{tokens(200, 256, dtype, heads), k, k}, {.mask = mask});
  };
  EXPECT_EQ(names(selecting(500, 8), kHopper), "sm90 / sm90");
  EXPECT_EQ(names(selecting(1000, 8), kHopper), "sm90 gather / sm90");
  EXPECT_EQ(names(selecting(2000, 8), kHopper), "sm90 gather / sm90 gather");
  EXPECT_EQ(names(selecting(500, 64), kHopper), "sm90 gather / sm90 gather");
  EXPECT_EQ(names(selecting(1000, 8), kAmpere), "sm80 / sm80");
  EXPECT_EQ(names(selecting(2000, 8), kAmpere), "sm80 gather / sm80");
  EXPECT_EQ(names(selecting(5000, 8), kAmpere), "sm80 gather / general gather");
  EXPECT_EQ(names(selecting(5000, 8, DType::kFloat32), kHopper), "general gather / general gather");
  EXPECT_EQ(
      explanation(selecting(1000, 8), kHopper),
      "sm90 gather: forward that gathers the keys of each query once for 8 of a tile's 64 rows, "
      "backward in two passes");
}

TEST(Dispatch, LetsNeighboursShareTheirKeysWhereQueriesAreMany) {
  alignas(16) static int indices[1];
  const auto shares = [](int queries, int heads, const std::string& how, const Mask& other = {}) {
    const TensorView k = tokens(100000, 256, DType::kBFloat16, 1);
    const Mask mask =
        Mask::selected(TensorView::contiguous(indices, DType::kInt32, {1, 1, queries, 100}));
    const AttentionInputs inputs{tokens(queries, 256, DType::kBFloat16, heads), k, k};
    const AttentionProblem problem =
        describe(inputs, {.mask = other.nodes().empty() ? mask : mask | other});
    return explanation(problem, kHopper).find("keys of " + how) != std::string::npos;
  };
  EXPECT_TRUE(shares(5000, 8, "8 queries once for 64"));
  EXPECT_TRUE(shares(5000, 12, "4 queries once for 48"));
  EXPECT_TRUE(shares(700, 8, "2 queries once for 16"));
  EXPECT_TRUE(shares(5000, 40, "each query once for 40"));
  EXPECT_TRUE(shares(5000, 8, "each query once for 8", Mask::window(9, 0)));
}

TEST(Dispatch, RefusesWhatNoKernelSupports) {
  EXPECT_THROW(names(problem_of(200, 128), kTuring), Unsupported);
  EXPECT_THROW(names(problem_of(200, 584), kHopper), Unsupported);
  EXPECT_THROW(names(problem_of(200, 128, {}, DType::kFloat64), kHopper), Unsupported);
}

TEST(Kernels, EachBackwardHasAForwardOfItsNameThatTakesAsMuch) {
  const AttentionProblem problem = problem_of(200, 128);
  for (const Kernel& kernel : kernels()) {
    if (!std::holds_alternative<Backward>(kernel.launch)) continue;
    const Kernel& forward = Dispatch::of<Forward>({problem}, kHopper).named(kernel.name);
    ASSERT_NE(&forward, kernels().data() + kernels().size()) << kernel.name;
    EXPECT_EQ(kernel.takes & ~forward.takes, 0U) << kernel.name;
  }
}

/// What its operation offers and it does not take.
std::string lacks_of(const Kernel& kernel) {
  Options offered = 0;
  for (const Kernel& other : kernels()) {
    if (other.launch.index() == kernel.launch.index()) offered |= other.takes;
  }
  std::string list;
  for (std::size_t at = 0; at < options().size(); ++at) {
    if (((offered & ~kernel.takes) >> at & 1) == 0) continue;
    list += text(list.empty() ? "" : ", ", options()[at].phrase);
  }
  return list;
}

TEST(Kernels, TheManualShowsTheTable) {
  constexpr std::array<const char*, std::variant_size_v<decltype(Kernel::launch)>> kOperations{
      "`attention`",
      "its backward",
      "`attention_with_cache`, `mla_decode`",
      "those with a selection",
      "fused `mla_attention`",
      "`linear_attention`, `delta_attention`",
      "their decoding",
      "`top_keys`"};
  std::string table = "| operation | kernel | takes | lacks |\n|---|---|---|---|\n";
  for (const Kernel& kernel : kernels()) {
    table += text("| ", kOperations.at(kernel.launch.index()), " | `", kernel.name, "` | ",
                  kernel.head_dims.phrase, kernel.only_for.phrase.empty() ? "" : "; ",
                  kernel.only_for.phrase, " | ", lacks_of(kernel), " |\n");
  }
  std::stringstream page;
  page << std::ifstream(ATTNKIT_DOCS "/limits.md").rdbuf();
  EXPECT_NE(page.str().find(table + "\n"), std::string::npos) << "Paste this in:\n" << table;
}

}  // namespace
}  // namespace attnkit::gpu
