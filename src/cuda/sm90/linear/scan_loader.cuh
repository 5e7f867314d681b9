// Two warps load for a scan. One brings q and k, the other moves the values in and the output out,
// and each works out the factors of 32 tokens.
#pragma once

#include "cuda/schedule/relay.cuh"
#include "cuda/sm90/linear/scan_block.cuh"

namespace attnkit::gpu::sm90 {

template <class Block>
class ScanLoader {
 public:
  ATTNKIT_DEVICE ScanLoader(const Block& block, int warp)
      : block_(block),
        plan_(block.plan),
        shared_(block.shared),
        warp_(warp),
        tiles_(warp == 0 ? shared_.keys : shared_.values),
        factors_(shared_.factors_ring),
        gates_(plan_.rule.log_gate.along_tokens(block.piece.sequence, block.piece.head)),
        betas_(plan_.rule.beta.along_tokens(block.piece.sequence, block.piece.head)) {}

  ATTNKIT_DEVICE void run() {
    const Piece& piece = block_.piece;
    const int head = uniform(warp_ == 0 ? block_.key_head() : piece.head);
    const TmaRows input = rows_of(warp_ == 0 ? block_.params.k : block_.params.v, piece, head),
                  other = rows_of(warp_ == 0 ? block_.params.q : block_.params.out, piece, head);
    int first = uniform(block_.first_token(0));
    fetch(first);
#pragma unroll 1
    for (int rank = 0; rank < block_.chunks + Block::kStages; ++rank, first += step()) {
      if (warp_ == 1) move_values(input, other, rank, first);
      if (rank >= block_.chunks) continue;
      if (warp_ == 0) load_keys(other, input, first);
      prepare_factors(first);
    }
    if (plan_.summary_decays != nullptr && block_.first_column == 0 && own() == 0) {
      float& decay = plan_.summary_decays[shared_.leg.run / plan_.column_blocks];
      decay = level_of_piece_ / kLog2E + (shared_.leg.takes_baton ? decay : 0.0F);
    }
    if (warp_ == 0 && shared_.leg.passes_baton)
      RelayFlags(block_.params.relay).pass_baton(shared_.leg);
  }

 private:
  using KeyTile = typename Block::KeyTile;

  ATTNKIT_DEVICE int step() const { return plan_.reverse ? -kChunkTokens : kChunkTokens; }

  ATTNKIT_DEVICE void load_keys(TmaRows q, TmaRows k, int first) {
    const bool with_q = plan_.reads_queries();
    tiles_.fill((1 + with_q) * sizeof(KeyTile), [&](int stage, Mbarrier& done) {
      k.load_async(shared_.k[stage], first, done);
      if (with_q) q.load_async(shared_.q[stage], first, done);
    });
  }

  ATTNKIT_DEVICE void move_values(TmaRows v, TmaRows out, int rank, int first) {
    const auto column_of = [&](int group) { return block_.first_column + group * kRowsPerGroup; };
    auto& tiles = shared_.v[tiles_.acquire()];
    if (rank >= Block::kStages && plan_.output != linear::Output::kNone && elect_one()) {
#pragma unroll 1
      for (int group = 0; group < block_.consumers; ++group) {
        out.store_tile_async(tiles[group], 0, first - Block::kStages * step(), column_of(group));
      }
      tma_store_wait_read();
    }
    const int loaded = rank < block_.chunks ? block_.consumers : 0;
    tiles_.fill(loaded * sizeof(tiles[0]), [&](int, Mbarrier& done) {
#pragma unroll 1
      for (int group = 0; group < loaded; ++group) {
        v.load_async(tiles[group], first, done, column_of(group));
      }
    });
  }

  /// A lane has one token of each chunk, and also sums the gate of its twin in the other warp.
  ATTNKIT_DEVICE int own() const { return warp_ * kWarpSize + lane_index(); }
  ATTNKIT_DEVICE int twin() const { return own() ^ kWarpSize; }

  ATTNKIT_DEVICE void fetch(int first) {
    beta_ = betas_.fetch(first + own());
    if constexpr (Block::kChannels) return;
    own_gate_ = gates_.fetch(first + own()), twin_gate_ = gates_.fetch(first + twin());
  }

  ATTNKIT_DEVICE void prepare_factors(int first) {
    const UpdateRule& rule = plan_.rule;
    const int at = own();
    const auto sum_through = [&](Fetched gate, int token) {
      if constexpr (Block::kChannels) return 0.0F;
      return sum_through_lane(kLog2E * UpdateRule::log_decay(rule.log_gate.value(gate), slope_,
                                                             first + token < gates_.length));
    };
    const float through = sum_through(own_gate_, at);
    const float of_twins = __shfl_sync(kAllLanes, sum_through(twin_gate_, twin()), kWarpSize - 1);
    const float total = __shfl_sync(kAllLanes, through, kWarpSize - 1) + of_twins;
    const float level = warp_ == 0 ? through : through + of_twins;
    const float strength = rule.strength(beta_);
    level_of_piece_ += total;
    fetch(first + step());

    const float from_start = fast_exp2(level);
    const float left = plan_.reverse ? -strength : -1.0F, right = plan_.reverse ? 1.0F : strength;
    TokenFactors& to = shared_.factors[factors_.stage()];
    to.level.of[at] = level;
    to.query.of[at] = rule.scale, to.query_reads.of[at] = rule.scale * from_start;
    to.left.of[at] = left, to.key_reads.of[at] = left * from_start;
    to.right.of[at] = right, to.writes.of[at] = right * fast_exp2(total - level);
    to.outs.of[at] = UpdateRule::stored_share(strength);
    if (at == 0) to.kept = fast_exp2(total);
    factors_.publish();
  }

  const Block& block_;
  const linear::ScanPlan& plan_;
  typename Block::Shared& shared_;
  int warp_;
  RingWriter<Block::kStages> tiles_, factors_;
  linear::Line gates_, betas_;
  float slope_ = plan_.rule.slope(block_.piece.head), level_of_piece_ = 0.0F;
  Fetched own_gate_, twin_gate_, beta_;
};

}  // namespace attnkit::gpu::sm90
