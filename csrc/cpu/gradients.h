// Sums parameter gradients over rows, agents and threads, in a fixed order.
//
// The part that holds a set's first row writes that set's gradients in place. Only a part that
// starts inside a set needs a spare copy, so scratch is one weight set per thread at most.
// Half precision takes one more, in which a set is summed before it is rounded.
#pragma once

#include "core/network.h"
#include "cpu/row_tile.h"

namespace marlx::cpu::MARLX_TARGET {

template <class T>
class Gradients {
 public:
  Gradients(const Split& split, Dtype dtype) : split_(split), dtype_(dtype) {}

  // Both register a parameter, if its gradient is wanted.
  void add_matrix(const Parameter& parameter, Index size) { add(parameter, size, false); }
  void add_vector(const Parameter& parameter, Index size) { add(parameter, size, true); }

  // One thread's share.
  class Part {
   public:
    Part(const Gradients& all, Arena& arena)
        : all_(all),
          spare_(arena.take<T>(all.needs_spares_ ? all.total_size_ : 0)),
          unrounded_(arena.take<T>(is_half(all.dtype_) ? all.total_size_ : 0)),
          sums_(arena.take<double>(all.vector_size_)) {}

    void begin_run(const Run& run) {
      run_ = run;
      for (Index i = 0; i < all_.vector_size_; ++i) sums_[i] = 0;
    }

    // Adds grad^T input, for grad [rows, out] and input [rows, in], to a matrix's gradient.
    void add_product(const Parameter& weight, bool is_first, Rows<const T> grad,
                     const StoredMatrix& input, Index rows, Index out, Index in, Method method) {
      if (!weight.gradient) return;
      const auto c = Output<T>::adding_if(!is_first, {target(all_.slot_of(weight)), in});
      method.is_cold = (out + rows) * in * Index{sizeof(T)} > kCachedBytes / 2;
      multiply(c, StoredMatrix(grad).transposed(), {input}, {out, in, rows}, method);
    }

    // Where a matrix's gradient over this run belongs, for a caller that sums it by itself.
    T* place_of(const Parameter& weight) const { return target(all_.slot_of(weight)); }

    // Adds the column sums of grad to a vector's gradient.
    [[gnu::noinline]] void add_columns(const Parameter& vector, Rows<const T> grad, Index rows) {
      if (!vector.gradient) return;
      const Slot& slot = all_.slot_of(vector);
      // In float64, since the one sum of a narrow layer may nearly cancel, and its error then
      // shows.
      if (constexpr int kNarrow = 4; slot.size <= kNarrow) {
        double totals[kNarrow] = {};
        for (Index r = 0; r < rows; ++r) {
          MARLX_UNROLL
          for (int i = 0; i < kNarrow; ++i) totals[i] += grad[r][smaller(i, slot.size - 1)];
        }
        for (Index i = 0; i < slot.size; ++i) sums_[slot.sums_offset + i] += totals[i];
        return;
      }
      add_terms(vector, rows,
                [=](Index r, auto span) MARLX_INLINE_LAMBDA { return span.load(grad[r]); });
    }

    // The same for the rows term(r, span).
    // torch sums these pairwise; short blocks, then float64, match its accuracy.
    template <class Term>
    void add_terms(const Parameter& vector, Index rows, Term term) {
      if (!vector.gradient) return;
      constexpr Index kBlockRows = 12, kRowsPerTotal = RowTile::kMostRows;
      const Slot& slot = all_.slot_of(vector);
      double* sums = sums_ + slot.sums_offset;
      for (Index start = 0; start < rows; start += kRowsPerTotal) {
        const Index stop = smaller(start + kRowsPerTotal, rows);
        across<T, 4>(slot.size, [&](auto span) MARLX_INLINE_LAMBDA {
          typename decltype(span)::V total(0);
          for (Index first = start; first < stop; first += kBlockRows) {
            decltype(total) block(0);
            for (Index r = first, end = smaller(first + kBlockRows, stop); r < end; ++r) {
              block = block + term(r, span);
            }
            total = total + block;
          }
          T lanes[sizeof total / sizeof(T)];
          memcpy(lanes, &total, sizeof total);
          for (Index i = 0; i < span.count; ++i) sums[span.start + i] += lanes[i];
        });
      }
    }

    // Gives `vector` the sums that `source`, which has the same size, has so far.
    void repeat_columns(const Parameter& vector, const Parameter& source) {
      if (!vector.gradient) return;
      const Slot& slot = all_.slot_of(vector);
      copy_row(sums_ + slot.sums_offset, sums_ + all_.slot_of(source).sums_offset, slot.size);
    }

    void end_run() {
      const bool is_whole = run_.begin == run_.set_begin && run_.end == run_.set_end;
      for (int s = 0; s < all_.count_; ++s) {
        const Slot& slot = all_.slots_[s];
        T* to = target(slot);
        for (Index i = 0; slot.is_vector && i < slot.size; ++i) {
          to[i] = static_cast<T>(sums_[slot.sums_offset + i]);
        }
        if (is_whole && is_half(all_.dtype_)) round_whole(slot);
      }
    }

   private:
    friend Gradients;

    T* target(const auto& slot) const {
      return run_.begin == run_.set_begin ? total(slot, run_) : spare_ + slot.offset;
    }

    // Where the sum of a set that begins in this part is.
    T* total(const auto& slot, const Run& run) const {
      if (is_half(all_.dtype_)) return unrounded_ + slot.offset;
      return reinterpret_cast<T*>(all_.final_place(slot, run, 0));
    }

    void round_off(const auto& slot, const Run& run, Index begin, Index end) const {
      if (!is_half(all_.dtype_) || begin == end) return;
      write_stored(all_.final_place(slot, run, begin), all_.dtype_, total(slot, run) + begin,
                   end - begin);
    }

    // The threads that shared the products share this too.
    void round_whole(const auto& slot) const {
      const Threads threads = all_.split_.product_threads();
      const int parts = worthwhile_parts(threads.count, 1, 0, slot.size);
      in_parallel(parts, threads, [&](int part) {
        round_off(slot, run_, slot.size * part / parts, slot.size * (part + 1) / parts);
      });
    }

    const Gradients& all_;
    T *spare_, *unrounded_;
    double* sums_;
    Run run_{};
  };

  // Adds the spare copies in. arena_of(part) is the arena from which that part's Part was built.
  template <class ArenaOf>
  void merge(ArenaOf arena_of) const {
    if (!needs_spares_) return;
    const int parts = split_.parts();
    const auto share_of = [&](int part) {
      Arena arena = arena_of(part);
      return Part(*this, arena);
    };
    in_parallel(parts, split_.threads(), [&](int slice) {
      for (int part = 1, first_of_set = 0; part < parts; ++part) {
        const Index index = split_.boundary(part);
        if (index == split_.team().total_rows()) break;
        const Run run = split_.run_from(index);
        if (split_.boundary(part - 1) <= run.set_begin) first_of_set = part - 1;
        if (!split_.starts_inside_set(part)) continue;
        const Part first = share_of(first_of_set), other = share_of(part);
        for (int s = 0; s < count_; ++s) {
          const Slot& slot = slots_[s];
          const Index piece = round_up(ceil_div(slot.size, parts), kCacheLineBytes);
          const Index begin = smaller(slice * piece, slot.size);
          const Index end = smaller(begin + piece, slot.size);
          add_row(first.total(slot, run) + begin, other.spare_ + slot.offset + begin, end - begin);
          if (run.set_end <= split_.boundary(part + 1)) first.round_off(slot, run, begin, end);
        }
      }
    });
  }

 private:
  struct Slot {
    void* gradient;
    Index size, offset, sums_offset;
    bool is_vector;
  };

  void add(const Parameter& parameter, Index size, bool is_vector) {
    if (!parameter.gradient) return;
    slots_[count_++] = {parameter.gradient, size, total_size_, vector_size_, is_vector};
    total_size_ += round_up(size, kLanes<T>);
    if (is_vector) vector_size_ += size;
  }

  const Slot& slot_of(const Parameter& parameter) const {
    const Slot* slot = slots_;
    while (slot->gradient != parameter.gradient) ++slot;
    return *slot;
  }

  char* final_place(const Slot& slot, const Run& run, Index element) const {
    const Index offset = (run.ensemble * split_.team().sets + run.set) * slot.size + element;
    return static_cast<char*>(slot.gradient) + offset * bytes_of(dtype_);
  }

  const Split& split_;
  const Dtype dtype_;
  const bool needs_spares_ = split_.any_starts_inside_set();
  Slot slots_[2 * NetworkProblem::kMaxStages];
  int count_ = 0;
  Index total_size_ = 0, vector_size_ = 0;
};

}  // namespace marlx::cpu::MARLX_TARGET
