#include "weights.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <fstream>
#include <new>

#include "tensors.h"

namespace tilewise {
namespace {

ggml_backend_buffer_type buffer_type;

struct Buffer {
    void* start = nullptr;
    std::deque<Weight> weights;
    // For the line that is printed once every tensor has been set.
    size_t tensors_set = 0, tensors_packed = 0, bytes_packed = 0;
};

Buffer& state_of(ggml_backend_buffer_t buffer) { return *static_cast<Buffer*>(buffer->context); }

// Whether the bytes lie in a read-only, shared mapping of a file, as llama.cpp maps a model.
bool is_mapped_from_a_file(uintptr_t start, uintptr_t end) {
    std::ifstream maps("/proc/self/maps");
    uintptr_t first = 0, last = 0;
    char dash = 0;
    for (std::string modes, rest;
         maps >> std::hex >> first >> dash >> last >> modes && getline(maps, rest);) {
        if (first <= start && end <= last) return modes == "r--s";
    }
    return false;
}

// The file's pages of a packed tensor would otherwise count as a second copy until the model is freed.
// They stay in the page cache, and are mapped again if anything reads them.
void release_mapped_pages(const void* bytes, size_t size) {
    const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE)),
               start = reinterpret_cast<uintptr_t>(bytes);
    const size_t skipped = (page - start % page) % page;
    if (size >= skipped + page && is_mapped_from_a_file(start, start + size)) {
        madvise(const_cast<char*>(static_cast<const char*>(bytes)) + skipped, (size - skipped) / page * page,
                MADV_DONTNEED);
    }
}

ggml_status init_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor) try {
    if (!tensor->view_src) tensor->extra = &state_of(buffer).weights.emplace_back(tensor);
    return GGML_STATUS_SUCCESS;
} catch (const std::bad_alloc&) {
    return GGML_STATUS_ALLOC_FAILED;
}

void set_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* bytes, size_t offset,
                size_t size) {
    Weight& weight = *weight_under(tensor);
    if (tensor->view_src || size != host.size_of(tensor)) {
        weight.unpack_and_drop_layer();
        std::memcpy(static_cast<char*>(tensor->data) + offset, bytes, size);
        return;
    }
    weight.set(bytes);
    release_mapped_pages(bytes, size);

    Buffer& state = state_of(buffer);
    state.tensors_packed += weight.layer() ? 1 : 0;
    state.bytes_packed += weight.layer() ? size : 0;
    if (++state.tensors_set == state.weights.size()) {
        std::fprintf(stderr, "tilewise: took %zu weight tensors (%zu MiB) and flash attention, on %s\n",
                     state.tensors_packed, state.bytes_packed >> 20, tilewise_simd_tier());
    }
}

void get_tensor(ggml_backend_buffer_t, const ggml_tensor* tensor, void* bytes, size_t offset, size_t size) {
    Weight& weight = *weight_under(tensor);
    // Saving a model reads whole tensors, which need not stay unpacked afterwards.
    if (!tensor->view_src && weight.layer() &&
        tilewise_linear_weights(weight.layer(), bytes, size, nullptr) == TILEWISE_OK)
        return;
    weight.unpack();
    std::memcpy(bytes, static_cast<const char*>(tensor->data) + offset, size);
}

void memset_tensor(ggml_backend_buffer_t, ggml_tensor* tensor, uint8_t value, size_t offset, size_t size) {
    weight_under(tensor)->unpack_and_drop_layer();
    std::memset(static_cast<char*>(tensor->data) + offset, value, size);
}

void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    for (Weight& weight : state_of(buffer).weights) weight.unpack_and_drop_layer();
    std::memset(state_of(buffer).start, value, buffer->size);
}

void free_buffer(ggml_backend_buffer_t buffer) {
    munmap(state_of(buffer).start, buffer->size);
    delete &state_of(buffer);
}

ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) try {
    auto state = std::make_unique<Buffer>();
    state->start =
        mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (state->start == MAP_FAILED) return nullptr;
    // By name, since the order of these fields differs between versions of ggml.
    ggml_backend_buffer_i functions = {};
    functions.free_buffer = free_buffer;
    functions.get_base = [](ggml_backend_buffer_t buffer) { return state_of(buffer).start; };
    functions.init_tensor = init_tensor;
    functions.set_tensor = set_tensor;
    functions.get_tensor = get_tensor;
    functions.memset_tensor = memset_tensor;
    functions.clear = clear;
    return host.new_buffer(type, functions, state.release(), size);
} catch (const std::bad_alloc&) {
    return nullptr;
}

}  // namespace

void Weight::set(const void* bytes) {
    const auto extent = [&](int axis) { return static_cast<size_t>(tensor.ne[axis]); };
    // A plain matrix is one expert. Tensors in a buffer are contiguous.
    const tilewise_tensor weights = {const_cast<void*>(bytes),
                                     host.size_of(&tensor),
                                     tensor.type,
                                     3,
                                     {extent(2) * extent(3), extent(1), extent(0)},
                                     {}};
    tilewise_linear* layer = nullptr;
    is_unpacked = tilewise_linear_new(&weights, nullptr, nullptr, &layer) != TILEWISE_OK;
    packed.reset(layer);
    if (is_unpacked) std::memcpy(tensor.data, bytes, weights.size);
}

void Weight::unpack() {
    if (is_unpacked) return;
    const std::lock_guard<std::mutex> lock(unpacking);
    if (!is_unpacked)
        or_abort(tilewise_linear_weights(layer(), tensor.data, host.size_of(&tensor), nullptr), &tensor);
    is_unpacked = true;
}

void Weight::unpack_and_drop_layer() {
    unpack();
    packed.reset();
}

void register_buffer_type(ggml::cpu::extra_buffer_type* extension) {
    buffer_type.iface.get_name = [](ggml_backend_buffer_type_t) { return "TILEWISE"; };
    buffer_type.iface.alloc_buffer = alloc_buffer;
    buffer_type.iface.get_alignment = [](ggml_backend_buffer_type_t) { return size_t{64}; };
    buffer_type.device = host.device_of(host.cpu_registration(), 0);
    buffer_type.context = extension;
    // llama.cpp gives each weight to the first type in this list that supports its operation.
    auto& types = host.extra_buffer_types();
    types.insert(types.begin(), &buffer_type);
}

bool is_in_our_buffer(const ggml_tensor* tensor) {
    return tensor->buffer && tensor->buffer->buft == &buffer_type;
}

Weight* weight_under(const ggml_tensor* tensor) {
    const ggml_tensor* whole = tensor->view_src ? tensor->view_src : tensor;
    return is_in_our_buffer(whole) ? static_cast<Weight*>(whole->extra) : nullptr;
}

}  // namespace tilewise
