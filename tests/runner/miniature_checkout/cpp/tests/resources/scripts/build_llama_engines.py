from tensorrt_llm import arguments, build

args = arguments("--model_cache", flags=["--only_multi_gpu"])
build(f"{args.model_cache}/llama-3.2-models/Llama-3.2-1B/weights", "llama-n" if args.only_multi_gpu else "llama-1")
