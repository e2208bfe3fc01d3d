// The network's entry points; marlx/_ops/network_slots.py describes the slots and the codes.
#pragma once

#include <vector>

#include "bindings/call.h"
#include "math/activations.h"

namespace marlx::bindings {

// Reads a list from front to back.
template <class Number>
class Reader {
 public:
  explicit Reader(py::handle list) : list_(list) {}
  Number next() { return item(list_, position_++).template cast<Number>(); }
  Number next(Number least, Number most) {
    const Number number = next();
    require(number >= least && number <= most);
    return number;
  }
  bool is_done() const { return position_ == length(list_); }

 private:
  py::handle list_;
  size_t position_ = 0;
};

// Checks every size and index that the kernel relies on.
class Network {
 public:
  static constexpr int kMaxPorts = NetworkProblem::kMaxPorts;
  // The first input, the absent `active`, the keys, and the other inputs.
  static constexpr size_t kKeysSlot = 2, kDataSlots = 2 + kMaxPorts;

  enum Layout { kRows, kEntities, kImages };
  static Axes axes_of(const Arguments& arguments) {
    return item(arguments.codes, 0).cast<int>() == kEntities ? Axes::kSteps : Axes::kRows;
  }

  Network(Call& call, const Arguments& arguments)
      : codes_(arguments.codes),
        constants_(arguments.constants),
        axes_(axes_of(arguments)),
        parameters_(call.slot_count() - kDataSlots),
        is_used_(parameters_.size()) {
    require(arguments.tables.is_none() && !call.slot(1) && call.backend().network_forward);
    stages_.reserve(NetworkProblem::kMaxStages);
    layout_ = static_cast<Layout>(codes_.next(kRows, kImages));
    if (layout_ == kImages) {
      Image& image = images_[0];
      image = {codes_.next(1, kMaxAxisSize), codes_.next(1, kMaxAxisSize)};
      input_is_planar_ = codes_.next(0, 1), output_is_planar_ = codes_.next(0, 1);
    }
    problem_.input_count = codes_.next(1, layout_ == kImages ? 1 : kMaxPorts);
    for (int p = 0; p < kMaxPorts; ++p) {
      require(bool(call.slot(input_slot(p))) == (p < problem_.input_count));
      if (p < problem_.input_count) add_input(call, p);
    }
    for (Index count = codes_.next(1, NetworkProblem::kMaxStages - problem_.input_count);
         count--;) {
      add_stage(call);
    }
    problem_.stages = stages_.data(), problem_.stage_count = stages_.size();
    problem_.output_count = codes_.next(1, kMaxPorts);
    for (int p = 0; p < problem_.output_count; ++p) {
      outputs_[p].stage = codes_.next(problem_.input_count, problem_.stage_count - 1);
    }
    require(codes_.is_done() && (layout_ == kImages) == has_convolution_);
    require(std::ranges::count(is_used_, false) == 0);
    call.read_tables(0, 0);
    call.steps = 1;
    problem_.random_keys = call.words(kKeysSlot, axes_);
    require(!is_random_ || call.slot(kKeysSlot));
    problem_.inputs = inputs_, problem_.outputs = outputs_;
    problem_.connect();
  }
  Network(const Network&) = delete;

  py::list forward(Call& call, bool save) {
    py::list results;
    for (Port& port : std::span(outputs_, problem_.output_count)) {
      port.values = in_layout(call, port, output_is_planar_, [&](Index features) {
        return call.new_data(results, axes_, features);
      });
    }
    if (save) problem_.saved = call.new_saved(results, problem_.saved_per_row);
    call.run(&Backend::network_forward, problem_);
    return results;
  }

  py::list backward(Call& call, py::handle saved, py::handle grads, py::handle needs) {
    problem_.saved = call.saved(saved, problem_.saved_per_row);
    Tensor given[kMaxPorts];
    for (int p = 0; p < problem_.output_count; ++p) {
      given[p] = Tensor::given(item(grads, p));
      outputs_[p].gradient = in_layout(call, outputs_[p], output_is_planar_, [&](Index features) {
        return call.gradient_in(given[p], axes_, features);
      });
    }
    py::list results;
    for (int p = 0; p < problem_.input_count; ++p) {
      while (results.size() < input_slot(p)) results.append(py::none());
      inputs_[p].gradient = in_layout(call, inputs_[p], input_is_planar_, [&](Index features) {
        return call.new_data_gradient(results, needs, axes_, features);
      });
    }
    while (results.size() < kDataSlots) results.append(py::none());
    for (Parameter& parameter : parameters_) {
      parameter.gradient = call.new_parameter_gradient(results, needs);
    }
    for (const Stage& stage : stages_) require(call.is_empty() || has_its_gradients(stage));
    call.run(&Backend::network_backward, problem_);
    return results;
  }

  // For PreparedCall, which takes one input and one output of plain rows.
  Index input_width() const {
    require(layout_ == kRows && problem_.input_count == 1 && problem_.output_count == 1 &&
            !is_random_);
    return stages_[0].width;
  }
  py::object infer(Call& call) const {
    NetworkProblem problem = problem_;
    py::list results;
    const int last = outputs_[0].stage;
    Port input{0, call.data(0, axes_, stages_[0].width), {}};
    Port output{last, call.new_data(results, axes_, stages_[last].width), {}};
    problem.inputs = &input, problem.outputs = &output;
    call.run(&Backend::network_forward, problem);
    return results[0];
  }

 private:
  struct Image {
    Index height, width;
  };

  static size_t input_slot(int port) { return port == 0 ? 0 : kKeysSlot + port; }

  // `view(features)` gives the tensor of a port. An image is one row of it, in either order.
  template <class View>
  Batch in_layout(Call& call, const Port& port, bool is_planar, View view) const {
    const Stage& stage = stages_[port.stage];
    call.steps = layout_ == kEntities ? stage.lines : 1;
    if (layout_ != kImages) return view(stage.width);
    Batch batch = view(stage.lines * stage.width);
    const bool is_apart = is_planar && stage.lines > 1 && stage.width > 1;
    batch.step = batch.feature * (is_apart ? 1 : stage.width);
    batch.feature *= is_apart ? stage.lines : 1;
    return batch;
  }

  void add_input(Call& call, int p) {
    const Tensor& x = call.slot(input_slot(p));
    require(x.ndim() == call.slot(0).ndim());
    Stage& stage = stages_.emplace_back();
    stage.lines = layout_ == kEntities ? x.size(-3) : 1;
    stage.width = x.size(-1);
    if (layout_ == kImages) {
      stage.lines = images_[0].height * images_[0].width;
      stage.width /= stage.lines;
    }
    check_size(stage);
    inputs_[p].stage = p;
    inputs_[p].values = in_layout(call, inputs_[p], input_is_planar_, [&](Index features) {
      return call.data(input_slot(p), axes_, features);
    });
  }

  static void check_size(const Stage& stage) {
    require(stage.lines > 0 && stage.width > 0 && stage.lines <= kMaxAxisSize &&
            stage.width <= kMaxAxisSize / stage.lines);
  }

  void add_stage(Call& call) {
    const int s = stages_.size();
    Stage& stage = stages_.emplace_back();
    stage.kind = static_cast<Stage::Kind>(codes_.next(Stage::kInput + 1, Stage::kKinds - 1));
    stage.source_count = codes_.next(1, Stage::kMaxSources);
    for (int i = 0; i < stage.source_count; ++i) stage.sources[i] = codes_.next(0, s - 1);
    const Stage& first = source(stage, 0);
    stage.lines = first.lines, stage.width = first.width;
    if (layout_ == kImages) images_[s] = images_[stage.sources[0]];
    require(stage.source_count == 1 || stage.kind >= Stage::kAdd);
    read_options(call, stage, images_[s]);
    check_size(stage);
  }

  const Stage& source(const Stage& stage, int i) const { return stages_[stage.sources[i]]; }
  bool is_input(const Stage& stage, int i) const { return source(stage, i).kind == Stage::kInput; }

  void read_options(Call& call, Stage& stage, Image& image) {
    const Stage& first = source(stage, 0);
    switch (stage.kind) {
      case Stage::kLinear:
      case Stage::kConvolution:
        return read_product(call, stage, image);
      case Stage::kActivation: {
        const int code = static_cast<int>(codes_.next(0, math::Activations::kCount - 1));
        stage.activation = {code, constants_.next(), math::keeps_output(code)};
        return;
      }
      case Stage::kDropout:
        stage.dropout = read_probability();
        return;
      case Stage::kNorm: {
        stage.weight = vector(call, stage), stage.bias = vector(call, stage);
        const Index width = codes_.next();
        require(width == 0 || width == stage.width);
        stage.norm = {codes_.next(0, 1) != 0, constants_.next()};
        return;
      }
      case Stage::kBatchNorm:
        return read_batch_norm(call, stage);
      case Stage::kAdd:
      case Stage::kMultiply:
        require(stage.source_count == 2 && source(stage, 1).lines == stage.lines);
        return require(source(stage, 1).width == stage.width ||
                       (stage.kind == Stage::kMultiply && source(stage, 1).width == 1));
      case Stage::kConcat:
        for (int i = 1; i < stage.source_count; ++i) {
          require(source(stage, i).lines == stage.lines);
          stage.width += source(stage, i).width;
        }
        return;
      case Stage::kSlice: {
        const Index part = codes_.next(0, kMaxAxisSize),
                    parts = codes_.next(part + 1, kMaxAxisSize);
        require(stage.source_count == 1 && first.width % parts == 0);
        stage.width /= parts;
        stage.first_feature = part * stage.width;
        return;
      }
      case Stage::kPool:
        require(stage.source_count == 1 && layout_ == kEntities);
        stage.lines = 1, stage.averages = codes_.next(0, 1);
        return;
      default:
        return read_attention(stage);
    }
  }

  void read_product(Call& call, Stage& stage, Image& image) {
    const Index slot = codes_.next(0, parameters_.size() - 1);
    stage.width = call.out_and_in(kDataSlots + slot).first;
    stage.bias = vector(call, stage);
    if (stage.kind == Stage::kConvolution) {
      require(layout_ == kImages);
      has_convolution_ = true;
      stage.convolution = {read_sliding(image.height), read_sliding(image.width)};
      const auto& [down, across] = stage.convolution;
      require(down.kernel * across.kernel <= kMaxAxisSize);
      image = {down.outputs, across.outputs};
      stage.lines = image.height * image.width;
    }
    stage.weight = parameter(call, slot, stage.width, product_depth(stage, source(stage, 0)));
  }

  Sliding read_sliding(Index inputs) {
    const Index kernel = codes_.next(1, kMaxAxisSize), stride = codes_.next(1, kMaxAxisSize);
    const Index padding = codes_.next(0, kMaxAxisSize);
    require(inputs + 2 * padding >= kernel);
    const Index outputs = (inputs + 2 * padding - kernel) / stride + 1;
    require(outputs <= kMaxAxisSize);
    return {inputs, outputs, kernel, stride, padding};
  }

  void read_batch_norm(Call& call, Stage& stage) {
    stage.weight = vector(call, stage), stage.bias = vector(call, stage);
    stage.batch_norm = {vector(call, stage), vector(call, stage), codes_.next(0, 1) != 0,
                        constants_.next()};
    require(stage.batch_norm.mean != &Stage::kAbsent &&
            stage.batch_norm.variance != &Stage::kAbsent);
    if (!stage.batch_norm.is_of_batch) return;
    require(layout_ == kRows && is_input(stage, 0) && call.team.sets == call.team.agents &&
            call.slot(0).element_bytes() >= 4 &&
            (call.is_empty() || inputs_[stage.sources[0]].values.feature == 1));
  }

  void read_attention(Stage& stage) {
    require(layout_ == kEntities && stage.source_count >= 3);
    const Stage &query = source(stage, 0), &key = source(stage, 1), &value = source(stage, 2);
    stage.attention = {codes_.next(1, query.width), codes_.next(0, 1) != 0, codes_.next(0, 1) != 0,
                       constants_.next(), read_probability()};
    stage.width = value.width;
    require(key.width == query.width && key.lines == value.lines &&
            key.width % stage.attention.heads == 0 && value.width % stage.attention.heads == 0 &&
            key.lines <= kMaxAxisSize / query.lines);
    if (stage.source_count == 3) return;
    const Stage& mask = source(stage, 3);
    require(mask.width == key.lines && (mask.lines == 1 || mask.lines == query.lines));
  }

  double read_probability() {
    const double probability = constants_.next(0, 1);
    require(probability < 1);
    is_random_ |= probability > 0;
    return probability;
  }

  const Parameter* vector(Call& call, const Stage& stage) {
    const Index slot = codes_.next(-1, parameters_.size() - 1);
    return slot < 0 ? &Stage::kAbsent : parameter(call, slot, stage.width, 0);
  }
  // Each slot serves one stage, which writes all of its gradient.
  const Parameter* parameter(Call& call, Index slot, Index out, Index in) {
    require(!is_used_[slot] && call.slot(kDataSlots + slot));
    is_used_[slot] = true;
    return &(parameters_[slot] = call.parameter(kDataSlots + slot, out, in));
  }

  // Masks and statistics get no gradient, and BatchNorm in training needs its parameters'.
  bool has_its_gradients(const Stage& stage) const {
    const auto is_constant = [&](int i) {
      return is_input(stage, i) && !inputs_[stage.sources[i]].gradient.data;
    };
    if (stage.kind == Stage::kAttention) return stage.source_count == 3 || is_constant(3);
    if (stage.kind == Stage::kMultiply)
      return source(stage, 1).width == stage.width || is_constant(1);
    if (stage.kind != Stage::kBatchNorm) return true;
    const Stage::BatchNorm& norm = stage.batch_norm;
    return !norm.mean->gradient && !norm.variance->gradient &&
           (!norm.is_of_batch || is_constant(0) ||
            (stage.weight->gradient && stage.bias->gradient));
  }

  Reader<Index> codes_;
  Reader<double> constants_;
  const Axes axes_;
  Layout layout_;
  bool input_is_planar_ = false, output_is_planar_ = false;
  bool is_random_ = false, has_convolution_ = false;
  std::vector<Parameter> parameters_;
  std::vector<bool> is_used_;
  std::vector<Stage> stages_;
  Image images_[NetworkProblem::kMaxStages];
  Port inputs_[kMaxPorts], outputs_[kMaxPorts];
  NetworkProblem problem_;
};

inline py::list network_forward(const Arguments& arguments, bool save) {
  Call call(arguments, Network::kDataSlots, Network::kDataSlots, Network::axes_of(arguments));
  return Network(call, arguments).forward(call, save);
}

inline py::list network_backward(const Arguments& arguments, py::handle saved, py::handle grads,
                                 py::handle needs) {
  Call call(arguments, Network::kDataSlots, Network::kDataSlots, Network::axes_of(arguments));
  return Network(call, arguments).backward(call, saved, grads, needs);
}

// Which stages forward saves, from each one's kind, activation and sources.
inline std::vector<bool> saved_stages(
    const std::vector<std::tuple<int, int, std::vector<int>>>& wiring) {
  require(wiring.size() <= NetworkProblem::kMaxStages);
  std::vector<Stage> stages;
  for (const auto& [kind, activation, sources] : wiring) {
    require(sources.size() <= Stage::kMaxSources);
    Stage stage;
    stage.kind = static_cast<Stage::Kind>(kind);
    stage.activation = {activation, 0, math::keeps_output(activation)};
    for (const int source : sources) {
      require(source >= 0 && source < std::ssize(stages));
      stage.sources[stage.source_count++] = source;
    }
    stages.push_back(stage);
  }
  NetworkProblem problem;
  problem.stages = stages.data(), problem.stage_count = stages.size();
  problem.connect();
  std::vector<bool> saved;
  for (const Stage& stage : stages) saved.push_back(stage.saved_offset >= 0);
  return saved;
}

}  // namespace marlx::bindings
