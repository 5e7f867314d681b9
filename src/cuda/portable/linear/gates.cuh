// A chunk's gates and betas on their way from memory, straight into a warp's registers.
#pragma once

#include "cuda/portable/linear/decays.cuh"
#include "cuda/portable/linear/token_tile.cuh"

namespace attnkit::gpu::portable {

/// Where those of one head lie. It lives in shared memory.
struct HeadGates {
  linear::Line betas, gates;
  TokenRows channels;  ///< its columns are contiguous
  float slope;

  ATTNKIT_DEVICE static HeadGates of(const linear::UpdateRule& rule, const linear::Piece& piece,
                                     int head) {
    return {rule.beta.along_tokens(piece.sequence, head),
            rule.log_gate.along_tokens(piece.sequence, head),
            TokenRows::of({rule.log_gate}, piece.sequence, piece.tokens, head), rule.slope(head)};
  }

  /// A warp has L2 fetch the channels' gates of a chunk. Two lanes share a token.
  ATTNKIT_DEVICE void prefetch(int first) const {
    constexpr int kLineBytes = 128;
    const int token = first + lane_index() / 2, bytes = channels.columns * channels.size();
    if (token >= channels.tokens.end) return;
#pragma unroll 1
    for (int at = lane_index() % 2 * kLineBytes; at < bytes; at += 2 * kLineBytes) {
      prefetch_to_l2(channels.row(token) + at);
    }
  }
};

/// Of a thread's two rows, when rows are tokens.
template <Precision kPrecision, bool kChannels>
class TokenGates {
 public:
  TokenGates() = default;

  ATTNKIT_DEVICE TokenGates(const HeadGates& of, int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      betas_[half] = of.betas.fetch(first + row_in_square(half));
      if (!kChannels) gates_[half] = of.gates.fetch(first + row_in_square(half));
    }
  }

  ATTNKIT_DEVICE PerRow strengths(const linear::UpdateRule& rule) const {
    return {rule.strength(betas_[0]), rule.strength(betas_[1])};
  }

  ATTNKIT_DEVICE auto decays(const linear::UpdateRule& rule, const HeadGates& of, int first) const {
    const auto log = [&](int half) {
      return rule.log_decay(rule.log_gate.value(gates_[half]), of.slope,
                            first + row_in_square(half) < of.gates.length);
    };
    return std::conditional_t<kChannels, NoDecays, HeadDecays<kPrecision>>({log(0), log(1)});
  }

 private:
  linear::Fetched betas_[2], gates_[2];
};

/// Of 16 tokens and 16 channels. `kDown` says that tokens are rows.
template <bool kDown>
class ChannelGates {
 public:
  ChannelGates() = default;

  ATTNKIT_DEVICE ChannelGates(const HeadGates& of, int first, int first_channel) {
    const TokenRows rows = of.channels;
    const int own_token = first + token(0, 0), own_channel = first_channel + channel(0, 0);
    const int tokens = first >= 0 ? rows.tokens.end - own_token : 0,
              channels = rows.columns - own_channel;
    const auto fetch = [&]<class Bits>(Bits) {
      const char* own = rows.row(own_token) + own_channel * sizeof(Bits);
      bits_.for_each([&](float& bits, int half, int column) {
        const int down = kDown ? 8 * half : column, right = kDown ? column : 8 * half;
        const auto* at = reinterpret_cast<const Bits*>(own + down * rows.row_bytes) + right;
        bits = __uint_as_float((down < tokens) & (right < channels) ? __ldg(at) : 0);
      });
    };
    rows.size() == 4 ? fetch(std::uint32_t{}) : fetch(std::uint16_t{});
  }

  ATTNKIT_DEVICE Square log_decays(const HeadGates& of, int first) const {
    Square gates = bits_;
    if (const DType dtype = of.channels.dtype; dtype != DType::kFloat32) {
      __syncwarp();  // makes this a branch
      gates.for_each([&](float& gate, int, int) {
        gate = linear::Fetched{0, __float_as_uint(gate)}.as(
            dtype == DType::kFloat16 ? dtype : DType::kBFloat16);
      });
    }
    return square_of([&](int half, int column) {
      return linear::UpdateRule::log_decay(gates.at(half, column), of.slope,
                                           first + token(half, column) < of.gates.length);
    });
  }

 private:
  ATTNKIT_DEVICE static int token(int half, int column) {
    return kDown ? row_in_square(half) : column_in_square(column);
  }
  ATTNKIT_DEVICE static int channel(int half, int column) {
    return kDown ? column_in_square(column) : row_in_square(half);
  }

  Square bits_;
};

}  // namespace attnkit::gpu::portable
