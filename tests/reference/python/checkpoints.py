"""Finds the `torch` engine's models: makes the miniatures, and downloads the pretrained ones.

Run as a script, it fetches every pretrained model, so that no launch needs the network.
"""

import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import engines
from families import PRETRAINED_SUMMARIZERS, Checkpoint
from saved import reuse_or_make

# One token for each printable character. There is no end-of-sequence token, so a miniature never stops early.
VOCABULARY = ["<pad>", *map(chr, range(32, 127))]


class DownloadFailed(Exception):
    pass


def locate(checkpoint: Checkpoint) -> Path:
    if checkpoint.config:
        versions = [version(name) for name in ("torch", "transformers")]
        make = partial(_make_miniature, checkpoint)
        recipe = Path(__file__).read_text()
        return reuse_or_make(
            engines.cache_root() / "miniatures", make, model=checkpoint.config, versions=versions, recipe=recipe
        )
    local = engines.models_root() / checkpoint.folder
    if local.is_dir():
        return local
    return reuse_or_make(engines.cache_root() / "pretrained", partial(_download, checkpoint), model=checkpoint.hub)


def _make_miniature(checkpoint: Checkpoint, folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        **checkpoint.config, vocab_size=len(VOCABULARY), pad_token_id=0, bos_token_id=None, eos_token_id=None
    )
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    # With transformers' own weights a miniature repeats one token whatever its input, and its biases are all zero.
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_norm = weight.ndim == 1 and name.endswith("weight")
        weight.data.normal_(1.0 if is_norm else 0.0, 0.1, generator=generator)
    # Any rank may get here first, and by default only rank 0 of a process group writes.
    model.should_save_on_this_rank = lambda _: True
    model.save_pretrained(folder)

    characters = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(VOCABULARY)}, []))
    characters.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters, pad_token="<pad>").save_pretrained(folder)


def _download(checkpoint: Checkpoint, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            hf_hub_download(checkpoint.hub, name, local_dir=folder)
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        raise DownloadFailed(
            f"cannot download {checkpoint.hub}: {error}\n"
            f"To use a local copy, put it in DIR/{checkpoint.folder} and pass --models DIR."
        ) from None


def main() -> None:
    for checkpoint in {checkpoint.folder: checkpoint for checkpoint, _ in PRETRAINED_SUMMARIZERS}.values():
        try:
            print(f"{checkpoint.hub}: {locate(checkpoint)}")
        except DownloadFailed as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
