// Carries a scan's state from each piece of a cut sequence to the next.
#pragma once

#include <optional>
#include <vector>

#include "cpu/linear/scanner.h"

namespace attnkit::cpu::linear {

/// A scan, and for each slot the state that enters its piece, unless that comes first in its
/// sequence.
template <class T>
class CarriedScan : public Scan {
 public:
  CarriedScan(const Scan& scan, int slots)
      : Scan(scan),
        states_(TensorView::contiguous(nullptr, kDTypeOf<T>, {slots, 1, k.shape[3], v.shape[3]}),
                kDTypeOf<T>),
        kept_(slots) {}

  [[nodiscard]] OptionalTensor entering(const Piece& piece) const {
    return piece.comes_first(reverse) ? state_in(first_state, piece.sequence.index, piece.head)
                                      : state_in(states_.view(), piece.slot, 0);
  }

  [[nodiscard]] OptionalTensor leaving(const Piece& piece) const {
    if (!piece.comes_last(reverse)) return std::nullopt;
    return state_in(last_state, piece.sequence.index, piece.head);
  }

  /// Gives the next piece the sum of this one's own terms.
  void summarise(const LinearProblem& problem, const Piece& piece, Scanner<T>& scanner) {
    if (piece.comes_last(reverse)) return;
    const bool first = piece.comes_first(reverse);
    scanner.summarise(*this, piece, first ? entering(piece) : std::nullopt,
                      state_in(states_.view(), next(piece.slot), 0));
    if (!first) kept_[piece.slot] = static_cast<T>(kept_through(problem, piece));
  }

  /// Then adds what came before each piece, in one row of the states.
  void carry(std::int64_t row) const {
    const auto slots = static_cast<int>(kept_.size());
    const auto row_in = [&](int slot) {
      return reinterpret_cast<T*>(address_of(states_.view(), {slot, 0, row, 0}));
    };
    for (int slot = reverse ? slots - 1 : 0; 0 <= slot && slot < slots; slot = next(slot)) {
      const std::optional<T> kept = kept_[slot];
      if (!kept || *kept == 0) continue;
      const T* from = row_in(slot);
      T* to = row_in(next(slot));
      for (std::int64_t at = 0; at < v.shape[3]; ++at) to[at] += *kept * from[at];
    }
  }

 private:
  [[nodiscard]] int next(int slot) const { return reverse ? slot - 1 : slot + 1; }

  TemporaryArray states_;
  std::vector<std::optional<T>> kept_;  ///< for the pieces between two others
};

}  // namespace attnkit::cpu::linear
