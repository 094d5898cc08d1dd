from tensorrt_llm import arguments

arguments("--model_dir", "--output_dir")
