// Stands in for TVM's Metal runtime, with the order of events of its `metal_device_api.mm`.
//
// A copy from the host goes through one of 64 staging buffers. A wait starts them over, and so does the 65th copy,
// which does not wait.
#include <tvm/runtime/device_api.h>

#include <cstring>
#include <string>

#include "driver.h"

using namespace tvm;
using namespace tvm::runtime;

extern "C" { Counts emulated_metal_counts; }
static Counts& counts = emulated_metal_counts;
static Queue& queue = *new Queue{counts};

struct Metal : DeviceAPI {
  std::string staging[64];
  size_t staged = 0;

  void SetDevice(Device) final {}

  void GetAttr(Device device, DeviceAttrKind kind, ffi::Any* value) final {
    if (kind == kExist) *value = int(device.device_id == 0);
    if (kind == kTotalGlobalMemory) *value = int64_t(setting("EMULATED_MEMORY", 2'000'000'000));
  }

  void* AllocDataSpace(Device, size_t size, size_t, DLDataType) final {
    void* address;
    if (posix_memalign(&address, 256, size)) TVM_FFI_THROW(InternalError) << "out of memory";
    return ++counts.allocations, memset(address, 0xFF, size);
  }

  void FreeDataSpace(Device, void* address) final { queue.finish(), free(address); }

  void StreamSync(Device, TVMStreamHandle) final {
    ++counts.waits, staged = 0;
    if (queue.finish()) TVM_FFI_THROW(InternalError) << "GPUError: an emulated error";
  }

  void CopyDataFromTo(const void* source, size_t source_offset, void* target, size_t target_offset, size_t size,
                      Device from_device, Device to_device, DLDataType, TVMStreamHandle) final {
    if (counts.error) TVM_FFI_THROW(InternalError) << "GPUError: an emulated error";
    const char* from = static_cast<const char*>(source) + source_offset;
    char* to = static_cast<char*>(target) + target_offset;
    if (to_device.device_type == kDLCPU) {
      ++counts.waits, counts.bytes_to_host += size, queue.finish(), memcpy(to, from, size);
    } else if (from_device.device_type == kDLCPU) {
      std::string& buffer = staging[staged++ % 64];
      if (buffer.size() < size) buffer.resize(size);
      ++counts.copies_to_device, memcpy(buffer.data(), from, size);
      queue.push([=, &buffer] { return memcpy(to, buffer.data(), size), true; });
    } else {
      queue.push([=] { return memcpy(to, from, size), true; });
    }
  }
};

extern "C" void* emulated_metal_device() { return static_cast<DeviceAPI*>(new Metal); }

extern "C" void emulated_metal_launch(const Launch& launch) {
  ++counts.launches, queue.push([launch = launch]() mutable { return launch.run(); });
}
