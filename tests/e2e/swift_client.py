"""Imports ms-swift's InferClient, unchanged, without the libraries that ms-swift needs for training.

scripts/common.sh installs ms-swift without its dependencies. The modules that send requests and read replies
are the real ones, and so are the helpers that they call. Only what they import and never use has a stand-in.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

UNUSED = [
    "json_repair",
    "modelscope",
    "modelscope.utils",
    "modelscope.utils.logger",
    "pandas",
    "torch",
    "torch.distributed",
    "transformers",
    "transformers.integrations",
    "transformers.utils",
    # These load every model, metric and template of ms-swift. The client has only their names in annotations.
    "swift.metrics",
    "swift.model",
    "swift.template",
]


def load():
    """Returns InferClient, InferRequest and RequestConfig. No stand-in stays in sys.modules."""
    sys.modules.update({name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in UNUSED})
    # pydantic wants real types for these two, in classes for rollouts that the client does not use.
    sys.modules["swift.template"].configure_mock(Messages=list, Tool=dict)
    try:
        engines = importlib.import_module("swift.infer_engine")
        return engines.InferClient, engines.InferRequest, engines.RequestConfig
    finally:
        for name in UNUSED:
            del sys.modules[name]
