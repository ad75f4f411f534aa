// Makes torch's C++ core (autograd, DDP, futures, pinned memory) believe in CUDA devices, and lets Python view
// one block of CPU memory as a CUDA tensor and as a CPU tensor.
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/Registry.h>
#include <torch/library.h>

#include <atomic>
#include <new>

namespace c10d {  // declared in a header that needs much else
class Timer {
 public:
  virtual ~Timer();
};
c10::Registry<c10::DeviceType, std::unique_ptr<Timer>, c10::Device>* TimerRegistry();
}  // namespace c10d

namespace {
using at::Tensor;
using namespace c10;

std::atomic<DeviceIndex> device_count{0};
std::atomic<StreamId> last_stream{0};
thread_local DeviceIndex active_device = 0;
thread_local StreamId active_stream = 0;  // 0 is the default stream

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return device_count > 0; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return active_device; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  // With these, torch chooses cuDNN's operators and layouts. Without them Inductor would add transposes.
  bool hasCuDNN() const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return true; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return true; }
  long versionCuDNN() const override { return 92400; }
  long versionRuntimeCuDNN() const override { return 92400; }
  long versionCuDNNFrontend() const override { return 92400; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};

// Work is done when it is queued, so streams are only names, and nothing ever has to wait.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(kCUDA, active_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) active_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream named(Device device, StreamId id) const {
    return Stream(Stream::UNSAFE, device.has_index() ? device : getDevice(), id);
  }
  Stream getStream(Device device) const override { return named(device, active_stream); }
  Stream getDefaultStream(Device device) const override { return named(device, 0); }
  Stream getNewStream(Device device, int) const override { return named(device, ++last_stream); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    return named(stream.device(), std::exchange(active_stream, stream.id()));
  }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

// A CUDA storage points into a CPU storage, which it keeps alive as its pointer's context.
void release(void* host) { delete static_cast<Storage*>(host); }

DataPtr borrow(const Storage& host, Device device) {
  return DataPtr(host.mutable_data(), new Storage(host), release, device);
}

Tensor laid_out_like(const Tensor& model, Storage storage, DispatchKey backend) {
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(backend), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return tensor;
}

Tensor on_host(const Tensor& tensor) {
  auto* host = tensor.storage().data_ptr().cast_context<Storage>(release);
  TORCH_CHECK(host, "the simulator did not allocate this CUDA tensor");
  return laid_out_like(tensor, *host, DispatchKey::CPU);
}

Tensor on_device(const Tensor& host, int64_t index) {
  DataPtr pointer = borrow(host.storage(), Device(kCUDA, index));
  Storage storage(Storage::use_byte_size_t(), host.storage().nbytes(), std::move(pointer), GetCPUAllocator(), true);
  return laid_out_like(host, std::move(storage), DispatchKey::CUDA);
}

// After an operator has resized `host`, which came from on_host(tensor).
void follow(const Tensor& tensor, const Tensor& host) {
  tensor.storage().set_data_ptr_noswap(borrow(host.storage(), tensor.device()));
  tensor.storage().set_nbytes(host.storage().nbytes());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
}
}  // namespace

TORCH_LIBRARY(simulator, library) {
  library.def("on_host", on_host);
  library.def("on_device", on_device);
  library.def("follow", follow);
  library.def("mark_as_number", [](const Tensor& tensor) { tensor.unsafeGetTensorImpl()->set_wrapped_number(true); });
}

extern "C" {
void install() {
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  impl::device_guard_impl_registry[size_t(kCUDA)].store(new Guard());
  // DDP times itself with CUDA events. It gets the CPU's timer.
  auto cpu_timer = [](Device) { return c10d::TimerRegistry()->Create(kCPU, Device(kCPU)); };
  c10d::TimerRegistry()->Register(kCUDA, cpu_timer, REGISTRY_PREFERRED);
}
void set_device_count(int count) { device_count = count; }
int get_device() { return active_device; }
void set_device(int index) { active_device = index; }
int get_stream() { return active_stream; }
void set_stream(int id) { active_stream = id; }
int new_stream() { return ++last_stream; }
}
