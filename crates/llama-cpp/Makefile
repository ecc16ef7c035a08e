# Builds the plug-in for one source tree of llama.cpp:  make LLAMA_CPP=path/to/llama.cpp

OUT ?= $(CURDIR)/build
CXXFLAGS ?= -O2
CARGO_TARGET_DIR ?= $(CURDIR)/../../target

ifeq ($(wildcard $(LLAMA_CPP)/ggml/src/ggml-cpu/traits.h),)
$(error LLAMA_CPP is "$(LLAMA_CPP)", but it must be the absolute path of a llama.cpp source tree)
endif

# The plug-in compares these with what ggml reports when it is loaded. A source package has no commit.
version_part = $(shell sed -n 's/^set(GGML_VERSION_$(1) \([0-9]*\))/\1/p' $(LLAMA_CPP)/ggml/CMakeLists.txt)
VERSION := $(call version_part,MAJOR).$(call version_part,MINOR).$(call version_part,PATCH)
COMMIT := $(if $(wildcard $(LLAMA_CPP)/.git),$(shell git -C $(LLAMA_CPP) rev-parse HEAD))
# Later versions can give attention a list of the cache rows that each sequence reads.
HAS_KV_ROWS := $(if $(shell grep -l ggml_flash_attn_ext_rows $(LLAMA_CPP)/ggml/include/ggml.h),true,false)

SOURCES := $(wildcard src/*.cpp)
FLAGS := -std=c++17 -Wall -Wextra -I../capi/include \
	$(addprefix -isystem $(LLAMA_CPP)/ggml/,include src src/ggml-cpu) \
	-DBUILT_FOR_VERSION='"$(VERSION)"' -DBUILT_FOR_COMMIT='"$(COMMIT)"' -DHAS_KV_ROWS=$(HAS_KV_ROWS)

.PHONY: plugin lint

# It links nothing of ggml's, and exports only its two entry points.
plugin:
	cargo build --locked --release --package tilewise-capi --target-dir $(CARGO_TARGET_DIR)
	mkdir -p $(OUT)
	$(CXX) $(FLAGS) $(CXXFLAGS) -shared -fPIC $(SOURCES) \
		$(CARGO_TARGET_DIR)/release/libtilewise_c.a -pthread -ldl \
		-Wl,--no-undefined,--gc-sections,--version-script=src/exports.map,-z,nodelete -o $(OUT)/libggml-tilewise.so

lint:
	clang-tidy --quiet $(SOURCES) -- $(FLAGS)
