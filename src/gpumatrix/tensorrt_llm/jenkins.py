"""What upstream's Jenkins sets up around an entry, and what the caller adds to that."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from gpumatrix.tensorrt_llm.checkout import text_of

DEFAULT_MINUTES = 60  # for an entry
HUB_CACHE = "hugging-face-cache"  # among the models
_DOCKERFILE = "docker/Dockerfile.multi"


def entry_variables(models: Path | None) -> dict[str, str]:
    folder = "{models}" if models else "{prepared}"  # it must exist
    return {
        "LLM_ROOT": "{source}",
        "LLM_BACKEND_ROOT": "{source}/triton_backend",
        "LLM_MODELS_ROOT": folder,
        "MODEL_CACHE_DIR": folder,
        "CPP_TEST_TIMEOUT_OVERRIDDEN": str(DEFAULT_MINUTES * 60),
        "HF_HOME": "{cache}/huggingface",
        **({"HF_DATASETS_OFFLINE": "1"} if has_hub_cache(models) else {}),
        "CCACHE_DIR": "{cache}/ccache-of-entries",
        "OMP_NUM_THREADS": "",
        **unless_set_by_caller({"NCCL_DEBUG": "INFO", "TLLM_AUTOTUNER_CACHE_PATH": "{build}/autotuner_cache.json"}),
    }


def unless_set_by_caller(defaults: Mapping[str, str]) -> dict[str, str]:
    """For variables of `pass-env`, which a launch's own would override."""
    return {name: value for name, value in defaults.items() if name not in os.environ}


def has_hub_cache(models: Path | None) -> bool:
    return models is not None and os.path.isdir(models / HUB_CACHE)


def stage_with_mooncake(root: Path) -> str | None:
    """Returns the stage of upstream's Dockerfile that installs Mooncake, unless `devel` has it or none does."""
    _, *parts = re.split(r"(?im)^FROM .* AS (\w+)\s*$", re.sub(r"(?m)^\s*#.*", "", text_of(root / _DOCKERFILE)))
    stages = [name for name, text in zip(parts[::2], parts[1::2], strict=True) if "mooncake" in text.lower()]
    return stages[0] if stages and not {"base", "devel"} & set(stages) else None
