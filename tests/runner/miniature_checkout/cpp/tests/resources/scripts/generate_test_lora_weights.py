from pathlib import Path

from tensorrt_llm import arguments

args = arguments(
    *("--out-dir", "--tp-size", "--num-loras", "--hidden-size", "--num-layers", "--config-ids-filter"),
    *("--target-file-name", "--config-file-name"),
    flags=["--no-generate-cache-pages"],
)
Path(args.out_dir).mkdir(parents=True, exist_ok=True)
