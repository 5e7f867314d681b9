#include "cpu/linear/pieces.h"

#include <algorithm>

#include "core/sequences.h"

namespace attnkit::cpu::linear {
namespace {

/// Cutting a sequence costs a third more work, so it has to be well over a worker's share.
constexpr double kSharesWorthCutting = 1.5;
constexpr int kPiecesPerShare = 4;

}  // namespace

Pieces::Pieces(const AttentionProblem& problem, int workers) {
  const Sequences sequences = sequences_of(problem);
  double tokens = 0;
  for (int index = 0; index < sequences.count; ++index) tokens += sequences[index].q_len;
  const double share = tokens * problem.heads() / workers;

  std::vector<Piece> whole;
  for (int index = 0; index < sequences.count; ++index) {
    const Sequence sequence = sequences[index];
    const int batch = sequences.batch_of(index), end = sequence.q_len;
    const int length = end > kSharesWorthCutting * share
                           ? round_up(static_cast<int>(share / kPiecesPerShare) + 1, kBlockTokens)
                           : end;
    longest = std::max(longest, std::min(length, end));
    for (int head = 0; head < problem.heads(); ++head) {
      if (length >= end) {
        whole.push_back({sequence, batch, head, {0, end}});
        continue;
      }
      for (int first = 0; first < end; first += length) {
        all.push_back({sequence, batch, head, {first, std::min(first + length, end)}, slots++});
      }
    }
  }
  std::ranges::stable_sort(whole, std::greater(),
                           [](const Piece& piece) { return piece.tokens.size(); });
  all.insert(all.end(), whole.begin(), whole.end());
}

}  // namespace attnkit::cpu::linear
