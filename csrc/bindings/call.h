// Turns one call's Python arguments into views, refusing whatever a kernel could not run safely.
// marlx/_ops/slots.py describes the slots.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "bindings/backends.h"
#include "bindings/tensor.h"
#include "bindings/torch_threads.h"

namespace marlx::bindings {

// What every entry point takes. All the handles but `tables`, which may be None, are lists or
// tuples.
struct Arguments {
  py::handle tensors, codes, constants, tables;
  bool ensemble;
  // allow_tf32, and Tensor::new_empty's allocator.
  py::handle where;
};

inline size_t length(py::handle sequence) {
  require(PyList_Check(sequence.ptr()) || PyTuple_Check(sequence.ptr()));
  return PySequence_Fast_GET_SIZE(sequence.ptr());
}

inline py::handle item(py::handle sequence, size_t index) {
  require(index < length(sequence));
  return PySequence_Fast_GET_ITEM(sequence.ptr(), index);
}

// Whether a data tensor has a step axis before its agent axis.
enum class Axes { kRows, kSteps };

class Call final : Workspace {
 public:
  // The first weight, which tells the number of sets, is in `weight_slot`.
  Call(const Arguments& arguments, size_t data_slots, size_t weight_slot, Axes axes)
      : Call(arguments, given(arguments.tensors), data_slots, weight_slot, axes) {}

  // With `slots` in place of the arguments' tensors.
  Call(const Arguments& arguments, std::vector<Tensor> slots, size_t data_slots, size_t weight_slot,
       Axes axes)
      : arguments_(arguments), lead_(arguments.ensemble), slots_(std::move(slots)) {
    require(slots_.size() > weight_slot && slots_[0] && slots_[weight_slot]);
    const Tensor &x = slots_[0], &weight = slots_[weight_slot];
    row_axes_ = x.ndim() - (axes == Axes::kSteps ? 3 : 2);
    stack_axes_ = !lead_ && weight.ndim() == 2 ? 0 : lead_ + 1;
    require(row_axes_ >= lead_ && weight.ndim() == stack_axes_ + 2);
    dtype = dtype_of(x);
    steps = axes == Axes::kSteps ? x.size(-3) : 1;
    team.ensembles = lead_ ? x.size(0) : 1;
    team.sets = team.agents = stack_axes_ ? weight.size(-3) : 1;
    if (!arguments.tables.is_none()) team.agents = item(arguments.tables, 0).cast<Index>();
    for (size_t i = 0; i < data_slots && team.agents == 1 && arguments.tables.is_none(); ++i) {
      if (slots_[i] && slots_[i].ndim() > 1) team.agents = slots_[i].size(-2);
    }
    require(
        steps <= kMaxAxisSize && team.agents <= kMaxAxisSize && x.size(-1) <= kMaxAxisSize &&
        is_within_max_elements(x.sizes().first(x.ndim() - 2), larger(team.agents, 1) * x.size(-1)));
    for (int axis = lead_; axis < row_axes_; ++axis) team.rows *= x.size(axis);
    require(!slots_[1] || (slots_[1].ndim() > 1 && slots_[1].size(-2) == team.agents));
    team.active = flags(1, axes);
  }

  size_t slot_count() const { return slots_.size(); }
  const Tensor& slot(size_t index) const { return slots_[index]; }
  bool has_copied_parameters() const { return has_copied_parameters_; }
  bool is_empty() const { return team.total_rows() * steps == 0; }

  // The sizes of the weight in a slot, which must be positive and within the limits.
  std::pair<Index, Index> out_and_in(size_t index) const {
    const Tensor& weight = slots_[index];
    require(weight && weight.ndim() == stack_axes_ + 2 && weight.size(-2) > 0 &&
            weight.size(-1) > 0);
    require(std::ranges::max(weight.sizes().subspan(lead_)) <= kMaxAxisSize &&
            is_within_max_elements(weight.sizes()));
    return {weight.size(-2), weight.size(-1)};
  }

  // Reads marlx/_ops/team.py's kernel_tables.
  void read_tables(Index in, Index out) {
    if (!arguments_.tables.is_none()) {
      const Tensor groups = keep(Tensor::given(item(arguments_.tables, 1)));
      require(!groups || (groups.has_dtype({kDLInt, 32, 1}) && groups.is_on(x().device()) &&
                          groups.numel() == team.agents + team.sets + 1));
      team.groups = static_cast<const std::int32_t*>(groups.data());
      team.input_mask = mask(item(arguments_.tables, 2), in);
      team.output_mask = mask(item(arguments_.tables, 3), out);
    }
    require(team.groups || team.sets == 1 || team.sets == team.agents);
  }

  Batch data(size_t index, Axes axes, Index features) {
    return view(slots_[index], axes, features, x().dtype());
  }
  Batch flags(size_t index, Axes axes) { return view(slots_[index], axes, 1, kBool); }
  Batch words(size_t index, Axes axes) { return view(slots_[index], axes, 1, {kDLInt, 64, 1}); }
  Batch gradient_in(const Tensor& grad, Axes axes, Index features) {
    return view(grad, axes, features, x().dtype());
  }

  // `in` is 0 for a vector.
  Parameter parameter(size_t index, Index out, Index in = 0) {
    Tensor tensor = slots_[index];
    if (!tensor) return {};
    require(tensor.ndim() == stack_axes_ + (in ? 2 : 1) &&
            (!lead_ || tensor.size(0) == team.ensembles) &&
            (!stack_axes_ || tensor.size(lead_) == team.sets) && tensor.size(stack_axes_) == out &&
            (!in || tensor.size(-1) == in) && tensor.has_dtype(x().dtype()) &&
            tensor.is_on(x().device()));
    if (!in && out > 1 && tensor.stride(-1) != 1) tensor = keep(tensor.contiguous_copy());
    has_copied_parameters_ |= !tensor.object().is(item(arguments_.tensors, index));
    return {tensor.data(), lead_ ? tensor.stride(0) : 0, stack_axes_ ? tensor.stride(lead_) : 0,
            in ? tensor.stride(-2) : 1, in ? tensor.stride(-1) : 0};
  }

  // Allocates per-agent data, appends it to `results` and returns its view.
  Batch new_data(py::list& results, Axes axes, Index features) {
    std::vector<Index> sizes;
    sizes.reserve(row_axes_ + 3);
    sizes.assign(x().sizes().begin(), x().sizes().begin() + row_axes_);
    if (axes == Axes::kSteps) sizes.push_back(steps);
    sizes.insert(sizes.end(), {team.agents, features});
    check_result_size("output", sizes);
    const Tensor tensor = new_empty(sizes);
    results.append(tensor.object());
    return view(tensor, axes, features, x().dtype());
  }

  // Both append the gradient of the slot that is next in `results`, or None if it is not needed.
  Batch new_data_gradient(py::list& results, py::handle needs, Axes axes, Index features) {
    return skips(results, needs) ? Batch{} : new_data(results, axes, features);
  }
  void* new_parameter_gradient(py::list& results, py::handle needs) {
    if (skips(results, needs)) return nullptr;
    const Tensor gradient = new_empty(slots_[results.size()].sizes());
    if (is_empty()) gradient.object().attr("zero_")();
    results.append(gradient.object());
    return gradient.data();
  }

  void* new_saved(py::list& results, Index per_row) {
    check_result_size("saved values", std::array{team.total_rows(), per_row});
    const Index size[] = {team.total_rows() * per_row};
    const Tensor saved = new_empty(size, x().element_bytes() < 4);
    results.append(saved.object());
    return saved.data();
  }

  void* saved(py::handle object, Index per_row) {
    Tensor saved = Tensor::given(object);
    const auto bits = static_cast<std::uint8_t>(dtype == Dtype::kFloat64 ? 64 : 32);
    require(is_within_max_elements(std::array{team.total_rows(), per_row}));
    require(saved && saved.ndim() == 1 && saved.size(0) == team.total_rows() * per_row &&
            saved.has_dtype({kDLFloat, bits, 1}) && saved.is_on(x().device()));
    return keep(saved.broadcast_stride(0) > 1 ? saved.contiguous_copy() : saved).data();
  }

  const Backend& backend() const {
    const DLDeviceType device = x().device().device_type;
    require(device == kDLCPU || device == kDLCUDA);
    return backend_for(device == kDLCUDA);
  }

  template <class Problem>
  void run(void (*Backend::*kernel)(const Problem&, const Context&), Problem& problem) {
    const auto launch = backend().*kernel;
    if (is_empty()) return;
    problem.dtype = dtype;
    problem.team = team;
    const Context context{*this, TorchThreads::get().available(), x().device().device_id,
                          x().current_stream(), item(arguments_.where, 0).cast<bool>()};
    const py::gil_scoped_release release;
    launch(problem, context);
  }

  Dtype dtype;
  Team team;
  Index steps;

 private:
  static constexpr DLDataType kBool{kDLBool, 8, 1};

  static std::vector<Tensor> given(py::handle objects) {
    std::vector<Tensor> tensors(length(objects));
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = Tensor::given(item(objects, i));
    return tensors;
  }

  static Dtype dtype_of(const Tensor& x) {
    if (x.has_dtype({kDLFloat, 32, 1})) return Dtype::kFloat32;
    if (x.has_dtype({kDLFloat, 64, 1})) return Dtype::kFloat64;
    if (x.has_dtype({kDLFloat, 16, 1})) return Dtype::kFloat16;
    require(x.has_dtype({kDLBfloat, 16, 1}));
    return Dtype::kBfloat16;
  }

  const Tensor& x() const { return slots_[0]; }

  Tensor new_empty(Sizes sizes, bool as_float32 = false) const {
    return x().new_empty(item(arguments_.where, 1), sizes, as_float32);
  }

  Tensor keep(Tensor tensor) {
    if (tensor) temporaries_.push_back(tensor.object());
    return tensor;
  }

  bool skips(py::list& results, py::handle needs) const {
    const size_t index = results.size();
    if (slots_[index] && item(needs, index).cast<bool>()) return false;
    results.append(py::none());
    return true;
  }

  Batch view(const Tensor& tensor, Axes axes, Index features, DLDataType type) {
    if (!tensor) return {};
    const bool has_steps = axes == Axes::kSteps;
    require(tensor.ndim() == row_axes_ + has_steps + 2 &&
            std::ranges::equal(tensor.sizes().first(row_axes_), x().sizes().first(row_axes_)) &&
            (!has_steps || tensor.size(-3) == steps) &&
            (tensor.size(-2) == 1 || tensor.size(-2) == team.agents) &&
            tensor.size(-1) == features && tensor.has_dtype(type) && tensor.is_on(x().device()));
    if (tensor.numel() == 0) return {};
    // The batch axes become one, or the tensor is copied if its strides do not allow that.
    Index row_stride = 0, rows = 1;
    for (int axis = row_axes_ - 1; axis >= lead_; --axis) {
      if (tensor.size(axis) == 1) continue;
      if (rows == 1) row_stride = tensor.stride(axis);
      if (tensor.stride(axis) != rows * row_stride) {
        return view(keep(tensor.contiguous_copy()), axes, features, type);
      }
      rows *= tensor.size(axis);
    }
    return {tensor.data(),
            lead_ ? tensor.stride(0) : 0,
            row_stride,
            has_steps ? tensor.stride(-3) : 0,
            tensor.broadcast_stride(-2),
            features == 1 ? 1 : tensor.stride(-1)};
  }

  Batch mask(py::handle object, Index features) {
    const Tensor tensor = keep(Tensor::given(object));
    if (!tensor) return {};
    require(tensor.ndim() == 2 && (tensor.size(0) == 1 || tensor.size(0) == team.agents) &&
            tensor.size(1) == features && tensor.broadcast_stride(1) == (features > 1) &&
            tensor.has_dtype(kBool) && tensor.is_on(x().device()));
    return {tensor.data(), 0, 0, 0, tensor.broadcast_stride(0), 1};
  }

  void* take(Index bytes) override {
    if (x().device().device_type == kDLCPU && !small_is_taken_ && bytes <= Index{sizeof small_}) {
      small_is_taken_ = true;
      return small_;
    }
    check_scratch_size(bytes);
    const py::gil_scoped_acquire acquire;
    const Index size[] = {ceil_div(bytes + kAlignment, x().element_bytes())};
    const Index address = reinterpret_cast<Index>(keep(new_empty(size)).data());
    return reinterpret_cast<void*>(round_up(address, kAlignment));
  }

  const Arguments& arguments_;
  const int lead_;  // 1 with an ensemble axis
  int row_axes_;    // the ensemble and batch axes
  int stack_axes_;  // the parameters' ensemble and set axes
  std::vector<Tensor> slots_;
  std::vector<py::object> temporaries_;
  bool has_copied_parameters_ = false;
  // Spares small calls an allocation, which would be a tenth of their time.
  bool small_is_taken_ = false;
  alignas(kAlignment) char small_[32 * 1024];
};

}  // namespace marlx::bindings
