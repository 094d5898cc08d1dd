"""Generation with transformers, on the part of a model that this process holds."""

import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from engines import torch_loading
from engines.interface import Layout, Model, Output, Sampling, Share, Unsupported


def generation_config(samplings: Sequence[Sampling]) -> transformers.GenerationConfig:
    """What the requests of a batch share. `_warp` applies the rest, row by row."""
    if len({(sampling.n, sampling.beams) for sampling in samplings}) > 1:
        raise Unsupported("transformers has one beam width and one number of outputs for a whole batch")
    sampled = any(sampling.temperature is not None for sampling in samplings)
    return transformers.GenerationConfig(
        max_new_tokens=max(sampling.max_tokens for sampling in samplings),
        num_return_sequences=samplings[0].n,
        num_beams=samplings[0].beams,
        do_sample=sampled,
        return_dict_in_generate=True,
        output_logits=True,
        output_scores=True,
        **({"top_k": 0} if sampled else {}),
        **({"length_penalty": 0.0} if samplings[0].beams > 1 else {}),
    )


def _warp(sampling: Sampling, scores: Tensor) -> Tensor:
    if sampling.temperature is None:
        return transformers.TopKLogitsWarper(1)(None, scores)
    scores = transformers.TemperatureLogitsWarper(sampling.temperature)(None, scores)
    if sampling.top_k is not None:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(None, scores)
    if sampling.top_p is not None:
        scores = transformers.TopPLogitsWarper(sampling.top_p)(None, scores)
    return scores


class _Streamer(queue.SimpleQueue):
    def end(self) -> None:
        """Called by transformers only on success, so `stream` marks the end itself."""


class LocalModel(Model):
    """If the module is a shard, every rank must make the same calls. Miniatures have no end-of-sequence token."""

    def __init__(self, module: Any, tokenizer: Path, layout: Layout) -> None:
        self.module = module
        self.layout = layout
        side = "right" if module.config.is_encoder_decoder else "left"
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tokenizer, padding_side=side)

    def encode(self, prompt: str) -> list[int]:
        return self.tokenizer.encode(prompt)

    def shares(self) -> list[Share]:
        return [torch_loading.share(self.module)]

    def generate(self, prompts: Sequence[str], samplings: Sequence[Sampling]) -> list[list[Output]]:
        result = self._sample(prompts, samplings)
        n = samplings[0].n
        outputs = [self._output(result, row, samplings[row // n]) for row in range(len(result.sequences))]
        return [outputs[start : start + n] for start in range(0, len(outputs), n)]

    def stream(self, prompt: str, sampling: Sampling) -> Iterator[list[int]]:
        streamer, tokens = _Streamer(), []
        with ThreadPoolExecutor(1) as thread:
            generating = thread.submit(self._sample, [prompt], [sampling], streamer=streamer)
            generating.add_done_callback(lambda _: streamer.put(None))
            deliveries = iter(streamer.get, None)
            next(deliveries, None)  # The prompt.
            for delivery in deliveries:
                tokens = tokens + delivery.tolist()
                yield tokens
            generating.result()

    def logits(self, prompt: str, tokens: Sequence[int]) -> Tensor:
        forced = iter(tokens)
        result = self._sample([prompt], [Sampling(len(tokens))], prefix_allowed_tokens_fn=lambda *_: [next(forced)])
        return torch.cat(result.logits).cpu()

    def answer(self, prompts: Sequence[str], max_tokens: int) -> list[str]:
        """A pretrained model's greedy answers to instructions."""
        if self.tokenizer.chat_template:
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            prompts = self.tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        return [outputs[0].text for outputs in self.generate(prompts, [Sampling(max_tokens)] * len(prompts))]

    def _sample(self, prompts: Sequence[str], samplings: Sequence[Sampling], **options: Any) -> Any:
        def warp_rows(_tokens: Tensor, scores: Tensor) -> Tensor:
            return torch.cat(list(map(_warp, samplings, scores.chunk(len(samplings)))))

        config = generation_config(samplings)
        if config.do_sample:
            torch.manual_seed(sum(sampling.seed for sampling in samplings))
            options["logits_processor"] = [warp_rows]
        if self.layout.quantization == "int8_kv":
            from engines.torch_quantization import int8_kv_cache

            options["past_key_values"] = int8_kv_cache()
        inputs = self.tokenizer(list(prompts), padding=True, return_token_type_ids=False, return_tensors="pt")
        return self.module.generate(**inputs.to(self.module.device), generation_config=config, **options)

    def _output(self, result: Any, row: int, sampling: Sampling) -> Output:
        tokens = result.sequences[row, -len(result.logits) :][: sampling.max_tokens].tolist()
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        if sampling.beams > 1:
            return Output(tokens, text, score=result.sequences_scores[row].item())
        return Output(tokens, text, logits=torch.stack([step[row] for step in result.logits[: len(tokens)]]).cpu())
