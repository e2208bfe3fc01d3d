// A call without gradients whose layers are parsed once, so that each call only reads x.
#pragma once

#include <optional>
#include <utility>

#include "bindings/call.h"
#include "bindings/snapshot.h"

namespace marlx::bindings {

// Family is Mlp or Network.
template <class Family>
class PreparedCall {
 public:
  // `arguments` are those of a call on the CPU. Later calls may differ in x's batch axes alone.
  PreparedCall(const Arguments& arguments, Index most_elements)
      : arguments_(arguments),
        most_elements_(most_elements),
        parameters_(py::list(), py::list(), parameters_of(arguments), false) {
    Call call(arguments, Family::kDataSlots, Family::kDataSlots, Axes::kRows);
    features_ = family_.emplace(call, arguments).input_width();
    const Tensor& x = call.slot(0);
    require(most_elements > 0 && !arguments.ensemble && !call.slot(1) &&
            x.device().device_type == kDLCPU);
    agents_ = x.size(-2), dtype_ = x.dtype();
    first_weight_ = item(arguments.tensors, Family::kDataSlots);
    // A copy of a parameter would go stale.
    is_usable_ = !call.has_copied_parameters();
    kept = std::exchange(parameters_.kept, py::list());  // one owner, as the collector expects
    for (py::handle object : {arguments.tables, arguments.where}) kept.append(object);
    arguments_.tensors = arguments_.codes = arguments_.constants = {};
  }

  // Whether the parameters still lie where they did.
  bool is_current() { return parameters_.holds(); }

  // y, or None if the general call has to take this x.
  py::object forward(py::handle x) {
    if (!Py_IS_TYPE(x.ptr(), reinterpret_cast<PyTypeObject*>(Torch::get().tensor_type.ptr())) ||
        !is_usable_ || !fits(x) || !is_current()) {
      return py::none();
    }
    Call call(arguments_, {Tensor::given(x), Tensor(), Tensor::known(first_weight_)}, 2, 2,
              Axes::kRows);
    return family_->infer(call);
  }

  py::list kept;

 private:
  static py::list parameters_of(const Arguments& arguments) {
    py::list parameters;
    for (size_t slot = Family::kDataSlots; slot < length(arguments.tensors); ++slot) {
      const py::handle tensor = item(arguments.tensors, slot);
      if (!tensor.is_none()) parameters.append(tensor);
    }
    return parameters;
  }

  bool fits(py::handle x) const {
    DLTensor view{};
    if (Torch::get().exchange->dltensor_from_py_object_no_sync(x.ptr(), &view) != 0) {
      PyErr_Clear();  // the general call names the fault
      return false;
    }
    const Sizes sizes(view.shape, view.ndim);
    return view.ndim >= 2 && sizes[view.ndim - 2] == agents_ && sizes.back() == features_ &&
           view.device.device_type == kDLCPU && view.dtype.code == dtype_.code &&
           view.dtype.bits == dtype_.bits &&
           is_within_max_elements(sizes, kMaxElements / most_elements_);
  }

  Arguments arguments_;
  Index most_elements_;
  Snapshot parameters_;
  std::optional<Family> family_;
  py::handle first_weight_;
  Index agents_, features_;
  DLDataType dtype_;
  bool is_usable_;
};

}  // namespace marlx::bindings
