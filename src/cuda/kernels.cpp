#include "cuda/kernels.h"

#include <array>

#include "core/checks.h"
#include "cuda/kernel_notes.h"
#include "cuda/kernel_rules.h"
#include "cuda/linear/attention.h"
#include "cuda/ops/arrays.h"
#include "cuda/portable/attention/kernels.h"
#include "cuda/portable/cache/kernels.h"
#include "cuda/portable/general/attention.h"
#include "cuda/portable/general/tuning.h"
#include "cuda/portable/linear/kernels.h"
#include "cuda/sm90/gather/kernels.h"
#include "cuda/top_keys/kernels.h"

namespace attnkit::gpu {
namespace {

template <DecodePlanner kPlanner>
void few_queries(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  decode_with(kPlanner, problem, arrays, queue);
}

constexpr auto kKernels =
    std::to_array<Kernel>({
        {.name = "sm90 gather",
         .launch = sm90::gather_forward,
         .head_dims = kGatheredDims,
         .takes = kWide,
         .only_for = kFewSelected,
         .describe = gathered_tiles,
         .widths = wide_widths,
         .unaligned = kCopied},
        {.name = "sm80 gather",
         .launch = portable::gather_forward,
         .head_dims = kGatheredDims,
         .takes = kWide & ~kUnaligned,
         .only_for = kVeryFewSelected,
         .describe = portable_gather,
         .widths = portable_gather_widths,
         .needs_16_bits = true},
        {.name = "general gather",
         .launch = general::gather_forward,
         .head_dims = kAnyDims,
         .takes = kAttention,
         .only_for = kVeryFewSelected,
         .describe = gathered_rows},
        {.name = "sm90 latent decode",
         .launch = few_queries<sm90::plan_wide_decode>,
         .head_dims = kWideDims,
         .takes = kWide & kSplitKv,
         .only_for = {"up to 64 queries over one head of keys that start with their values",
                      [](const Call& of) { return is_wide_step(of) && holds_latents(of); }},
         .describe = split_forward,
         .widths = wide_widths,
         .unaligned = kCopied},
        {.name = "sm90 wide decode",
         .launch = few_queries<sm90::plan_wide_decode>,
         .head_dims = kWideDims,
         .takes = kWide & kSplitKv,
         .only_for = {"up to 64 queries", is_wide_step},
         .describe = split_forward,
         .widths = wide_widths,
         .unaligned = kCopied},
        {.name = "sm90 wide",
         .launch = sm90::wide_forward,
         .head_dims = kWideDims,
         .takes = kWide,
         .describe = [](const Call&) { return in_tiles(sm90::kWideRows, sm90::kWideRows); },
         .widths = wide_widths,
         .unaligned = kCopied},
        {.name = "sm90 prefill",
         .launch = few_queries<sm90::plan_prefill>,
         .head_dims = kTiledDims,
         .takes = kSplitKv,
         .only_for = {"over 64 rows for a KV head, and few queries or few tiles over many keys",
                      [](const Call& of) {
                        return has_many_rows(of) && (has_few_queries(of) || has_few_tiles(of));
                      }},
         .describe = packed_and_split,
         .widths = sm90_prefill_widths,
         .unaligned = kCopied},
        {.name = "sm90 decode",
         .launch = few_queries<sm90::plan_decode>,
         .head_dims = kTiledDims,
         .takes = kSplitKv,
         .only_for = kFewQueries,
         .describe = split_forward,
         .widths = sm90_decode_widths,
         .unaligned = kCopied},
        {.name = "sm90",
         .launch = sm90::forward,
         .head_dims = kTiledDims,
         .takes = kAttention,
         .describe = sm90_tiles,
         .widths = sm90_widths,
         .unaligned = kCopied},
        {.name = "sm80 gather",
         .launch = portable::gather_forward,
         .head_dims = kGatheredDims,
         .takes = kWide & ~kUnaligned,
         .only_for = kFewSelectedForSm80,
         .describe = portable_gather,
         .widths = portable_gather_widths,
         .needs_16_bits = true},
        {.name = "sm80 decode",
         .launch = few_queries<portable::plan_decode>,
         .head_dims = kGatheredDims,
         .takes = kSplitKv & ~kUnaligned,
         .only_for = kFewQueries,
         .describe = split_forward,
         .widths = portable_decode_widths,
         .needs_16_bits = true},
        {.name = "general decode",
         .launch = few_queries<general::plan_decode>,
         .head_dims = kAnyDims,
         .takes = kSplitKv,
         .only_for = kFewQueries,
         .describe = split_forward,
         .unaligned = kByElement},
        {.name = "sm80",
         .launch = portable::forward,
         .head_dims = kTiledDims,
         .takes = kAttention & ~kUnaligned,
         .only_for = kPlainIfFp32,
         .describe = portable_tiles,
         .widths = portable_widths},
        {.name = "general",
         .launch = general::forward,
         .head_dims = kAnyDims,
         .takes = kAttention,
         .describe = [](const Call&) { return in_tiles(general::kTileRows, general::kTileRows); },
         .unaligned = kByElement},

        {.name = "sm90 gather",
         .launch = sm90::gather_backward,
         .head_dims = kGatheredDims,
         .takes = kWide,
         .only_for = kFewerSelected,
         .describe = scattered},
        {.name = "general gather",
         .launch = general::gather_backward,
         .head_dims = kAnyDims,
         .takes = kAttention,
         .only_for = kVeryFewSelected,
         .describe = scattered},
        {.name = "sm90 wide",
         .launch = sm90::wide_backward,
         .head_dims = kWideDims,
         .takes = kWide,
         .describe = [](const Call&) { return text("in three passes"); }},
        {.name = "sm90",
         .launch = sm90::backward,
         .head_dims = kTiledDims,
         .takes = kAttention,
         .describe = sm90_backward,
.can_overwrite_keys = true},
        {.name = "sm80",
         .launch = portable::backward,
         .head_dims = kTiledDims,
         .takes = kAttention & ~kUnaligned,
         .only_for = kPlainIfFp32,
         .describe = portable_backward},
        {.name = "general",
         .launch = general::backward,
         .head_dims = kAnyDims,
         .takes = kAttention,
         .describe = [](const Call&) { return text("with a pass for each gradient"); }},

        {.name = "sm90 latent decode",
         .launch = sm90::plan_wide_decode,
         .head_dims = kWideDims,
         .takes = kWideCache,
         .only_for = {"one head of keys that start with their values", holds_latents},
         .describe = split_wide_cache,
         .widths = wide_widths,
         .unaligned = kCopied},
        {.name = "sm90 wide decode",
         .launch = sm90::plan_wide_decode,
         .head_dims = kWideDims,
         .takes = kWideCache,
         .describe = split_wide_cache,
         .widths = wide_widths,
         .unaligned = kCopied},
        {.name = "sm90 prefill",
         .launch = sm90::plan_prefill,
         .head_dims = kTiledDims,
         .takes = kCache & ~named({"batch invariance"}),
         .only_for = kManyRows,
         .describe = packed_and_split,
         .widths = sm90_prefill_widths,
         .unaligned = kCopied},
        {.name = "sm90 decode and prefill",
         .launch = sm90::plan_decode_then_prefill,
         .head_dims = kTiledDims,
         .takes = kCache,
         .only_for = {"batch-invariant calls with over 4 tokens and over 64 rows for a KV head",
                      [](const Call& of) {
                        return of.cached->batch_invariant &&
                               of.problem.q_len() > sm90::most_invariant_decoded_tokens(of.problem);
                      }},
         .describe =
             [](const Call& of) {
               return text("for short sequences ", split_cache(of), "; for the others a ",
                           packed_tiles(of));
             },
         .widths = sm90_prefill_widths,
         .unaligned = kCopied},
        {.name = "sm90 decode",
         .launch = sm90::plan_decode,
         .head_dims = kTiledDims,
         .takes = kCache,
         .describe = split_cache,
         .widths = sm90_decode_widths,
         .unaligned = kCopied},
        {.name = "sm80 prefill",
         .launch = portable::plan_prefill,
         .head_dims = kTiledDims,
         .takes = kCache & ~named({"batch invariance", "planned mask", "unaligned rows"}),
         .only_for = kManyRows,
         .describe = portable_prefill,
         .widths = portable_decode_widths,
         .needs_16_bits = true},
        {.name = "sm80 decode",
         .launch = portable::plan_decode,
         .head_dims = kGatheredDims,
         .takes = kCache & ~kUnaligned,
         .describe = split_cache,
         .widths = portable_decode_widths,
         .needs_16_bits = true},
        {.name = "general decode",
         .launch = general::plan_decode,
         .head_dims = kAnyDims,
         .takes = kCache,
         .describe = split_cache,
         .unaligned = kByElement},

        {.name = "sm90 gather",
         .launch = sm90::gather_from_cache,
         .head_dims = kGatheredDims,
         .takes = kWideCache,
         .only_for = {"caches with aligned rows, laid out alike", [](const Call& of) { return has_aligned_rows(of.k()) && has_aligned_rows(of.v()) && has_numbered_rows(of); }},
         .describe = gathered_tiles,
         .widths = wide_widths,
         .unaligned = kCopied},
        {.name = "sm80 gather",
         .launch = portable::gather_from_cache,
         .head_dims = kGatheredDims,
         .takes = kWideCache & ~kUnaligned,
         .describe = portable_gather,
         .widths = portable_gather_widths,
         .needs_16_bits = true},
        {.name = "general gather",
         .launch = general::gather_from_cache,
         .head_dims = kAnyDims,
         .takes = kCache,
         .describe = gathered_rows},

        {.name = "general",
         .launch = general::latent_forward,
         .head_dims = kAnyDims,
         .takes = kLayouts | named({"planned mask", "deterministic"}),
 .only_for = {"no selection so sparse that it must be gathered", [](const Call& of) { return !is_too_sparse_for_tiles(of.problem); }},
         .describe =
             [](const Call&) {
               return text("absorbed latent attention in one launch, with fp32 arithmetic");
             }},

        {.name = "sm90",
         .launch = sm90::linear_scanner,
         .head_dims = kScanDims,
         .takes = kLayouts,
         .describe = describe_chunked_scan,
         .widths =
             [](const Call& of) { return Widths{round_up(of.problem.qk_dim(), 64), round_up(of.problem.v_dim(), 64)};
             },
         .unaligned = kCopied},
        {.name = "sm80",
         .launch = portable::linear_scanner,
         .head_dims = {"head dims up to 256 for q and k",
                       [](const Call& of) { return of.problem.qk_dim() <= portable::kWidestScanDim && kAnyDims.holds(of); }},
         .takes = kLayouts,
         .describe = portable_scan,
         .widths = [](const Call& of) { return Widths{portable::padded_dim(of.problem.qk_dim()), round_up(of.problem.v_dim(), 64)}; }},
        {.name = "general",
         .launch = +[](const LinearProblem&) { return linear::kRecurrence; },
         .head_dims = kAnyDims,
         .takes = kLayouts,
         .describe = [](const Call&) { return text("a scan token by token, in fp32"); }},
        {.name = "general", .launch = linear::step, .head_dims = kAnyDims, .takes = kLayouts},

        {.name = "sm90",
         .launch = sm90::top_keys,
         .head_dims = {"head dims up to 128 that are multiples of 8",
                       [](const Call& of) {
                         const int dim = of.problem.qk_dim();
                         return dim <= sm90::kIndexerDim && dim % 8 == 0;
                       }},
         .takes = kLayouts,
         .only_for = {"up to 128 heads",
                      [](const Call& of) { return of.problem.heads() <= sm90::kMostIndexerHeads; }},
         .describe = [](const Call& of) { return sm90::describe_top_keys(of.problem); },
         .unaligned = kCopied},
        {.name = "general",
         .launch = general::top_keys,
         .head_dims = kAnyDims,
         .takes = kLayouts,
         .describe = [](const Call&) { return text("scores by mma.sync, then radix selection"); },
         .unaligned = kByElement},
    });

/// A kernel that the build leaves out keeps only its name and operation, for `explain`.
constexpr auto kBuiltKernels = [] {
  auto all = kKernels;
  for (Kernel& kernel : all) {
    if (ATTNKIT_WITH_HOPPER || !kernel.is_for_hopper()) continue;
    std::visit([](auto& launch) { launch = nullptr; }, kernel.launch);
    kernel = {.name = kernel.name, .launch = kernel.launch, .head_dims = {}};
  }
  return all;
}();

}  // namespace

std::span<const Rule> options() { return kOptions; }
std::span<const Kernel> kernels() { return kBuiltKernels; }

}  // namespace attnkit::gpu
