from tensorrt_llm import arguments, expect

arguments(flags=["--clean"])
expect("gpt")
