// The buffer type that holds repacked weights.
//
// A buffer is an ordinary range of addresses, but its pages are never touched, and so take no memory:
// each tensor's weights are in a Tilewise layer. If ggml turns out to need a tensor itself, for a view or
// for an operation that we decline, the layer writes the original bytes back to the tensor's address.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "host.h"
#include "tilewise.h"

namespace tilewise {

class Weight {
  public:
    explicit Weight(const ggml_tensor* tensor) : tensor(*tensor) {}

    // Null if the tensor is not packed.
    const tilewise_linear* layer() const { return packed.get(); }

    // Replaces all the bytes of the tensor, and packs them if Tilewise can.
    void set(const void* bytes);
    // Makes the tensor's own address hold its bytes. Any number of threads may call this at once.
    void unpack();
    // The same, for a caller that is about to change those bytes.
    void unpack_and_drop_layer();

  private:
    // A copy, since the context that holds the original may be freed before the buffer is.
    const ggml_tensor tensor;
    std::unique_ptr<tilewise_linear, decltype(&tilewise_linear_free)> packed{nullptr, tilewise_linear_free};
    std::atomic<bool> is_unpacked{true};
    std::mutex unpacking;
};

// `extension` is what ggml asks about the operations on such buffers.
void register_buffer_type(ggml::cpu::extra_buffer_type* extension);

bool is_in_our_buffer(const ggml_tensor* tensor);

// The weight that `tensor` is, or is a view of. Null if it is not in one of our buffers.
Weight* weight_under(const ggml_tensor* tensor);

}  // namespace tilewise
