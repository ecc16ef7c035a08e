// Runs a model through llama.cpp's public API, and writes the logits after every token as f32.
//
//   logits MODEL OUT [NAME=VALUE]... < token ids
//
// threads, ubatch   as llama.cpp's -t and -ub
// decode=N          feeds the last N tokens one by one
// restore=1         saves the state before those, and restores it into a new context
// contexts=N        runs N contexts at once, and writes the logits of each
// cache=TYPE        the number of the KV cache's ggml_type
// lora=FILE         applies an adapter
// init=LIBRARY      calls the plug-in's ggml_tilewise_init, as a program that ignores GGML_BACKEND_PATH would
// save=FILE         also saves the model, which reads its weights back
// quantize=N        writes the model as that llama_ftype to OUT, in place of running it

#include <dlfcn.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "llama.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

static std::map<std::string, std::string> settings;

static int setting(const char* name, int otherwise) {
    return settings.count(name) ? stoi(settings.at(name)) : otherwise;
}

static void require(bool condition, const char* action) {
    if (condition) return;
    std::cerr << "cannot " << action << "\n";
    std::_Exit(1);
}

static llama_context* new_context(llama_model* model, size_t tokens) {
    llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = std::max<size_t>(tokens, 256);
    options.n_ubatch = setting("ubatch", 512);
    options.n_threads = options.n_threads_batch = setting("threads", 2);
    options.type_k = options.type_v = ggml_type(setting("cache", GGML_TYPE_F16));
    llama_context* context = llama_init_from_model(model, options);
    require(context, "make a context");
    if (settings.count("lora")) {
        llama_adapter_lora* adapter = llama_adapter_lora_init(model, settings.at("lora").c_str());
        float scale = 1;
        require(adapter && llama_set_adapters_lora(context, &adapter, 1, &scale) == 0, "apply the adapter");
    }
    return context;
}

static std::vector<float> logits_of(llama_model* model, std::vector<llama_token> tokens) {
    llama_context* context = new_context(model, tokens.size());
    const size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::vector<float> all;
    const auto feed = [&](size_t first, size_t count) {
        std::vector<int8_t> wanted(count, true);
        llama_batch batch = llama_batch_get_one(&tokens[first], count);
        batch.logits = wanted.data();
        require(llama_decode(context, batch) == 0 && llama_get_logits(context), "decode");
        all.insert(all.end(), llama_get_logits(context), llama_get_logits(context) + count * vocabulary);
    };
    if (llama_model_has_encoder(model))
        require(llama_encode(context, llama_batch_get_one(tokens.data(), tokens.size())) == 0, "encode");
    const size_t prompt = tokens.size() - setting("decode", 0);
    feed(0, prompt);
    if (setting("restore", 0)) {
        std::vector<uint8_t> state(llama_state_get_size(context));
        state.resize(llama_state_get_data(context, state.data(), state.size()));
        llama_free(context);
        context = new_context(model, tokens.size());
        require(llama_state_set_data(context, state.data(), state.size()) == state.size(),
                "restore the state");
    }
    for (size_t next = prompt; next < tokens.size(); next++) feed(next, 1);
    llama_free(context);
    return all;
}

int main(int count, char** arguments) {
    for (int index = 3; index < count; index++) {
        const std::string pair = arguments[index];
        settings[pair.substr(0, pair.find('='))] = pair.substr(pair.find('=') + 1);
    }
    llama_log_set([](ggml_log_level level, const char* text,
                     void*) { std::cerr << (level == GGML_LOG_LEVEL_ERROR ? text : ""); },
                  nullptr);
    ggml_backend_load_all();
    if (settings.count("init")) {
        void* plugin = dlopen(settings.at("init").c_str(), RTLD_NOW);
        require(plugin && reinterpret_cast<int (*)()>(dlsym(plugin, "ggml_tilewise_init"))(),
                "start the plug-in");
    }
    if (settings.count("quantize")) {
        llama_model_quantize_params options = llama_model_quantize_default_params();
        options.ftype = llama_ftype(setting("quantize", 0));
        return llama_model_quantize(arguments[1], arguments[2], &options);
    }

    llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    require(model, "load the model");
    const std::vector<llama_token> tokens(std::istream_iterator<llama_token>(std::cin), {});
    std::vector<std::vector<float>> results(setting("contexts", 1));
    std::vector<std::thread> threads;
    for (auto& result : results) threads.emplace_back([&] { result = logits_of(model, tokens); });
    for (auto& thread : threads) thread.join();
    std::ofstream out(arguments[2], std::ios::binary);
    for (const auto& result : results)
        out.write(reinterpret_cast<const char*>(result.data()), result.size() * sizeof(float));
    if (settings.count("save")) llama_model_save_to_file(model, settings.at("save").c_str());
    llama_model_free(model);
}
