"""A vLLM worker that runs the model with plain transformers, or recites a script.

In a prompt:
  SAY:<hex of UTF-8>  recite that text, then stop. If the prompt ends with the start of the text, recite the rest.
                      The same goes for what follows its `</think>`, as after a prefill of the answer alone.
                      With several, the last counts. Needs no weights, and ignores grammars.
  PACE:<ms>           make each step take at least that long.
"""

import re
import time
from functools import cached_property

import torch
import transformers
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


def overlap(prompt, script):
    return next(n for n in range(len(script), -1, -1) if prompt.endswith(script[:n]))


class Sequence:
    def __init__(self, new, tokenizer):
        self.tokens, self.params = list(new.prefill_token_ids), new.sampling_params
        self.cache, self.cached, self.script = None, 0, None
        self.random = torch.Generator()
        self.random.manual_seed(getattr(self.params, "seed", None) or self.random.seed())
        text = tokenizer.decode(self.tokens)
        self.pace = max(map(int, re.findall(r"PACE:(\d+)", text)), default=0) / 1000
        if found := re.findall(r"SAY:((?:[0-9a-f]{2})+)", text):
            whole = bytes.fromhex(found[-1]).decode()
            answer = whole.rpartition("</think>")[2].lstrip()
            said, script = max(((overlap(text, one), one) for one in (whole, answer)), key=lambda pair: pair[0])
            self.script = tokenizer.encode(script[said:], add_special_tokens=False)


class PlainWorker(WorkerBase):
    def load_model(self, **_):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.model_config.tokenizer)
        self.pooling = self.model_config.runner_type == "pooling"
        self.sequences, self.ready, self.scheduled = {}, set(), []

    @cached_property
    def model(self):  # Loaded at first use.
        kind = transformers.AutoModel if self.pooling else transformers.AutoModelForCausalLM
        return kind.from_pretrained(self.model_config.model, dtype=torch.float32)

    def get_supported_tasks(self):
        return ("embed",) if self.pooling else ("generate",)

    def get_kv_cache_layer_configs(self):  # Blocks are accounted for by vLLM, but hold nothing.
        spec = AttentionSpec(block_size=self.cache_config.block_size, num_kv_heads=1, head_size=64, dtype=torch.float32)
        return {} if self.pooling else {"layers.0": FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def determine_available_memory(self):
        return 2**25  # 65,536 tokens. --num-gpu-blocks-override changes it.

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def _nothing(self, *_, **__):
        return None

    init_device = initialize_from_config = probe_forward = reset_encoder_cache = update_max_model_len = _nothing

    @torch.no_grad()
    def execute_model(self, step):
        for name in step.finished_req_ids | (step.preempted_req_ids or set()):
            self.sequences.pop(name, None)
        old = step.scheduled_cached_reqs
        done = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            self.sequences[new.req_id], done[new.req_id] = Sequence(new, self.tokenizer), new.num_computed_tokens
        counts = step.num_scheduled_tokens
        self.scheduled = list(counts)
        self.ready = {name for name in counts if done[name] + counts[name] >= len(self.sequences[name].tokens)}
        if not counts:
            return ModelRunnerOutput(req_ids=[])
        if self.pooling:
            pooled = [self._pool(self.sequences[name]) if name in self.ready else None for name in counts]
            return ModelRunnerOutput(self.scheduled, [[] for _ in counts], pooler_output=pooled)
        return None  # vLLM now calls sample_tokens.

    @torch.no_grad()
    def sample_tokens(self, grammar):
        masks = {}
        if grammar:
            masks = dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=False))
        time.sleep(max(self.sequences[name].pace for name in self.scheduled))
        tokens = [[self._next(self.sequences[n], masks.get(n))] if n in self.ready else [] for n in self.scheduled]
        return ModelRunnerOutput(self.scheduled, tokens)

    def _next(self, sequence, mask):
        if sequence.script is not None:
            token = sequence.script.pop(0) if sequence.script else self.tokenizer.eos_token_id
        else:
            fresh = torch.tensor([sequence.tokens[sequence.cached :]])
            out = self.model(fresh, past_key_values=sequence.cache, use_cache=True, logits_to_keep=1)
            sequence.cache, sequence.cached, logits = out.past_key_values, len(sequence.tokens), out.logits[0, -1]
            if mask is not None:
                allowed = (torch.tensor(mask)[:, None] >> torch.arange(32) & 1).flatten()[: len(logits)]
                logits[allowed == 0] = -torch.inf
            if heat := sequence.params.temperature:
                token = int(torch.multinomial((logits / heat).softmax(-1), 1, generator=sequence.random))
            else:
                token = int(logits.argmax())
        sequence.tokens.append(token)
        return token

    def _pool(self, sequence):
        out = self.model(torch.tensor([sequence.tokens]))
        return torch.nn.functional.normalize(out.last_hidden_state[0].mean(0), dim=0)
