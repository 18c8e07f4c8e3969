// A "cuda" backend for the CPU build of torch. A tensor on cuda:N is host memory with that label.
// Every operation arrives at `run`, which refuses what CUDA would refuse, shows the tensors to the
// CPU's kernel as CPU tensors, and labels them again.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_set>

namespace {
using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IValue;
using c10::Stream;
using Stack = torch::jit::Stack;

// The autograd engine asks for the count before Python can set it, so there is room for any machine.
constexpr DeviceIndex kMostDevices = 8;
DeviceIndex visible = kMostDevices;
thread_local DeviceIndex current = 0;

const Device kHost(c10::kCPU);
Device card(DeviceIndex index) { return Device(c10::kCUDA, index < 0 ? current : index); }

// Memory

std::mutex pinned_lock;
std::unordered_set<const void*> pinned;

bool is_pinned(const void* address) {
  std::lock_guard<std::mutex> hold(pinned_lock);
  return pinned.count(address);
}

struct PinnedMemory : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* address = c10::alloc_cpu(bytes);
    std::lock_guard<std::mutex> hold(pinned_lock);
    pinned.insert(address);
    return {address, address, release, kHost};
  }
  static void release(void* address) {
    std::lock_guard<std::mutex> hold(pinned_lock);
    pinned.erase(address);
    c10::free_cpu(address);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} pinned_memory;

struct CardMemory : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* address = c10::alloc_cpu(bytes);
    return {address, address, c10::free_cpu, card(current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} card_memory;

// Labels

struct Labelled : c10::TensorImpl {
  static constexpr auto device_field = &Labelled::device_opt_;  // torch has no setter for it.
};

void label(const Tensor& tensor, Device device) {
  c10::TensorImpl* inside = tensor.unsafeGetTensorImpl();
  inside->*Labelled::device_field = device;
  inside->_change_backend_component_keys(device);
  if (inside->has_storage()) {
    auto* storage = inside->unsafe_storage().unsafeGetStorageImpl();
    storage->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  }
}

std::vector<Tensor> tensors_in(const IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) return {value.toTensor()};
  std::vector<Tensor> found;
  if (value.isList())
    for (const IValue& item : value.toListRef())
      for (const Tensor& tensor : tensors_in(item)) found.push_back(tensor);
  return found;
}

class ShownAsHost {
  std::vector<std::pair<Tensor, Device>> labels;

 public:
  explicit ShownAsHost(const std::vector<Tensor>& tensors) {
    for (const Tensor& tensor : tensors) labels.emplace_back(tensor, tensor.device());
    for (const Tensor& tensor : tensors) label(tensor, kHost);
  }
  ~ShownAsHost() {
    for (auto& [tensor, device] : labels) label(tensor, device);
  }
};

// Graphs. As on a card, a graph knows addresses, and not what later becomes of their tensors.

struct Launch {
  c10::OperatorHandle operation;
  Stack arguments;
  std::vector<Tensor> results;
};
std::vector<std::vector<Launch>> graphs;
bool capturing = false;

Tensor same_memory(const Tensor& tensor) {
  c10::TensorImpl* inside = tensor.unsafeGetTensorImpl();
  if (!tensor.defined() || inside->is_wrapped_number()) return tensor;
  return Tensor(inside->shallow_copy_and_detach(inside->version_counter(), true));
}

IValue same_memory(const IValue& value) {
  if (value.isTensor()) return same_memory(value.toTensor());
  if (!value.isList()) return value;
  auto items = value.toList().copy();
  for (size_t at = 0; at < items.size(); at++) items.set(at, same_memory(items.get(at)));
  return items;
}

bool waits_for_the_card(const std::string& name) {
  static const std::unordered_set<std::string> names{
      "aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select", "aten::_unique2"};
  return names.count(name);
}

// Operations

void run(const c10::OperatorHandle& operation, Stack* stack) {
  const c10::FunctionSchema& schema = operation.schema();
  const std::string& name = schema.name();
  const bool is_copy = name == "aten::copy_";
  const size_t base = stack->size() - schema.arguments().size();

  Launch launch{operation, {}, {}};
  std::vector<Tensor> on_cards;
  std::optional<Device> asked;
  bool uses_pageable = false;
  for (size_t at = base; at < stack->size(); at++) {
    IValue& value = (*stack)[at];
    const c10::Argument& argument = schema.arguments()[at - base];
    if (capturing) launch.arguments.push_back(same_memory(value));
    if (value.isDevice() && value.toDevice().is_cuda()) {
      asked = card(value.toDevice().index());
      TORCH_CHECK(asked->index() < visible, "CUDA error: invalid device ordinal");
      value = kHost;
    }
    for (const Tensor& tensor : tensors_in(value)) {
      const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
      if (!tensor.is_cuda() && tensor.dim() == 0 && !is_written && !is_copy) continue;  // A scalar.
      const bool belongs = tensor.is_cuda() ? on_cards.empty() || on_cards[0].device() == tensor.device()
                                            : argument.name() == "indices";
      TORCH_CHECK(belongs || is_copy, "Expected all tensors to be on the same device, but ", name,
                  " got `", argument.name(), "` on ", tensor.device());
      if (tensor.is_cuda()) on_cards.push_back(tensor);
      else uses_pageable |= !is_pinned(tensor.storage().data());
    }
  }
  TORCH_CHECK(!capturing || !(uses_pageable || waits_for_the_card(name)),
              "CUDA error: operation not permitted when stream is capturing: ", name);

  const Device device = asked.value_or(on_cards.empty() ? card(current) : on_cards[0].device());
  {
    ShownAsHost shown(on_cards);
    at::AutoDispatchBelowADInplaceOrView no_second_autograd;
    operation.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  for (size_t at = base; at < stack->size() && !is_copy; at++)
    for (const Tensor& result : tensors_in((*stack)[at])) {
      label(result, device);
      if (capturing && !schema.returns()[at - base].alias_info()) launch.results.push_back(same_memory(result));
    }

  const bool only_allocates = name.starts_with("aten::empty") || name == "aten::resize_";
  if (capturing && !only_allocates && (schema.is_mutable() || !launch.results.empty()))
    graphs.back().push_back(std::move(launch));
}

void replay(int64_t graph) {
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  for (Launch& launch : graphs.at(graph)) {
    Stack stack = launch.arguments;
    run(launch.operation, &stack);
    auto place = launch.results.begin();
    for (const IValue& value : stack)
      for (const Tensor& result : tensors_in(value))
        if (place != launch.results.end()) (place++)->copy_(result);
  }
}

// What torch asks of a backend. Work is done when it is launched, so streams and events are empty.

struct Devices : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kMostDevices; }
  Device getDevice() const override { return card(current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current = card(device.index()).index(); }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, card(device.index())); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool isStreamCapturing(const Stream&) const override { return capturing; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Devices);
}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) { c10::SetAllocator(kCUDA, &card_memory); }
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return visible; }
  DeviceIndex deviceCount() const override { return visible; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Device getDeviceFromPtr(void*) const override { return card(current); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &card_memory; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, all) { all.fallback(torch::CppFunction::makeFromBoxedFunction<&run>()); }
// copy_ has a kernel for every backend already, which the fallback does not replace.
TORCH_LIBRARY_IMPL(aten, CUDA, aten) { aten.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&run>()); }

TORCH_LIBRARY(simulated, simulated) {
  simulated.def("show", [](int64_t count) { visible = count; });
  simulated.def("select", [](int64_t index) { current = index; });
  simulated.def("selected", []() -> int64_t { return current; });
  simulated.def("is_capturing", [] { return capturing; });
  simulated.def("begin_capture", []() -> int64_t {
    capturing = true;
    graphs.emplace_back();
    return graphs.size() - 1;
  });
  simulated.def("end_capture", [] { capturing = false; });
  simulated.def("replay", &replay);
}
