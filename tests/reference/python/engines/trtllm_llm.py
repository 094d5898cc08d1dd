"""A model behind TensorRT-LLM's LLM API, which starts its own workers."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from families import Checkpoint
from tensorrt_llm import SamplingParams
from tensorrt_llm._tensorrt_engine import LLM
from tensorrt_llm.llmapi import KvCacheConfig
from transformers import AutoTokenizer

from engines.interface import Iteration, Layout, Model, Output, Sampling
from engines.trtllm_tools import KV_CACHE_TOKENS, model_folder


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    # DBRX's tokenizer is code in its checkpoint, which upstream's converter runs too.
    return AutoTokenizer.from_pretrained(model_folder(checkpoint), trust_remote_code=True)


def sampling_params(sampling: Sampling) -> SamplingParams:
    beam_search = sampling.beams > 1
    return SamplingParams(
        max_tokens=sampling.max_tokens,
        n=sampling.n,
        best_of=sampling.beams if beam_search else None,
        use_beam_search=beam_search,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        seed=sampling.seed,
        ignore_eos=True,
        # The public `logprobs` is worked out from logits afterwards, and does not give beams their scores.
        _return_log_probs=beam_search,
    )


@contextmanager
def open_model(checkpoint: Checkpoint, layout: Layout, folder: Path, beams: int) -> Iterator[Model]:
    tokenizer = load_tokenizer(checkpoint)
    with LLM(
        model=str(folder),
        tokenizer=tokenizer,
        tensor_parallel_size=layout.tp,
        pipeline_parallel_size=layout.pp,
        max_beam_width=beams,
        kv_cache_config=KvCacheConfig(max_tokens=KV_CACHE_TOKENS, enable_block_reuse=False),
    ) as llm:
        yield LlmModel(llm, tokenizer)


class LlmModel(Model):
    def __init__(self, llm: LLM, tokenizer: Any) -> None:
        self.llm, self.tokenizer = llm, tokenizer

    def encode(self, prompt: str) -> list[int]:
        return self.tokenizer.encode(prompt)

    def generate(self, prompts: Sequence[str], samplings: Sequence[Sampling]) -> list[list[Output]]:
        results = self.llm.generate(
            list(map(self.encode, prompts)), sampling_params=list(map(sampling_params, samplings)), use_tqdm=False
        )
        return [[self._output(completion) for completion in result.outputs] for result in results]

    def stream(self, prompt: str, sampling: Sampling) -> Iterator[list[int]]:
        for partial in self.llm.generate_async(self.encode(prompt), sampling_params(sampling), streaming=True):
            yield list(partial.outputs[0].token_ids)

    def stats(self) -> list[Iteration]:
        return [_iteration(stats) for stats in self.llm.get_stats(timeout=2)]

    async def stats_async(self) -> AsyncIterator[Iteration]:
        async for stats in self.llm.get_stats_async(timeout=2):
            yield _iteration(stats)

    def _output(self, completion: Any) -> Output:
        tokens = list(completion.token_ids)
        return Output(tokens, self.tokenizer.decode(tokens), completion.cumulative_logprob)


def _iteration(stats: dict[str, Any]) -> Iteration:
    return Iteration(
        number=stats["iter"],
        context_tokens=stats["inflightBatchingStats"]["numCtxTokens"],
        generation_requests=stats["inflightBatchingStats"]["numGenRequests"],
        used_kv_blocks=stats["kvCacheStats"]["usedNumBlocks"],
        gpu_memory=stats["gpuMemUsage"],
        cpu_memory=stats["cpuMemUsage"],
    )
