from tensorrt_llm import arguments, expect

arguments("--model_cache", "--tp", "--pp", "--hf_repo_name")
expect("t5")
