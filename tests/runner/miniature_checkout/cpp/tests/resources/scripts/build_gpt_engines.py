from tensorrt_llm import arguments, build

args = arguments("--model_cache", flags=["--clean"])
build(f"{args.model_cache}/gpt2/pytorch_model.bin", "gpt")
