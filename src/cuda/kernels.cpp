#include "cuda/kernels.h"

#include <array>

#include "core/checks.h"
#include "cuda/gather/choice.h"
#include "cuda/general/attention.h"
#include "cuda/general/tuning.h"
#include "cuda/linear/attention.h"
#include "cuda/ops/arrays.h"
#include "cuda/sm80/kernels.h"
#include "cuda/sm90/gather/kernels.h"
#include "cuda/top_keys/kernels.h"

namespace attnkit::gpu {
namespace {

constexpr auto kOptions = std::to_array<Rule>({
    {"planned mask", [](const Call& of) { return !of.problem.mask.empty(); }},
    {"packing", [](const Call& of) { return of.problem.packing.has_value(); }},
    {"sinks", [](const Call& of) { return of.problem.sinks.has_value(); }},
    {"softcap", [](const Call& of) { return of.problem.softcap != 0.0; }},
    {"ALiBi", [](const Call& of) { return of.problem.alibi_slopes.has_value(); }},
    {"bias", [](const Call& of) { return of.problem.bias.has_value(); }},
    {"dropout", [](const Call& of) { return of.problem.dropout.probability != 0.0; }},
    {"scale of 0 or less", [](const Call& of) { return of.problem.scale < kSmallestPlainScale; }},
    {"deterministic", [](const Call& of) { return of.problem.deterministic; }},
    {"appending", [](const Call& of) { return of.cached && of.cached->new_k; }},
    {"batch invariance", [](const Call& of) { return of.cached && of.cached->batch_invariant; }},
    {"fp8 cache", [](const Call& of) { return of.k().dtype == DType::kFloat8E4M3; }},
    {"unaligned rows",
     [](const Call& of) {
       return !has_aligned_rows(of.problem.q) || !has_aligned_rows(of.k()) ||
              !has_aligned_rows(of.v());
     }},
});

/// A name that is not among the options does not compile.
consteval Options named(std::initializer_list<std::string_view> names) {
  Options bits = 0;
  for (const std::string_view name : names) {
    std::size_t at = 0;
    while (kOptions.at(at).phrase != name) ++at;
    bits |= 1U << at;
  }
  return bits;
}

constexpr Options kLayouts = named({"packing", "unaligned rows", "scale of 0 or less"});
constexpr Options kScores = kLayouts | named({"planned mask", "sinks", "softcap", "ALiBi"});
constexpr Options kAttention = kScores | named({"bias", "dropout", "deterministic"});
constexpr Options kSplitKv = kAttention & ~named({"packing", "bias", "dropout"});
constexpr Options kWide = named({"planned mask", "packing", "sinks", "deterministic", "unaligned rows"});
constexpr Options kWideCache = (kWide & ~named({"deterministic"})) | named({"appending", "batch invariance", "fp8 cache"});
constexpr Options kCache = kScores | named({"appending", "batch invariance", "fp8 cache"});

constexpr Rule kAnyDims{"head dims up to 576", [](const Call& of) {
                          return max_of(of.problem.qk_dim(), of.problem.v_dim()) <= kMaxGpuDim;
                        }};

constexpr Rule kTiledDims{"head dims up to 256 that are multiples of 16 bytes", [](const Call& of) {
                            static_assert(sm90::kWidestDim == 256 && sm80::kWidestDim == 256);
                            const auto fits = [&](int dim) {
                              return dim <= 256 && dim * size_of(of.k().dtype) % 16 == 0;
                            };
                            return fits(of.problem.qk_dim()) && fits(of.problem.v_dim());
                          }};

bool fits_wide_tiles(const Call& of) {
  const int qk = of.problem.qk_dim(), v = of.problem.v_dim();
  const int multiple = 16 / size_of(of.k().dtype);
  return qk <= 576 && v <= 512 && qk % multiple == 0 && v % multiple == 0;
}

constexpr Rule kGatheredDims{"head dims up to 576/512 that are multiples of 16 bytes", fits_wide_tiles};

constexpr Rule kWideDims{"head dims above 256, up to 576/512, that are multiples of 16 bytes",
                         [](const Call& of) {
                           return fits_wide_tiles(of) && max_of(of.problem.qk_dim(), of.problem.v_dim()) > 256;
                         }};

constexpr Rule kScanDims{
    "head dims that are multiples of 8, up to 128 for q and k", [](const Call& of) {
      const int dim = of.problem.qk_dim();
      return dim <= sm90::kWidestScanDim && dim % 8 == 0 && of.problem.v_dim() % 8 == 0;
    }};

std::string describe_chunked_scan(const Call& of) {
  std::string answer = text("a scan in chunks of ", linear::kChunkTokens, " tokens");
  if (of.linear == nullptr || !of.linear->gates_channels()) return answer;
  answer += of.problem.q.dtype == DType::kFloat16
                ? ", each in 7 passes, as float16 has no range for a channel's decay"
                : ", each in up to 7 passes where a channel decays steeply";
  const TensorView& gate = *of.linear->log_gate;
  const bool is_copied = gate.dtype == DType::kFloat64 || !has_aligned_rows(gate);
  return is_copied ? answer + "; log_gate is copied first" : answer;
}

bool has_few_queries(const Call& of) {
  constexpr int kFewestKeys = 256;
  return of.problem.q_len() <= kMostDecodedQueries && of.problem.k_len() >= kFewestKeys;
}

constexpr Rule kFewQueries{"up to 64 queries over 256 keys or more", has_few_queries};

/// Packed sequences that are as many as their tokens are taken for single steps.
bool has_many_rows(const Call& of) {
  const AttentionProblem& problem = of.problem;
  const bool steps = problem.q_len() == (problem.packing ? problem.sequences() : 1);
  return !steps && problem.q_len() > 1 &&
         std::int64_t{problem.q_len()} * problem.heads() >
             std::int64_t{sm90::kMostDecodedRows} * problem.kv_heads();
}

/// Whether whole tiles of queries would leave a fifth of an H100 idle over long keys.
bool has_few_tiles(const Call& of) {
  constexpr int kBlocks = 132, kTileRows = 128, kFewestKeys = 2048;
  const AttentionProblem& problem = of.problem;
  const std::int64_t tiles =
      std::int64_t{problem.batch()} * problem.heads() * ceil_div(problem.q_len(), kTileRows);
  return problem.k_len() >= max_of(kFewestKeys, 4 * problem.q_len()) && tiles <= 2 * kBlocks &&
         5 * tiles < 4 * round_up(tiles, kBlocks);
}

bool has_numbered_rows(const Call& of) {
  return sm90::RowNumbering::of(of.k(), of.v(), of.cached && of.cached->cache.block_table).has_value();
}

bool holds_latents(const Call& of) { return of.k().shape[2] == 1 && starts_rows_of(of.v(), of.k()); }

bool is_wide_step(const Call& of) { return of.problem.q_len() <= kMostDecodedQueries && of.problem.k_len() > 0; }

/// The scatter makes a gathered step of the backward cost as much as two tiles.
constexpr Rule kFewSelected{"selections of few keys", [](const Call& of) { return gathers_faster(of.problem, 64) && has_numbered_rows(of); }};
constexpr Rule kFewerSelected{"selections of fewer keys than the forward",
                              [](const Call& of) { return gathers_faster(of.problem, 128) && has_numbered_rows(of); }};
constexpr Rule kVeryFewSelected{"selections of under 1 key in 48, or packed",
                                [](const Call& of) { return is_too_sparse_for_tiles(of.problem); }};

/// The general kernels round scores otherwise, by enough to show in fp32 gradients.
constexpr Rule kBothPassesInFp32{
    "fp32 only if it takes both passes", [](const Call& of) {
      return of.problem.q.dtype != DType::kFloat32 ||
             !(of.problem.deterministic || (has_few_queries(of) && !of.problem.packing));
    }};

constexpr std::string_view kCopied = "is copied first";
constexpr std::string_view kByElement = "is read element by element";

Widths sm90_widths(const Call& of) {
  return {sm90::kernel_dim(of.problem), sm90::value_dim(sm90::kernel_dim(of.problem))};
}

Widths sm90_decode_widths(const Call& of) {
  return {sm90::decode_dim(sm90::kernel_dim(of.problem)), sm90::decode_dim(sm90::kernel_dim(of.problem))};
}

Widths sm90_prefill_widths(const Call& of) {
  return {sm90::prefill_dim(of.problem), sm90::value_dim(sm90::prefill_dim(of.problem))};
}

Widths sm80_widths(const Call& of) {
  return {sm80::padded_dim(of.problem), sm80::padded_dim(of.problem)};
}

std::string in_tiles(int queries, int keys) {
  return text("forward in tiles of ", queries, " x ", keys);
}

std::string sm90_tiles(const Call& of) {
  const Features features = features_of(of.problem);
  const auto tuning = sm90::forward_tuning(sm90::kernel_dim(of.problem), features);
  return in_tiles(tuning.queries(), tuning.keys) +
         (features == Features::kModified ? " in the slower variant for score modifiers" : "");
}

std::string sm80_tiles(const Call& of) {
  const auto tuning =
      sm80::forward_tuning(sm80::element_bytes(of.problem), sm80::padded_dim(of.problem));
  return in_tiles(tuning.queries(), tuning.keys);
}

int sm90_passes(const AttentionProblem& of) {
  return sm90::backward_tuning(sm90::kernel_dim(of), features_of(of)).pass_count;
}

template <DecodePlanner kPlanner>
void few_queries(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  decode_with(kPlanner, problem, arrays, queue);
}

std::string split_forward(const Call& /*call*/) { return "forward with split-KV over all blocks"; }

std::string split_cache(const Call& of) {
  std::string answer = "split-KV over all blocks";
  if (of.cached->batch_invariant) answer += " at fixed places, which is slower for small batches";
  return answer;
}

std::string small_pages(const Call& of) {
  const bool gathers =
      of.cached && of.cached->cache.block_table && of.k().shape[1] % sm90::kShortestRun != 0;
  return gathers ? "; pages of a multiple of 8 tokens are faster" : "";
}

std::string split_wide_cache(const Call& of) {
  return split_cache(of) +
         (of.k().dtype == DType::kFloat8E4M3 ? "; a 16-bit cache is faster" : small_pages(of));
}

Widths wide_widths(const Call& of) {
  const sm90::Dims dims = sm90::dims_of(of.k(), of.v());
  return {sm90::key_dim(dims), sm90::value_dim(dims)};
}

std::string gathered_tiles(const Call& of) {
  return text("forward that gathers each query's keys once for ",
              min_of(SelectionSizes::of(of.problem).heads_per_list, sm90::kWideRows), " of a tile's ",
              sm90::kWideRows, " heads");
}

std::string gathered_rows(const Call& /*call*/) {
  return "forward that gathers the keys of each head, without tensor cores";
}

std::string scattered(const Call& of) {
  return of.problem.deterministic ? "that gathers and scatters twice, to be deterministic"
                                  : "that gathers, and scatters dk and dv";
}

std::string packed_tiles(const Call& of) {
  const auto tuning = sm90::prefill_tuning(of.problem);
  return in_tiles(tuning.queries(), tuning.keys) + " that hold a group's heads" + small_pages(of);
}

std::string packed_and_split(const Call& of) {
  return packed_tiles(of) + "; split-KV where tiles are few";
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
        {.name = "general decode",
         .launch = few_queries<general::plan_decode>,
         .head_dims = kAnyDims,
         .takes = kSplitKv,
         .only_for = kFewQueries,
         .describe = split_forward,
         .unaligned = kByElement},
        {.name = "sm80",
         .launch = sm80::forward,
         .head_dims = kTiledDims,
         .takes = named({"planned mask", "packing", "sinks", "deterministic"}),
         .only_for = kBothPassesInFp32,
         .describe = sm80_tiles,
         .widths = sm80_widths},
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
         .describe =
             [](const Call& of) {
               constexpr std::array kPasses{"one pass", "two passes", "three passes"};
               return text("in ", kPasses.at(sm90_passes(of.problem) - 1));
             },
         .can_overwrite_keys = [](const AttentionProblem& of) { return sm90_passes(of) < 3; }},
        {.name = "sm80",
         .launch = sm80::backward,
         .head_dims = kTiledDims,
         .takes = named({"planned mask", "packing", "sinks"}),
         .only_for = kBothPassesInFp32,
         .describe = [](const Call&) { return text("in one pass"); }},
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
         .only_for = {"over 64 rows for a KV head, unless packed tokens are as many as sequences",
                      has_many_rows},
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

}  // namespace

std::span<const Rule> options() { return kOptions; }
std::span<const Kernel> kernels() { return kKernels; }

}  // namespace attnkit::gpu
