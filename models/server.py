"""Start llama.cpp's server inside this process."""

import os
import time
from pathlib import Path
from typing import Any

import xllamacpp  # type: ignore[import-untyped]

from .cores import usable_cores
from .header import read_header
from .ports import check_port
from .source import locate
from .spec import ModelSpec

_BATCH_TOKENS = 256  # /metrics and every other stream wait while one batch of a prompt is processed
_PROMPT_CACHE_MIB = 256  # llama.cpp's default lets the process grow by 8 GiB
_ERRORS_ONLY = 1
_LOG_SECONDS = 0.5  # why a load failed is printed by a thread of llama.cpp's, which cannot be flushed from here


def start_server(spec: ModelSpec, path: Path, host: str, port: int, api_key: str | None) -> object:
    """Return once the model is loaded. The server runs for as long as the result is kept."""
    params = cpu_params(host, port, api_key, usable_cores())
    params.model_alias = {locate(spec.model).name}
    params.n_parallel = spec.slots
    params.n_ctx = spec.context_within(read_header(path).context_tokens) * spec.slots
    params.kv_unified = False  # when a shared pool fills, every running request fails
    params.n_batch = params.n_ubatch = _BATCH_TOKENS
    params.cache_ram_mib = _PROMPT_CACHE_MIB
    params.n_threads_http = 2 * spec.slots + 8  # each open connection holds one, and probes must still get through
    params.endpoint_metrics = True

    os.chdir(path.parent)  # /props shows the model's path as given
    params.model.path = path.name
    check_port(host, port)
    return load(params)


def cpu_params(host: str, port: int, api_key: str | None, threads: int) -> Any:
    params = xllamacpp.CommonParams()
    params.n_gpu_layers = 0
    params.fit_params = False
    for cpu in (params.cpuparams, params.cpuparams_batch):
        cpu.n_threads = threads
        cpu.poll = 0

    params.hostnames = [host]
    params.port = port
    params.api_keys = [api_key] if api_key else []
    params.ui = False
    params.cors_origins = params.cors_methods = params.cors_headers = ""
    params.cors_credentials = False
    params.offline = True
    params.verbosity = _ERRORS_ONLY
    return params


def load(params: Any) -> Any:
    try:
        return xllamacpp.Server(params)
    except RuntimeError:
        time.sleep(_LOG_SECONDS)
        raise
