"""A model behind TensorRT-LLM's C++ executor in leader mode: for ranks that exist already, and for T5."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from families import Checkpoint
from mpi4py import MPI
from tensorrt_llm.bindings import executor as tllm

from engines.interface import Model, Output, Sampling
from engines.trtllm_llm import load_tokenizer
from engines.trtllm_tools import KV_CACHE_TOKENS, is_encoder_decoder, model_config

NO_END_TOKEN = -1


class ExecutorModel(Model):
    def __init__(self, executor: tllm.Executor, checkpoint: Checkpoint) -> None:
        self.executor, self.tokenizer = executor, load_tokenizer(checkpoint)
        start = model_config(checkpoint).get("decoder_start_token_id")
        self.decoder_prompt = [start] if is_encoder_decoder(checkpoint) else None

    def encode(self, prompt: str) -> list[int]:
        return self.tokenizer.encode(prompt)

    def generate(self, prompts: Sequence[str], samplings: Sequence[Sampling]) -> list[list[Output]]:
        requests = [self._request(*pair) for pair in zip(prompts, samplings, strict=True)]
        return [self._outputs(request_id) for request_id in self.executor.enqueue_requests(requests)]

    def stream(self, prompt: str, sampling: Sampling) -> Iterator[list[int]]:
        tokens: list[int] = []
        for result in self._results(self._enqueue(prompt, sampling, streaming=True)):
            tokens = tokens + result.output_token_ids[0]
            yield tokens

    def prefill(self, prompt: str, sampling: Sampling) -> tllm.ContextPhaseParams:
        """The first token, and where to fetch the KV cache from."""
        (result,) = self._results(self._enqueue(prompt, sampling, type=tllm.RequestType.REQUEST_TYPE_CONTEXT_ONLY))
        return result.context_phase_params

    def decode(self, prompt: str, sampling: Sampling, context: tllm.ContextPhaseParams) -> Output:
        kind = tllm.RequestType.REQUEST_TYPE_GENERATION_ONLY
        (output,) = self._outputs(self._enqueue(prompt, sampling, type=kind, context_phase_params=context))
        return output

    def _enqueue(self, prompt: str, sampling: Sampling, **options: Any) -> int:
        return self.executor.enqueue_request(self._request(prompt, sampling, **options))

    def _request(self, prompt: str, sampling: Sampling, **options: Any) -> tllm.Request:
        tokens = self.encode(prompt)
        return tllm.Request(
            input_token_ids=self.decoder_prompt or tokens,
            encoder_input_token_ids=tokens if self.decoder_prompt else None,
            max_tokens=sampling.max_tokens,
            end_id=NO_END_TOKEN,
            pad_id=self.tokenizer.pad_token_id,
            sampling_config=tllm.SamplingConfig(
                beam_width=sampling.beams,
                num_return_sequences=sampling.n,
                temperature=sampling.temperature,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
                seed=sampling.seed,
            ),
            output_config=tllm.OutputConfig(exclude_input_from_output=True, return_log_probs=sampling.beams > 1),
            **options,
        )

    def _results(self, request_id: int) -> Iterator[tllm.Result]:
        while True:
            for response in self.executor.await_responses(id=request_id):
                if response.has_error():
                    raise RuntimeError(f"TensorRT-LLM failed a request: {response.error_msg}")
                yield response.result
                if response.result.is_final:
                    return

    def _outputs(self, request_id: int) -> list[Output]:
        return [
            Output(tokens, self.tokenizer.decode(tokens), result.cum_log_probs[beam] if result.cum_log_probs else None)
            for result in self._results(request_id)
            for beam, tokens in enumerate(result.output_token_ids)
        ]


@contextmanager
def open_model(
    checkpoint: Checkpoint, folder: Path, ranks: list[int], beams: int = 1, **options: Any
) -> Iterator[ExecutorModel | None]:
    """Each of `ranks` calls this. The first gets the model; the others serve it, and leave the block when it does."""
    encoder_decoder = is_encoder_decoder(checkpoint)
    config = tllm.ExecutorConfig(
        max_beam_width=beams,
        kv_cache_config=tllm.KvCacheConfig(
            max_tokens=KV_CACHE_TOKENS,
            enable_block_reuse=False,
            cross_kv_cache_fraction=0.5 if encoder_decoder else None,
        ),
        parallel_config=tllm.ParallelConfig(
            participant_ids=ranks, device_ids=[rank % torch.cuda.device_count() for rank in ranks]
        ),
        **options,
    )
    if encoder_decoder:
        executor = tllm.Executor(folder / "encoder", folder / "decoder", tllm.ModelType.ENCODER_DECODER, config)
    else:
        executor = tllm.Executor(folder, tllm.ModelType.DECODER_ONLY, config)
    model = ExecutorModel(executor, checkpoint)
    try:
        yield model if executor.can_enqueue_requests() else None
    finally:
        executor.shutdown()
        del model.executor  # Its GPU memory goes with its last reference, and the caller keeps the model.


def handoff(
    checkpoint: Checkpoint,
    context: Path,
    generation: Path,
    context_ranks: int,
    prompts: Sequence[str],
    sampling: Sampling,
) -> list[Output] | None:
    """Every rank calls this. The first `context_ranks` run the `context` engine, and the rest the other."""
    world = MPI.COMM_WORLD
    prefills = world.rank < context_ranks
    ranks = range(context_ranks) if prefills else range(context_ranks, world.size)
    # DEFAULT follows the session's TRTLLM_USE_*_KVCACHE, and only then is the choice logged.
    transceiver = tllm.CacheTransceiverConfig(backend=tllm.CacheTransceiverBackendType.DEFAULT)
    folder = context if prefills else generation
    with open_model(checkpoint, folder, list(ranks), cache_transceiver_config=transceiver) as model:
        contexts = outputs = None
        if model and prefills:
            contexts = [model.prefill(prompt, sampling) for prompt in prompts]
        contexts = world.bcast(contexts, root=0)
        if model and not prefills:
            outputs = [model.decode(prompt, sampling, each) for prompt, each in zip(prompts, contexts, strict=True)]
        # This also keeps the context ranks alive until their KV cache has been fetched.
        outputs = world.bcast(outputs, root=context_ranks)
    return outputs if world.rank == 0 else None
