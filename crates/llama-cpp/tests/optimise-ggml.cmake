# Included in ggml's project alone. The rest of llama.cpp does no arithmetic, and builds three times
# as fast without optimisation.
add_compile_options(-O2)
