"""Pipeline parallelism for a model that is a list of layers."""

from .._unsupported import refuse_other_names
from .engine import PipelineEngine
from .module import LayerSpec, PipelineModule, TiedLayerSpec

__all__ = ["LayerSpec", "PipelineEngine", "PipelineModule", "TiedLayerSpec"]
__getattr__ = refuse_other_names(__name__)
