from tensorrt_llm import arguments, build

args = arguments("--model_cache", "--tp", "--pp", "--hf_repo_name")
build(f"{args.model_cache}/{args.hf_repo_name}/weights", "t5")
