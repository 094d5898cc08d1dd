from tensorrt_llm import arguments, expect

expect("llama-n" if arguments(flags=["--only_multi_gpu"]).only_multi_gpu else "llama-1")
