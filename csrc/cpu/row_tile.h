// The rows that one thread takes through a whole network, and their way in and out of scratch.
// Strides, dtypes, shared weight sets, padding and absent agents all end here.
#pragma once

#include "cpu/matmul.h"
#include "cpu/split.h"
#include "cpu/vec.h"

namespace marlx::cpu::MARLX_TARGET {

class RowTile {
 public:
  // A tall tile is as much of a left operand as stays in the L2 cache.
  static constexpr Index kTallRows = 32 * kTileRows, kMostRows = 2 * kTallRows;

  RowTile(const Team& team, Dtype dtype, const Run& run, Index first, Index count)
      : run(run), first(first), count(count), team_(team), dtype_(dtype), bytes_(bytes_of(dtype)) {
    const Index position = team.first_position(run.set);
    const Index members = team.first_position(run.set + 1) - position;
    // A set's agents take turns, which is the order in which they lie in memory.
    Index row = (first - run.set_begin) / members, member = (first - run.set_begin) % members;
    for (Index i = 0; i < count; ++i) {
      row_[i] = row;
      agent_[i] = team.agent_at(position + member);
      if (++member == members) member = 0, ++row;
    }
  }

  MARLX_INLINE char* at(const Batch& batch, Index i, Index step) const {
    return Locator(*this, batch, step)[i];
  }
  MARLX_INLINE bool flag(const Batch& batch, Index i, Index step, bool if_absent) const {
    return batch.flag(run.ensemble, row_[i], step, agent_[i], if_absent);
  }
  MARLX_INLINE std::uint64_t word(const Batch& batch, Index i) const {
    return *batch.at<const std::uint64_t>(run.ensemble, row_[i], 0, agent_[i]);
  }
  MARLX_INLINE bool is_active(Index i, Index step) const {
    return flag(team_.active, i, step, true);
  }

  // Row i of `batch`, or zeros if that is absent.
  template <class T>
  MARLX_INLINE void read_row(T* to, const Batch& batch, Index i, Index step, Index width) const {
    if (!batch.data) return zero_row(to, width);
    read_stored(to, at(batch, i, step), dtype_, width, batch.feature);
  }
  template <class T>
  MARLX_INLINE void write_row(const Batch& batch, Index i, Index step, const T* from,
                              Index width) const {
    write_stored(at(batch, i, step), dtype_, from, width);
  }
  MARLX_INLINE void clear_row(const Batch& batch, Index i, Index step, Index width) const {
    memset(at(batch, i, step), 0, width * bytes_);
  }
  MARLX_INLINE void prefetch(const Batch& batch, Index i, Index step, Index width) const {
    if (batch.data && batch.feature == 1) prefetch_row(at(batch, i, step), width * bytes_);
  }

  // How far apart the rows of every tile lie. Zero if that varies, or they need a mask.
  static Index stride_in_place(const Team& team, const Batch& batch, const Batch& mask) {
    if (batch.feature != 1 || mask.data || team.active.data) return 0;
    if (team.sets == team.agents) return team.rows == 1 ? 1 : batch.row;
    const bool is_even = team.rows == 1 || batch.row == team.agents * batch.agent;
    return team.sets == 1 && is_even ? batch.agent : 0;
  }
  template <class T>
  MARLX_INLINE Rows<T> in_place(const Batch& batch, Index stride) const {
    return {reinterpret_cast<T*>(at(batch, 0, 0)), stride};
  }

  // Both put zeros for inactive agents and masked features.
  template <class T>
  void gather(Rows<T> to, const Batch& batch, const Batch& mask, Index step, Index width) const {
    if (batch.feature == 1 && !team_.active.data) {
      with_stored_type<T>(dtype_, [&]<class S>(S) MARLX_INLINE_LAMBDA {
        for_each_row<S>(batch, step, width, [=](Index i, S* from) MARLX_INLINE_LAMBDA {
          copy_row(to[i], from, width);
        });
      });
    } else {
      for (Index i = 0; i < count; ++i) {
        read_row(to[i], is_active(i, step) ? batch : kAbsent, i, step, width);
      }
    }
    for (Index i = 0; mask.data && i < count; ++i) apply_mask(to[i], mask, i, width);
  }

  template <class T>
  void scatter(const Batch& batch, Rows<T> from, const Batch& mask, Index step, Index width) const {
    for (Index i = 0; mask.data && i < count; ++i) apply_mask(from[i], mask, i, width);
    for (Index i = 0; team_.active.data && i < count; ++i) {
      if (!is_active(i, step)) zero_row(from[i], width);
    }
    with_stored_type<T>(dtype_, [&]<class S>(S) MARLX_INLINE_LAMBDA {
      for_each_row<S>(batch, step, width,
                      [=](Index i, S* to) MARLX_INLINE_LAMBDA { copy_row(to, from[i], width); });
    });
  }

  static constexpr Batch kAbsent{};

  const Run& run;
  const Index first, count;  // in the split's indices

 private:
  // `at` for one step, from local copies of the strides that no store can be thought to change.
  struct Locator {
    const RowTile& tile;
    char* const base;
    const Index row, agent;

    MARLX_INLINE Locator(const RowTile& tile, const Batch& batch, Index step)
        : tile(tile),
          base(static_cast<char*>(batch.data) +
               (tile.run.ensemble * batch.ensemble + step * batch.step) * tile.bytes_),
          row(batch.row * tile.bytes_),
          agent(batch.agent * tile.bytes_) {}
    MARLX_INLINE char* operator[](Index i) const {
      return base + tile.row_[i] * row + tile.agent_[i] * agent;
    }
  };

  // Calls body(i, row i). The rows lie far apart, where the hardware would not look ahead.
  template <class S, class Body>
  MARLX_INLINE void for_each_row(const Batch& batch, Index step, Index width, Body body) const {
    constexpr Index kAhead = 16;
    const Locator rows(*this, batch, step);
    const Index bytes = width * sizeof(S), total = count;
    for (Index i = 0; i < smaller(kAhead, total); ++i) prefetch_row(rows[i], bytes);
    for (Index i = 0; i < total; ++i) {
      if (i + kAhead < total) prefetch_row(rows[i + kAhead], bytes);
      body(i, reinterpret_cast<S*>(rows[i]));
    }
  }

  // Masks are contiguous.
  template <class T>
  MARLX_INLINE void apply_mask(T* __restrict row, const Batch& mask, Index i, Index width) const {
    const std::uint8_t* keep = mask.at<const std::uint8_t>(0, 0, 0, agent_[i]);
    for (Index f = 0; f < width; ++f) {
      const T value = row[f];
      row[f] = keep[f] ? value : 0;
    }
  }

  const Team& team_;
  const Dtype dtype_;
  const Index bytes_;
  Index row_[kMostRows], agent_[kMostRows];
};

// The height of as few, about equal, tiles of at most `most_rows` as cover `rows`.
MARLX_INLINE Index equal_tile_rows(Index rows, Index most_rows) {
  return smaller(equal_parts(rows, most_rows, kTileRows), most_rows);
}

// Calls body(tile) for about equal tiles of at most `most_rows` that cover the run.
template <class Problem, class Body>
void for_each_tile(const Problem& problem, const Run& run, Index most_rows, Body body) {
  const Index size = equal_tile_rows(run.end - run.begin, most_rows);
  for (Index first = run.begin; first < run.end; first += size) {
    body(RowTile(problem.team, problem.dtype, run, first, smaller(size, run.end - first)));
  }
}

}  // namespace marlx::cpu::MARLX_TARGET
