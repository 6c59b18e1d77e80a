"""Run by vLLM's Python: all that `vllm serve` checks before it loads weights, for each list of arguments on stdin."""

import json
import sys

from vllm import __version__
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_api_server_args, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, verdicts = make_arg_parser(FlexibleArgumentParser()), []
for arguments in json.load(sys.stdin):
    try:
        parsed = parser.parse_args(arguments)
        parsed.model = parsed.model_tag
        validate_parsed_serve_args(parsed)
        validate_api_server_args(parsed)
        config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config()
        verdicts.append({"gpus": config.parallel_config.world_size, "tools": parsed.enable_auto_tool_choice})
    except (Exception, SystemExit) as error:
        verdicts.append({"error": repr(error)})
print(json.dumps({"version": __version__, "verdicts": verdicts}))
