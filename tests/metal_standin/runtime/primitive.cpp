// An MLX primitive that calls Python when it is evaluated. With it a kernel is a node of MLX's lazy graph, as on a Mac:
// mx.compile and mx.vmap trace it, and it learns the strides of its inputs only when it runs.
// Like MLX's own custom kernel it has no rule for gradients or for vmap.
#include <stdexcept>
#include <unordered_set>

#include "mlx/allocator.h"
#include "mlx/primitives.h"

namespace mx = mlx::core;

namespace {

struct ArrayView {
  const void* data;
  const int64_t* strides;
  int64_t offset;
  size_t data_size;
};

ArrayView view_of(const mx::array& x) {
  return {x.size() ? x.data<char>() : nullptr, x.strides().data(), x.offset(), x.data_size()};
}

// Gets the inputs, then the outputs. Gives true on success.
using Evaluate = bool (*)(const char* call, const ArrayView* arrays);

class PythonKernel : public mx::Primitive {
 public:
  PythonKernel(Evaluate evaluate, std::string call)
      : Primitive(mx::default_stream(mx::Device::cpu)), evaluate_(evaluate), call_(std::move(call)) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    mx::synchronize(stream());  // the inputs are only queued so far
    std::vector<ArrayView> arrays;
    for (const auto& input : inputs) arrays.push_back(view_of(input));
    for (auto& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      arrays.push_back(view_of(output));
    }
    if (!evaluate_(call_.c_str(), arrays.data())) throw std::runtime_error(failure);
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override { throw std::logic_error("no GPU"); }

  const char* name() const override { return "CustomKernel"; }

  static inline std::string failure;

 private:
  Evaluate evaluate_;
  std::string call_;
};

}  // namespace

// Turns `outputs`, which so far only tell shapes and dtypes, into the results of a new node.
extern "C" void standin_record(Evaluate evaluate, const char* call, mx::array** inputs, int input_count,
                               mx::array** outputs, int output_count) {
  std::vector<mx::array> arguments;
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (int i = 0; i < input_count; ++i) arguments.push_back(*inputs[i]);
  for (int i = 0; i < output_count; ++i) {
    shapes.push_back(outputs[i]->shape());
    dtypes.push_back(outputs[i]->dtype());
  }
  const auto results =
      mx::array::make_arrays(shapes, dtypes, std::make_shared<PythonKernel>(evaluate, call), arguments);
  for (int i = 0; i < output_count; ++i) *outputs[i] = results[i];
}

// Whether an operation that the arrays still wait for has float64, on the stream that `marker` waits for.
extern "C" int standin_has_float64(mx::array** marker, int, mx::array** arrays, int count) {
  std::vector<mx::array> waiting;
  for (int i = 0; i < count; ++i) waiting.push_back(*arrays[i]);
  std::unordered_set<std::uintptr_t> seen;
  while (!waiting.empty()) {
    const mx::array x = waiting.back();
    waiting.pop_back();
    if (!x.has_primitive() || !seen.insert(x.id()).second) continue;
    bool has_float64 = x.dtype() == mx::float64;
    for (const auto& input : x.inputs()) {
      has_float64 |= input.dtype() == mx::float64;
      waiting.push_back(input);
    }
    if (has_float64 && x.primitive().stream() == marker[0]->primitive().stream()) return true;
  }
  return false;
}

extern "C" void standin_set_failure(const char* message) { PythonKernel::failure = message; }
