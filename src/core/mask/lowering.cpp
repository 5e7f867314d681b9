#include "core/mask/lowering.h"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

namespace attnkit {
namespace {

using Kind = Mask::Node::Kind;
using Step = MaskProgram::Step;

constexpr std::size_t kTableAlignment = 64;

/// A postfix expression, and how many stack slots evaluating it takes.
struct Expression {
  std::vector<const Mask::Node*> nodes;
  int depth = 1;
};

bool is_operator(const Mask::Node& node) {
  return node.kind == Kind::kBoth || node.kind == Kind::kEither;
}

/// Both operators commute, so n leaves never need more than log2(n) + 1 slots.
std::vector<const Mask::Node*> deeper_operand_first(const std::vector<Mask::Node>& nodes) {
  if (nodes.size() == 1) return {nodes.data()};
  std::vector<Expression> stack;
  for (const Mask::Node& node : nodes) {
    if (!is_operator(node)) {
      stack.push_back({{&node}});
      continue;
    }
    Expression second = std::move(stack.back());
    stack.pop_back();
    Expression& first = stack.back();
    if (second.depth > first.depth) std::swap(first, second);
    first.depth = std::max(first.depth, second.depth + 1);
    first.nodes.insert(first.nodes.end(), second.nodes.begin(), second.nodes.end());
    first.nodes.push_back(&node);
  }
  return stack.empty() ? std::vector<const Mask::Node*>{} : std::move(stack.back().nodes);
}

MaskLeaf window_leaf(const Mask::Node& node) {
  const auto reach = [](std::optional<std::int64_t> bound) {
    return static_cast<int>(
        std::clamp<std::int64_t>(bound.value_or(kMaxLength), -kMaxLength, kMaxLength));
  };
  MaskLeaf leaf;
  if (node.alignment == Alignment::kTopLeft) leaf.kind = MaskLeaf::Kind::kTopLeftBand;
  leaf.band = {-reach(node.left), reach(node.right)};
  return leaf;
}

MaskArray array_of(const OptionalTensor& view, Kind kind) {
  if (!view) return {};
  const auto stride = [&](int axis) {
    return axis < view->rank && view->shape[axis] != 1 ? view->strides[axis] : 0;
  };
  if (kind == Kind::kDocuments) return {view->data, view->dtype, stride(0), 0, stride(1), 0};
  return {view->data, view->dtype, stride(0), stride(1), stride(2), stride(3)};
}

/// An axis along which the arrays repeat gets one entry, whether it has extent 1 or stride 0.
TableJob job_of(const Mask::Node& node, const Sequences& sequences, int heads) {
  TableJob job;
  job.start = array_of(node.start, node.kind);
  job.values = array_of(node.values, node.kind);
  const auto extent = [&](std::int64_t MaskArray::*stride, int full) {
    return job.start.*stride != 0 || job.values.*stride != 0 ? full : std::min(full, 1);
  };
  job.heads = extent(&MaskArray::head_stride, heads);
  job.rows = extent(&MaskArray::row_stride, sequences.q_tokens);
  if (node.kind == Kind::kPrefix) {
    job.kind = MaskLeaf::Kind::kPrefix;
  } else if (node.kind == Kind::kDocuments) {
    job.kind = MaskLeaf::Kind::kDocuments;
    job.rows = sequences.k_tokens;
    job.sequences = sequences;
  } else if (node.kind == Kind::kBlocks || node.kind == Kind::kTree) {
    const int block_size = clamp_index(node.block_size, kMaxLength);
    const int q_len = std::min(sequences.q_tokens, sequences.max_q_len);
    const bool is_tree = node.kind == Kind::kTree;
    const int keys =
        is_tree ? q_len : std::min({sequences.k_tokens, sequences.max_k_len, keys_covered(node)});
    job.rows =
        extent(&MaskArray::row_stride, ceil_div(q_len, clamp_index(node.block_rows, kMaxLength)));
    // A bit for each key is quicker to read, but would outgrow the caller's array of large blocks.
    if (block_size >= kKeysPerWord) {
      job.kind = MaskLeaf::Kind::kBlocks;
      job.bits = ceil_div(keys, block_size);
    } else {
      job.kind = is_tree ? MaskLeaf::Kind::kTree : MaskLeaf::Kind::kBits;
      job.bits = keys;
      job.bits_per_flag = block_size;
    }
    job.row_entries = ceil_div(job.bits, kKeysPerWord);
  }
  job.entries = std::int64_t{extent(&MaskArray::sequence_stride, sequences.count)} * job.heads *
                job.rows * job.row_entries;
  return job;
}

MaskLeaf table_leaf(const Mask::Node& node, const TableJob& job) {
  const std::int64_t per_head = std::int64_t{job.rows} * job.row_entries;
  const std::int64_t per_sequence = per_head * job.heads;
  MaskLeaf leaf;
  leaf.kind = job.kind;
  leaf.rows_per_entry = clamp_index(node.block_rows, kMaxLength);
  leaf.keys_per_block = clamp_index(node.block_size, kMaxLength);
  leaf.row_words = job.row_entries;
  leaf.row_stride = job.rows > 1 ? job.row_entries : 0;
  leaf.head_stride = job.heads > 1 ? per_head : 0;
  leaf.sequence_stride = job.entries > per_sequence ? per_sequence : 0;
  return leaf;
}

std::size_t bytes_of(const TableJob& job) {
  std::size_t entry = job.kind >= MaskLeaf::Kind::kBlocks ? sizeof(std::uint32_t) : sizeof(Range);
  if (job.kind == MaskLeaf::Kind::kDocuments) {
    entry = sizeof(Document) + DocumentFinder::kSlotsPerToken * sizeof(DocumentFinder::Slot);
  }
  return round_up(static_cast<std::size_t>(job.entries) * entry, kTableAlignment);
}

SelectionJob selection_job_of(const Mask::Node& node, const Sequences& sequences, int leaf) {
  const TensorView& indices = *node.values;  // NOLINT(bugprone-unchecked-optional-access)
  const auto extent = [&](int axis) {
    return static_cast<int>(indices.strides[axis] != 0
                                ? indices.shape[axis]
                                : std::min<std::int64_t>(indices.shape[axis], 1));
  };
  return {.leaf = leaf,
          .table_rows = std::int64_t{extent(0)} * extent(1) * extent(2),
          .heads = extent(1),
          .rows = extent(2),
          .indices = array_of(node.values, node.kind),
          .size = static_cast<int>(indices.shape[3]),
          .blocks = ceil_div(std::min(sequences.k_tokens, sequences.max_k_len),
                             static_cast<int>(node.block_size))};
}

MaskLeaf selection_leaf(const Mask::Node& node, const SelectionJob& job, int heads) {
  const int per_row = 1 + job.capacity();
  const std::int64_t per_head = std::int64_t{job.rows} * per_row;
  MaskLeaf leaf;
  leaf.kind = MaskLeaf::Kind::kSelected;
  leaf.heads_per_entry = std::max(heads / std::max(job.heads, 1), 1);
  leaf.keys_per_block = static_cast<int>(node.block_size);
  leaf.row_stride = job.rows > 1 ? per_row : 0;
  leaf.head_stride = job.heads > 1 ? per_head : 0;
  leaf.sequence_stride =
      job.table_rows > std::int64_t{job.heads} * job.rows ? per_head * job.heads : 0;
  return leaf;
}

std::size_t bytes_of(const SelectionJob& job) {
  return round_up(job.table_rows * (1 + job.capacity()) * sizeof(int), kTableAlignment);
}

}  // namespace

int keys_covered(const Mask::Node& blocks) {
  const std::int64_t columns = blocks.values ? blocks.values->shape[3] : 1;
  if (columns == 1) return kMaxLength;
  return clamp_index(clamp_index(columns, kMaxLength) * blocks.block_size, kMaxLength);
}

void LoweredMask::place_at(void* tables) {
  auto* next = static_cast<std::byte*>(tables);
  MaskLeaf* leaf = program.leaves.data();
  for (TableJob& job : jobs) {
    while (leaf->kind <= MaskLeaf::Kind::kTopLeftBand || leaf->is_selection()) ++leaf;
    leaf++->table = job.table = next;
    next += bytes_of(job);
  }
  for (SelectionJob& job : selections) {
    program.leaves.at(job.leaf).table = job.table = reinterpret_cast<int*>(next);
    next += bytes_of(job);
  }
}

std::vector<SelectionBits> LoweredMask::turn_selections_into_bits(
    const AttentionProblem& problem, const std::function<std::uint32_t*(std::int64_t)>& allocate) {
  std::vector<SelectionBits> fills;
  for (const SelectionJob& job : selections) {
    MaskLeaf& leaf = program.leaves.at(job.leaf);
    SelectionBits bits{.selection = leaf, .rows = job.rows};
    bits.head_shift = std::countr_zero(static_cast<unsigned>(leaf.heads_per_entry));
    bits.heads = job.heads > 1 ? problem.heads() >> bits.head_shift : 1;
    // As for a mask of blocks, a bit for each key would outgrow the indices of large ones.
    const int keys_per_bit = leaf.keys_per_block >= kKeysPerWord ? leaf.keys_per_block : 1;
    bits.selection.keys_per_block /= keys_per_bit;
    bits.row_words = ceil_div(ceil_div(problem.k_len(), keys_per_bit), kKeysPerWord);
    const std::int64_t per_head = std::int64_t{bits.rows} * bits.row_words;
    bits.entries = job.table_rows / job.heads * bits.heads * bits.row_words;
    bits.words = allocate(bits.entries);
    leaf = {.kind = keys_per_bit > 1 ? MaskLeaf::Kind::kBlocks : MaskLeaf::Kind::kBits,
            .head_shift = static_cast<std::uint8_t>(bits.head_shift),
            .band = {},
            .keys_per_block = keys_per_bit,
            .row_stride = bits.rows > 1 ? bits.row_words : 0,
            .row_words = bits.row_words,
            .sequence_stride = leaf.sequence_stride != 0 ? per_head * bits.heads : 0,
            .head_stride = bits.heads > 1 ? per_head : 0,
            .table = bits.words};
    fills.push_back(bits);
  }
  return fills;
}

SelectionSizes SelectionSizes::of(const AttentionProblem& problem) {
  const LoweredMask mask = lower_mask(problem);
  const int group = problem.heads() / problem.kv_heads();
  SelectionSizes sizes;
  for (const SelectionJob& job : mask.selections) {
    const int keys =
        std::min(job.capacity() * mask.program.leaves.at(job.leaf).keys_per_block, problem.k_len());
    sizes.keys += keys;
    sizes.steps += ceil_div(keys, kKeysPerStep);
  }
  sizes.is_one_selection = mask.program.step_count == 1 && !mask.selections.empty();
  sizes.has_regular_keys = mask.program.evaluate(1U, [](const MaskLeaf& leaf) {
    return leaf.is_selection() ? 0U : 1U;
  }) != 0;
  for (const MaskLeaf& leaf : std::span(mask.program.leaves).first(mask.program.leaf_count())) {
    if (leaf.kind > MaskLeaf::Kind::kTopLeftBand) continue;
    sizes.keys_in_windows += std::clamp(leaf.band.high - leaf.band.low + 1, 0, problem.k_len());
  }
  const bool groups_agree = std::ranges::all_of(mask.program.leaves, [&](const MaskLeaf& leaf) {
    return leaf.head_stride == 0 || leaf.heads_per_entry == group;
  });
  sizes.heads_per_list = groups_agree ? group : 1;
  return sizes;
}

LoweredMask lower_mask(const AttentionProblem& problem) {
  const Sequences sequences = sequences_of(problem);
  LoweredMask lowered;
  lowered.varies_by_sequence = sequences.packed();
  MaskProgram& program = lowered.program;
  program.band = problem.band;

  MaskLeaf* leaf = program.leaves.data();
  for (const Mask::Node* node : deeper_operand_first(problem.mask)) {
    Step& step = program.steps[program.step_count++];
    if (is_operator(*node)) {
      step = node->kind == Kind::kBoth ? Step::kBoth : Step::kEither;
      continue;
    }
    step = Step::kLeaf;
    if (node->kind == Kind::kWindow) {
      *leaf++ = window_leaf(*node);
      continue;
    }
    if (node->kind == Kind::kSelected && problem.regular_keys_only) {
      leaf++->band = {kMaxLength, -kMaxLength};
      continue;
    }
    if (node->kind == Kind::kSelected) {
      const SelectionJob& job = lowered.selections.emplace_back(
          selection_job_of(*node, sequences, static_cast<int>(leaf - program.leaves.data())));
      lowered.bytes += bytes_of(job);
      *leaf = selection_leaf(*node, job, problem.heads());
      lowered.varies_by_sequence |= leaf++->sequence_stride != 0;
      continue;
    }
    const TableJob& job = lowered.jobs.emplace_back(job_of(*node, sequences, problem.heads()));
    lowered.bytes += bytes_of(job);
    *leaf = table_leaf(*node, job);
    lowered.varies_by_sequence |= leaf->sequence_stride != 0;
    ++leaf;
  }
  if (problem.mask_plan.memory != nullptr) lowered.place_at(problem.mask_plan.memory);
  return lowered;
}

}  // namespace attnkit
