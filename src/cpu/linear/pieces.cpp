#include "cpu/linear/pieces.h"

#include <algorithm>

#include "core/sequences.h"

namespace attnkit::cpu::linear {
namespace {

/// Cutting a sequence costs a third more work, so it has to be well over a worker's share.
constexpr double kSharesWorthCutting = 1.5;
constexpr int kPiecesPerShare = 4;

/// Where a sequence's pieces start, and then its length. The piece where a scan ends needs no
/// summary, so it is as long as one worker can take.
std::vector<int> cuts_of(int length, double share, Directions directions) {
  if (length <= kSharesWorthCutting * share) return {0, length};
  const int step = round_up(static_cast<int>(share / kPiecesPerShare) + 1, kBlockTokens);
  const int last = round_up(length - static_cast<int>(share), kBlockTokens);
  const int whole_share = static_cast<int>(share) / kBlockTokens * kBlockTokens;
  const bool long_first = directions == Directions::kBoth && whole_share <= last;
  std::vector<int> cuts{0};
  for (int cut = long_first ? std::max(whole_share, step) : step; cut < last; cut += step) {
    cuts.push_back(cut);
  }
  if (last < length) cuts.push_back(last);
  cuts.push_back(length);
  return cuts;
}

}  // namespace

Pieces::Pieces(const AttentionProblem& problem, int workers, Directions directions) {
  const Sequences sequences = sequences_of(problem);
  double tokens = 0;
  for (int index = 0; index < sequences.count; ++index) tokens += sequences[index].q_len;
  const double share = tokens * problem.heads() / workers;

  for (int index = 0; index < sequences.count; ++index) {
    const Sequence sequence = sequences[index];
    const std::vector<int> cuts = cuts_of(sequence.q_len, share, directions);
    for (int head = 0; head < problem.heads(); ++head) {
      for (std::size_t at = 1; at < cuts.size(); ++at) {
        const int slot = cuts.size() > 2 ? slots++ : -1;
        all.push_back({sequence, sequences.batch_of(index), head, {cuts[at - 1], cuts[at]}, slot});
      }
    }
  }
  std::ranges::stable_sort(all, std::greater(),
                           [](const Piece& piece) { return piece.tokens.size(); });
}

}  // namespace attnkit::cpu::linear
